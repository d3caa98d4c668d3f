"""Two views of a photo: which cells and tokens show the same place, and their colour jitter."""

import math
from collections.abc import Sequence

import numpy as np
from PIL import Image, ImageEnhance

from common.augment import Box


def overlaps(
    span1: tuple[int, int], span2: tuple[int, int], grid: int, step: int
) -> list[tuple[int, int, int]]:
    """Along one axis: (cell of view 1, cell of view 2, shared length), for every `step`-th cell of
    view 1 from the first that overlaps. A span is a crop's (start, length) in the photo.

    Lengths are in 1/grid of a pixel, which makes them whole numbers and the matching exact.
    """
    (start1, side1), (start2, side2) = span1, span2  # in these units, a cell is `side` long
    offset = grid * (start1 - start2)
    found = []
    for cell1 in range(max(-offset // side1, 0), grid, step):
        low = offset + cell1 * side1  # the cell's edges, from the start of view 2
        high = low + side1
        for cell2 in range(max(low // side2, 0), min(math.ceil(high / side2), grid)):
            shared = min(high, (cell2 + 1) * side2) - max(low, cell2 * side2)
            found.append((cell1, cell2, shared))
    return found


def true_partners(a: Box, b: Box, grid: int) -> np.ndarray:
    """For each token of view 1, the token of view 2 that holds its centre, or -1."""
    centres = (np.arange(grid) + 0.5) / grid
    across = centres[::-1] if a.flipped else centres
    y = (a.top + centres * a.height - b.top) / b.height  # from 0 to 1 inside crop b
    x = (a.left + across * a.width - b.left) / b.width
    rows = np.floor(y * grid)[:, None]  # [grid, 1]
    columns = np.floor(x * grid)  # [grid]
    columns = grid - 1 - columns if b.flipped else columns
    inside = (rows >= 0) & (rows < grid) & (columns >= 0) & (columns < grid)
    return np.where(inside, rows * grid + columns, -1).astype(np.int64).flatten()


# -------------------------------------------------------------------------------------- colours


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
