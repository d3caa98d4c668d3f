"""The pictures in the report."""

import torch
from torch import Tensor


def tinted(frames: Tensor, cells: Tensor) -> Tensor:
    """uint8 [..., 3, S, S], turned red in the grid's cells [..., n] that are not 0."""
    grid = round(cells.shape[-1] ** 0.5)
    zoom, cells = frames.shape[-1] // grid, cells.unflatten(-1, (1, grid, grid))
    marked = cells.repeat_interleave(zoom, -1).repeat_interleave(zoom, -2) != 0
    red, others = frames.tensor_split([1], -3)
    return torch.cat([torch.where(marked, red // 2 + 128, red), others], -3)
