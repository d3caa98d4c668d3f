"""The pictures in the report."""

import colorsys
from collections.abc import Sequence

import torch
from PIL import Image, ImageDraw
from torch import Tensor

from common.report import side_by_side


def draw_pairs(views: Tensor, pairs: Sequence[Sequence[int]], grid: int) -> Image.Image:
    """Two square views, with both cells of each pair outlined in one colour and joined."""
    sheet = side_by_side(views)
    draw, side = ImageDraw.Draw(sheet), sheet.height / grid
    for number, pair in enumerate(pairs):
        colour = tuple(round(255 * v) for v in colorsys.hsv_to_rgb(number / len(pairs), 1, 1))
        centres = []
        for view, cell in enumerate(pair):
            x, y = view * (sheet.width - sheet.height) + cell % grid * side, cell // grid * side
            draw.rectangle((x, y, x + side - 1, y + side - 1), outline=colour, width=2)
            centres.append((x + side / 2, y + side / 2))
        draw.line(centres, fill=colour)
    return sheet


def pca_colours(tokens: Tensor) -> Tensor:
    """[B, rows, columns, d] -> [B, 3, rows, columns], from 0 to 1: three principal components,
    fitted to all the images together so that one colour means one thing."""
    rows = tokens.float().flatten(0, 2).cpu()
    rows = rows - rows.mean(0)
    axes = torch.linalg.eigh(rows.T @ rows).eigenvectors[:, -3:].flip(1)
    scores = rows @ (axes * axes.sum(0).sign())  # an axis has no sign of its own
    colours = (0.5 + scores / (4 * scores.square().mean(0).sqrt() + 1e-12)).clamp(0, 1)
    return colours.view(*tokens.shape[:3], 3).permute(0, 3, 1, 2)
