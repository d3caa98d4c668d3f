"""Colour jitter, drawn from a given generator."""

from collections.abc import Sequence

import numpy as np
from PIL import Image, ImageEnhance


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
