"""The pictures in the report."""

import colorsys
from collections.abc import Sequence
from typing import Any

import torch
from PIL import Image, ImageDraw
from torch import Tensor, nn

from common.loader import Batch
from common.precision import evaluating
from common.report import Picture, side_by_side
from common.run import Run


def show_samples(run: Run, backbone: nn.Module, samples: Any, batch: Batch, views: Tensor) -> None:
    """For a batch of the script's `samples`, on its final `views`: matched cells, and tokens."""
    args = run.args
    grid = args.image_size // args.patch_size
    matches, maps = [], []
    for row, index in enumerate(batch["index"].tolist()):
        name, both = samples.paths[index].name, views[row]
        by_level = [batch[key][row].split(args.pairs) for key in ("cells", "weights")]
        for side, cells, weights in zip(args.cells, *by_level, strict=True):
            pairs = cells[weights > 0].tolist()  # without padding
            caption = f"{name}: {side} px cells, {len(pairs)} of {len(cells)} pairs"
            matches.append(Picture(draw_pairs(both, pairs, args.image_size // side), caption))

        with evaluating(backbone, args):
            tokens = backbone(both)  # [2, N, D]
        colours = pca_colours(tokens.unflatten(1, (grid, grid)))
        maps.append(Picture(side_by_side([*both, *colours]), name))
    run.show("Matched cells", matches)
    run.show("Two views, and a PCA of their patch features", maps)


def draw_pairs(views: Tensor, pairs: Sequence[Sequence[int]], grid: int) -> Image.Image:
    """Two square views, with both cells of each pair outlined in one colour and joined."""
    sheet = side_by_side(views)
    draw = ImageDraw.Draw(sheet)
    side = sheet.height / grid
    for number, pair in enumerate(pairs):
        colour = tuple(round(255 * v) for v in colorsys.hsv_to_rgb(number / len(pairs), 1, 1))
        centres = []
        for view, cell in enumerate(pair):
            x = view * (sheet.width - sheet.height) + cell % grid * side
            y = cell // grid * side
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
    deviations = scores.square().mean(0).sqrt()
    colours = (0.5 + scores / (4 * deviations + 1e-12)).clamp(0, 1)
    return colours.view(*tokens.shape[:3], 3).permute(0, 3, 1, 2)
