"""Crops that remember where they came from, and colour jitter, drawn from a given generator."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageEnhance

from common._moved import keep_moved_names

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


def colour_jitter(
    image: Image.Image, strengths: Sequence[float], rng: np.random.Generator
) -> Image.Image:
    """Change brightness, contrast, saturation and hue, each by up to its strength, in any order."""
    enhancers = [ImageEnhance.Brightness, ImageEnhance.Contrast, ImageEnhance.Color]
    for step in rng.permutation(4):
        change = strengths[step] * rng.uniform(-1, 1)
        image = enhancers[step](image).enhance(1 + change) if step < 3 else _turn_hue(image, change)
    return image


def _turn_hue(image: Image.Image, turns: float) -> Image.Image:
    """Turn the HSV hue by up to half a circle either way.

    Measured in units of 1/chroma, hue needs no division and fits int16. That is several times as
    fast as a round trip through Pillow's HSV mode, and it rounds once instead of twice.
    """
    red, green, blue = (np.asarray(band).astype(np.int16) for band in image.split())
    top = np.maximum(np.maximum(red, green), blue)
    chroma = top - np.minimum(np.minimum(red, green), blue)
    is_red = top == red
    is_green = (top == green) & ~is_red
    hue = (  # a whole circle is 6 * chroma; red is at 0, green at a third, blue at two thirds
        is_red * (green - blue)
        + is_green * (blue - red + 2 * chroma)
        + ~(is_red | is_green) * (red - green + 4 * chroma)
    )
    hue += np.rint(np.float32(6 * turns) * chroma).astype(np.int16)
    bands = []
    for own_hue in (0, 2, 4):  # a band is full near its own hue, and fades with the distance
        distance = np.abs(hue - own_hue * chroma)
        distance = np.minimum(distance, np.abs(6 * chroma - distance))
        fade = np.minimum(np.maximum(distance, chroma) - chroma, chroma)
        bands.append(Image.fromarray((top - fade).astype(np.uint8)))
    return Image.merge("RGB", bands)


keep_moved_names(__name__)
