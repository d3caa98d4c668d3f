"""The published resize and crop of images."""

import functools

import numpy as np
import torch
from PIL import Image
from torch import Tensor


def clip_crop(image: Image.Image, side: int) -> Image.Image:
    """CLIP's two steps: a bicubic resize of the short side to `side`, then a centre crop.

    One resize of the central square would sample other points, since each step rounds to pixels.
    """
    width, height = (side * length // min(image.size) for length in image.size)
    image = image.resize((width, height), Image.Resampling.BICUBIC)
    left, top = round((width - side) / 2), round((height - side) / 2)
    return image.crop((left, top, left + side, top + side))


def smooth_resize(pixels: Tensor, side: int) -> Tensor:
    """Squash [C, H, W] to a float32 square, with scikit-image's arithmetic: a Gaussian blur
    against aliasing, then linear interpolation, both with mirrored edges."""
    pixels = pixels.contiguous().float()
    height, width = pixels.shape[1:]
    if (height, width) == (side, side):
        return pixels
    return _resize_matrix(height, side) @ (pixels @ _resize_matrix(width, side).T)


@functools.lru_cache(maxsize=32)
def _resize_matrix(old: int, new: int) -> Tensor:
    """[new, old]: the blur and the interpolation along one axis, as one linear map."""
    sigma = max(0.0, (old / new - 1) / 2)
    radius = int(4 * sigma + 0.5)
    taps = np.arange(-radius, radius + 1)
    kernel = np.exp(-0.5 * (taps / sigma) ** 2) if radius else np.ones(1)
    centres = (np.arange(new)[:, None] + 0.5) * old / new - 0.5
    left = np.floor(centres).astype(int)
    period = max(1, 2 * (old - 1))
    matrix = np.zeros((new, old))
    for neighbour in (left, left + 1):
        sources = (neighbour + taps) % period
        weights = (1 - abs(centres - neighbour)) * kernel / kernel.sum()
        mirrored = np.minimum(sources, period - sources)  # [new, taps]
        np.add.at(matrix, (np.arange(new)[:, None], mirrored), weights)
    return torch.from_numpy(matrix).float()
