"""Which cells and tokens of two crops show the same place in the photo."""

import math

import numpy as np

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
