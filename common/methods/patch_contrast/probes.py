"""Scores for features that were trained without labels."""

from argparse import Namespace

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from common import distributed
from common.loader import EvalLoader, gather
from common.methods.patch_contrast.data import Photos, SingleViews
from common.precision import evaluating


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
        with evaluating(backbone, self._args):
            rows = gather(
                {"index": batch["index"], "mean": backbone(batch["image"]).float().mean(1)}
                for batch in loader
            )
        return rows["mean"].to(distributed.device()), photos.classes[rows["index"].numpy()]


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
