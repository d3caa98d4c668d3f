"""Pictures for a report, from tensors."""

import colorsys
import math
from collections.abc import Iterable, Sequence

import torch
from PIL import Image, ImageDraw, ImageOps
from torch import Tensor

from common.data.images import to_image

_GAP = 6  # pixels between two panels


def side_by_side(panels: Iterable[Tensor], height: int = 192) -> Image.Image:
    """Images [3, H, W], as uint8 or from 0 to 1, brought to one height without smoothing."""
    images = [to_image(pixels) for pixels in panels]
    widths = [image.width * height // image.height for image in images]
    sheet, left = Image.new("RGB", (sum(widths) + _GAP * (len(widths) - 1), height), "white"), 0
    for image, width in zip(images, widths, strict=True):
        sheet.paste(image.resize((width, height), Image.Resampling.NEAREST), (left, 0))
        left += width + _GAP
    return sheet


def animation(clips: Tensor) -> list[Image.Image]:
    """The frames of clips [clips, T, 3, H, W] that play side by side."""
    return [side_by_side(frames, 128) for frames in clips.unbind(1)]


def contact_sheet(images: Sequence[Image.Image]) -> Image.Image:
    """A square of thumbnails, in reading order."""
    side = 96
    columns, step = math.ceil(math.sqrt(len(images))), side + 2
    sheet = Image.new("RGB", (columns * step, math.ceil(len(images) / columns) * step), "white")
    for number, image in enumerate(images):
        row, column = divmod(number, columns)
        sheet.paste(ImageOps.pad(image, (side, side), color="white"), (column * step, row * step))
    return sheet


def draw_pairs(views: Tensor, pairs: Sequence[Sequence[int]], grid: int) -> Image.Image:
    """Two square views, with both cells of each pair outlined in one colour and joined."""
    sheet = side_by_side(views)
    draw, side = ImageDraw.Draw(sheet), sheet.height / grid
    for number, pair in enumerate(pairs):
        colour = tuple(round(255 * v) for v in colorsys.hsv_to_rgb(number / len(pairs), 1, 1))
        centres = []
        for view, cell in enumerate(pair):
            x, y = view * (sheet.height + _GAP) + cell % grid * side, cell // grid * side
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


def tinted(frames: Tensor, cells: Tensor) -> Tensor:
    """uint8 [..., 3, S, S], turned red in the grid's cells [..., n] that are not 0."""
    grid = round(cells.shape[-1] ** 0.5)
    zoom, cells = frames.shape[-1] // grid, cells.unflatten(-1, (1, grid, grid))
    marked = cells.repeat_interleave(zoom, -1).repeat_interleave(zoom, -2) != 0
    red, others = frames.tensor_split([1], -3)
    return torch.cat([torch.where(marked, red // 2 + 128, red), others], -3)
