"""Looking at features that were trained without labels: kNN, pictures, and a file to take away."""

import colorsys
import itertools
from argparse import Namespace
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image, ImageDraw
from torch import Tensor, nn

from common import distributed
from common.data.files import write_atomically
from common.data.images import to_image
from common.data.photo_sets import Photos, SingleViews
from common.loader import EvalLoader
from common.precision import evaluating

_PANEL = 192  # pixels on a side of each image in a picture
_PITCH = _PANEL + 6  # from one image to the next


class KnnProbe:
    """How well the images of `bank` vote for the classes of `val`. No bank gives no values.

    Keep one for the whole run, so that its loaders name a bad file once.
    """

    def __init__(self, bank: Photos | None, val: Photos, args: Namespace) -> None:
        self._args, self._sets = args, [bank, val] if bank else []
        self._loaders = [EvalLoader(SingleViews(x, args.image_size), args) for x in self._sets]

    def __call__(self, backbone: nn.Module) -> dict[str, float]:
        """All ranks call this. `backbone` turns uint8 images into patch tokens."""
        if not self._sets:
            return {}
        (bank, bank_classes), (queries, truth) = (
            self._features(backbone, loader, photos)
            for loader, photos in zip(self._loaders, self._sets, strict=True)
        )
        names, labels = np.unique(bank_classes, return_inverse=True)
        winners = _knn_predict(queries, bank, torch.tensor(labels, device=bank.device))
        return {
            "knn": (names[winners.tolist()] == truth).mean(),
            "knn_majority": (names[np.bincount(labels).argmax()] == truth).mean(),
        }

    def _features(
        self, backbone: nn.Module, loader: EvalLoader, photos: Photos
    ) -> tuple[Tensor, np.ndarray]:
        """The mean patch token and the class of each readable image, in order, from all ranks."""
        mine = []
        with evaluating(backbone, self._args):
            for batch in loader:
                means = backbone(batch["image"]).float().mean(1)
                mine.append((batch["index"].tolist(), means.cpu()))
        batches = sorted(itertools.chain(*distributed.all_objects(mine)), key=lambda part: part[0])
        features = torch.cat([means for _, means in batches]).to(distributed.device())
        return features, photos.classes[[index for indices, _ in batches for index in indices]]


def _knn_predict(
    queries: Tensor, bank: Tensor, labels: Tensor, k: int = 20, temperature: float = 0.07
) -> Tensor:
    """Each query's class: its k nearest rows of `bank` vote with weight exp(cosine / temperature).

    This is the protocol of DINO (Caron et al., arXiv:2104.14294).
    """
    bank, classes, winners = F.normalize(bank, dim=1), int(labels.max()) + 1, []
    for chunk in F.normalize(queries, dim=1).split(1024):
        cosines, nearest = (chunk @ bank.T).topk(min(k, len(bank)))
        votes = chunk.new_zeros(len(chunk), classes)
        votes.scatter_add_(1, labels[nearest], (cosines / temperature).exp())
        winners.append(votes.argmax(1))
    return torch.cat(winners)


def spread(features: Tensor) -> Tensor:
    """How much unit-length features [..., d] vary: near 1 if they fill the sphere, 0 if collapsed.

    It is the mean standard deviation of a dimension, times sqrt(d).
    """
    rows = F.normalize(features.detach().float().flatten(0, -2), dim=1)
    return (rows - rows.mean(0)).square().mean(0).sqrt().mean() * rows.shape[1] ** 0.5


def pca_colours(tokens: Tensor) -> Tensor:
    """[B, rows, columns, d] -> [B, 3, rows, columns], from 0 to 1: three principal components,
    fitted to all the images together so that one colour means one thing."""
    rows = tokens.float().flatten(0, 2).cpu()
    rows = rows - rows.mean(0)
    axes = torch.linalg.eigh(rows.T @ rows).eigenvectors[:, -3:].flip(1)
    scores = rows @ (axes * axes.sum(0).sign())  # an axis has no sign of its own
    colours = (0.5 + scores / (4 * scores.square().mean(0).sqrt() + 1e-12)).clamp(0, 1)
    return colours.view(*tokens.shape[:3], 3).permute(0, 3, 1, 2)


def side_by_side(images: Iterable[Tensor]) -> Image.Image:
    """Square images [3, S, S] of any sizes, enlarged without smoothing."""
    panels = [to_image(pixels) for pixels in images]
    sheet = Image.new("RGB", (_PITCH * (len(panels) - 1) + _PANEL, _PANEL), "white")
    for number, panel in enumerate(panels):
        sheet.paste(panel.resize((_PANEL, _PANEL), Image.Resampling.NEAREST), (_PITCH * number, 0))
    return sheet


def draw_pairs(views: Tensor, pairs: Sequence[Sequence[int]], grid: int) -> Image.Image:
    """Two views, with both cells of each pair outlined in one colour and joined by a line."""
    sheet, side = side_by_side(views), _PANEL / grid
    draw = ImageDraw.Draw(sheet)
    for number, pair in enumerate(pairs):
        colour = tuple(round(255 * v) for v in colorsys.hsv_to_rgb(number / len(pairs), 1, 1))
        centres = []
        for view, cell in enumerate(pair):
            x, y = view * _PITCH + cell % grid * side, cell // grid * side
            draw.rectangle((x, y, x + side - 1, y + side - 1), outline=colour, width=2)
            centres.append((x + side / 2, y + side / 2))
        draw.line(centres, fill=colour)
    return sheet


def write_features(path: Path, batches: Iterable[Tensor]) -> tuple[int, ...]:
    """Join batches in a float32 .npy file, with only one in memory at a time. Return its shape."""
    shape: tuple[int, ...] = (0,)
    with write_atomically(path) as temporary, temporary.open("wb") as file:
        for batch in batches:
            shape = (shape[0] + len(batch), *batch.shape[1:])
            file.seek(0)  # NumPy leaves room in a header for the first axis to grow
            header = {"descr": "<f4", "fortran_order": False, "shape": shape}
            np.lib.format.write_array_header_1_0(file, header)
            file.seek(0, 2)
            file.write(batch.float().cpu().numpy().astype("<f4").tobytes())
    return shape
