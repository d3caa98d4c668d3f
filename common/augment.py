"""Shared augmentation: crops that remember where they came from, and the shift."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor

_RATIO = 4 / 3  # of a random box's longer side to its shorter one, at most


class Box(NamedTuple):
    """Whole pixels of a source image. `flipped` says that its view is mirrored."""

    left: int
    top: int
    width: int
    height: int
    flipped: bool = False

    @property
    def area(self) -> int:
        return self.width * self.height

    def iou(self, other: "Box") -> float:
        right = min(self.left + self.width, other.left + other.width)
        bottom = min(self.top + self.height, other.top + other.height)
        width, height = right - max(self.left, other.left), bottom - max(self.top, other.top)
        shared = max(width, 0) * max(height, 0)
        return shared / (self.area + other.area - shared)

    def view(self, image: Image.Image, side: int) -> Image.Image:
        crop = image.crop((self.left, self.top, self.left + self.width, self.top + self.height))
        crop = crop.resize((side, side), Image.Resampling.BILINEAR)
        return crop.transpose(Image.Transpose.FLIP_LEFT_RIGHT) if self.flipped else crop


def try_box(size: tuple[int, int], scale: Sequence[float], rng: np.random.Generator) -> Box | None:
    """One draw of a shape, and of a share of the area within `scale`. None if it does not fit."""
    area = size[0] * size[1] * rng.uniform(scale[0], scale[1])
    ratio = _RATIO ** rng.uniform(-1, 1)
    width, height = round(math.sqrt(area * ratio)), round(math.sqrt(area / ratio))
    if not (0 < width <= size[0] and 0 < height <= size[1]):
        return None
    left, top = rng.integers(size[0] - width + 1), rng.integers(size[1] - height + 1)
    return Box(int(left), int(top), width, height)


def random_box(size: tuple[int, int], scale: Sequence[float], rng: np.random.Generator) -> Box:
    """RandomResizedCrop's rule: ten tries, then the largest centred box of an allowed shape."""
    for _ in range(10):
        if box := try_box(size, scale, rng):
            return box
    width, height = min(size[0], round(size[1] * _RATIO)), min(size[1], round(size[0] * _RATIO))
    return Box((size[0] - width) // 2, (size[1] - height) // 2, width, height)


def shift(images: Tensor, offsets: Tensor) -> Tensor:
    """Shift each of [B, C, H, W] by its own whole (dy, dx) in `offsets` [B, 2].

    Positive offsets move the content up and left. The edges repeat, and nothing wraps around.
    """
    height, width = images.shape[2:]
    rows = (torch.arange(height, device=images.device) + offsets[:, :1]).clamp(0, height - 1)
    columns = (torch.arange(width, device=images.device) + offsets[:, 1:]).clamp(0, width - 1)
    sources = rows[:, :, None] * width + columns[:, None, :]  # [B, H, W], into a flat image
    sources = sources.flatten(1)[:, None].expand(-1, images.shape[1], -1)  # [B, C, H * W]
    return images.flatten(2).gather(2, sources).view(images.shape)
