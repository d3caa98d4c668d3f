"""Shared augmentation: crops that remember where they came from, the shift, and colours."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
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

    def view(self, frames: np.ndarray, side: int) -> Tensor:
        """uint8 [T, H, W, 3] -> [T, 3, side, side]. The resize is fastest in this layout."""
        cut = frames[:, self.top : self.top + self.height, self.left : self.left + self.width]
        pixels = torch.from_numpy(cut.copy()).permute(0, 3, 1, 2)
        pixels = F.interpolate(pixels, (side, side), mode="bilinear", antialias=True).contiguous()
        return pixels.flip(3) if self.flipped else pixels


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


# A loader worker draws each sample's colours, and the device changes the whole batch. Below, `x`
# is [B, 3, T, H, W], from 0 to 1, and a photo is one frame. A final underscore means in place.


def draw_colours(
    rng: np.random.Generator, strengths: Sequence[float], p_grey: float, p_blur: float
) -> np.ndarray:
    """A row of `draws`: four jitter amounts, their order, grey or not, and a blur's sigma."""
    uniform = rng.random(7)
    amounts = (2 * uniform[:4] - 1) * strengths
    sigma = 0.1 + 1.9 * uniform[6] if uniform[5] < p_blur else 0
    return np.array([*amounts, *rng.permutation(4), uniform[4] < p_grey, sigma], "f4")


def jitter_(x: Tensor, draws: Tensor) -> None:
    """Each sample has its own order. Brightness, contrast and saturation are one formula, a blend
    with black, mean grey or grey, so three blends either side of the hue shift cover all orders."""
    amounts, order = draws[:, :8, None, None, None, None].chunk(2, dim=1)
    after_hue = order - order[:, 3:]  # how many steps after the hue shift each comes, from -3 to 3
    for slot in range(-3, 4):
        if slot == 0:
            _shift_hue_(x, amounts[:, 3])
            continue
        is_due, grey = after_hue == slot, _grey(x)
        mean = grey.mean((3, 4), keepdim=True)
        target = grey.mul_(is_due[:, 2]).add_(mean * is_due[:, 1])
        x.lerp_(target, -(amounts * is_due).sum(1)).clamp_(0, 1)


def greyscale_(x: Tensor, draws: Tensor) -> None:
    x.lerp_(_grey(x), draws[:, 8].view(-1, 1, 1, 1, 1))


def blur(x: Tensor, draws: Tensor, radius: int, scale: float = 1) -> Tensor:
    """A Gaussian with reflected edges, of `scale` times the drawn sigma. Sigma 0 is no blur."""
    offsets = torch.arange(-radius, radius + 1, device=x.device) / scale
    kernels = (-0.5 * (offsets / draws[:, 9:10].clamp(min=1e-3)) ** 2).softmax(1)  # [B, taps]
    planes = x.flatten(1, 2).transpose(0, 1)  # [3 * T, B, H, W], so each sample is a channel
    planes = F.pad(planes, [radius] * 4, "reflect")
    for shaped in (kernels[:, None, :, None], kernels[:, None, None, :]):
        planes = F.conv2d(planes, shaped, groups=len(x))
    return planes.transpose(0, 1).unflatten(1, (3, -1))


def _grey(x: Tensor) -> Tensor:
    return (0.2989 * x[:, :1]).add_(x[:, 1:2], alpha=0.587).add_(x[:, 2:], alpha=0.114)


def _shift_hue_(x: Tensor, turns: Tensor) -> None:
    """Turn the hue as HSV defines it. Here it runs from -3 to 3: blue is -2, red 0 and green 2."""
    red, green, blue = x.split(1, dim=1)
    low = x.amin(1, keepdim=True)
    chroma = x.amax(1, keepdim=True).sub_(low).clamp_(min=1e-8)
    hue = (green + blue).sub_(red).sub_(low).div_(chroma).add_(1).copysign_(green - blue)
    own_hues = torch.arange(0, 6, 2, device=x.device).view(3, 1, 1, 1)  # of the three bands
    torch.add(hue, (6 * turns - own_hues + 3) % 6 - 3, out=x)  # the new hue less each band's own
    # A band is low within 1 of the opposite hue, which lies 3 away, and full from 2 on.
    x.abs_().sub_(3).abs_().sub_(1).clamp_(0, 1).mul_(chroma).add_(low)
