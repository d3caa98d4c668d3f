"""Exact multi-label scores over all ranks, in memory that grows with the positives alone.

A class's average precision needs, for each of its positives, the number of negatives that score
at least as high. So the ranks first share their positives' logits, then each counts its own
negatives against them, and the counts are summed.
"""

import tempfile
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from common import distributed
from common.errors import RunError
from common.methods.tagger.mistakes import MistakeFinder

_GRID = np.arange(1, 100) / 100  # the probabilities tried as one threshold for all classes
_CHUNK = 2048  # images sorted at a time


@dataclass
class TagScores:
    """Each array has one entry per class, NaN if the class has no positive. Scores are 0 to 1."""

    images: int
    positives: np.ndarray
    ap: np.ndarray
    threshold: float  # the one for all classes; a tag is predicted at or above it
    micro_f1: float
    precision: np.ndarray  # these three are at `threshold`
    recall: np.ndarray
    f1: np.ndarray
    best_f1: np.ndarray  # at each class's own best threshold
    best_threshold: np.ndarray
    # Not by class: the labels that the model contradicts most, from `MistakeFinder.ranked`.
    mistakes: np.ndarray = field(default_factory=lambda: np.empty(0))


def chance_map(positives: np.ndarray, images: int) -> tuple[float, float]:
    """The mean and the standard deviation of the mAP of random scores, from 0 to 100.

    `positives` has each class's count. The mean is exact. The deviation takes the classes as
    independent, and AP as linear in whether each rank holds a positive.
    """
    counts = positives[positives > 0].astype(float)  # [classes]
    others = max(images - 1, 1)
    share = (counts - 1) / others  # of positives, among the images other than one positive
    inverse_rank = 1 / np.arange(1, images + 1)
    mean = share + (1 - share) * inverse_rank.mean()

    # A positive gains from its own rank, and from raising the precision of all below it.
    below = -inverse_rank.cumsum()
    (own_variance, covariance), (_, below_variance) = np.cov(inverse_rank, below, bias=True)
    variance = (1 - share) ** 2 * own_variance + share**2 * below_variance
    variance += 2 * share * (1 - share) * covariance
    variance *= (images - counts) / (counts * others)  # of a mean of draws without replacement
    return 100 * float(mean.mean()), 100 * float(np.sqrt(variance.sum())) / len(counts)


class MultiLabelScorer:
    """`add` this rank's batches, then call `compute` on all ranks, once.

    Logits are needed twice, so beyond 256 MB they wait in a temporary file.
    """

    def __init__(self, num_classes: int) -> None:
        self.num_classes = num_classes
        self.images = 0
        self._classes = [np.empty(0, np.int32)]  # the class and the logit of each positive
        self._logits = [np.empty(0, np.float32)]
        self._negatives = tempfile.SpooledTemporaryFile(max_size=2**28)  # noqa: SIM115
        self._finite = True
        self._mistakes = MistakeFinder(num_classes)

    def add(self, logits: Tensor, targets: Tensor, index: Tensor | None = None) -> None:
        """Both are [images, classes]. With the images' `index` in the set, mistakes are kept."""
        values = logits.detach().float().cpu().numpy().copy()
        self._finite &= bool(np.isfinite(values).all())
        labels = targets.bool().cpu().numpy()
        if index is not None:
            self._mistakes.add(values, labels, index.cpu().numpy())
        positions = np.flatnonzero(labels)
        self._classes.append((positions % self.num_classes).astype(np.int32))
        self._logits.append(values.flat[positions])
        values.flat[positions] = -np.inf
        self._negatives.write(values.data)
        self.images += len(values)

    def compute(self, threshold: float | None = None) -> TagScores:
        """F1 is at `threshold`, or by default at the threshold that gives the best micro F1."""
        positives, images = self._gather_positives()
        counts = np.array([len(own) for own in positives])  # [classes]

        # Count false positives at each threshold of the grid, and at each positive's logit.
        grid = _GRID if threshold is None else np.array([threshold])
        with np.errstate(divide="ignore"):
            cuts = np.log(grid / (1 - grid)).astype(np.float32).clip(-1e30, 1e30)  # as logits
        false = self._count_negatives([np.concatenate([cuts, own]) for own in positives])

        # Each class alone, with a threshold at each of its positives.
        ap, best_f1, best_threshold = np.full((3, self.num_classes), np.nan)
        for c in np.flatnonzero(counts):
            tp = counts[c] - np.searchsorted(positives[c], positives[c])  # [its positives]
            fp = false[c][len(cuts) :]
            ap[c] = np.mean(tp / (tp + fp))
            f1 = 2 * tp / (tp + fp + counts[c])
            best_f1[c] = f1.max()
            best_threshold[c] = positives[c][f1.argmax()]

        # One threshold for all classes.
        tp = counts[:, None] - np.array([np.searchsorted(own, cuts) for own in positives])
        fp = np.array([row[: len(cuts)] for row in false])  # [classes, grid]
        micro_f1 = 2 * tp.sum(0) / np.maximum(tp.sum(0) + fp.sum(0) + counts.sum(), 1)  # [grid]
        best = micro_f1.argmax()
        tp, fp = tp[:, best], fp[:, best]  # [classes]
        present = np.where(counts > 0, counts, np.nan)
        return TagScores(
            images=images,
            positives=counts,
            ap=ap,
            threshold=float(grid[best]),
            micro_f1=float(micro_f1[best]),
            precision=np.where(counts > 0, tp / np.maximum(tp + fp, 1), np.nan),
            recall=tp / present,
            f1=2 * tp / (tp + fp + present),
            best_f1=best_f1,
            best_threshold=torch.from_numpy(best_threshold).sigmoid().numpy(),
            mistakes=self._mistakes.ranked(float(grid[best])),
        )

    def _gather_positives(self) -> tuple[list[np.ndarray], int]:
        """From all ranks: each class's positive logits in rising order, and the count of images."""
        classes, logits = np.concatenate(self._classes), np.concatenate(self._logits)
        ranks = distributed.all_objects((classes, logits, self.images, self._finite))
        class_parts, logit_parts, images, finite = zip(*ranks, strict=True)
        if not all(finite):
            raise RunError("the model's outputs are not finite. Try --precision bf16 or fp32.")
        classes, logits = np.concatenate(class_parts), np.concatenate(logit_parts)
        logits = logits[np.lexsort((logits, classes))]
        counts = np.bincount(classes, minlength=self.num_classes)
        return np.split(logits, counts.cumsum()[:-1]), sum(images)

    def _count_negatives(self, cuts: list[np.ndarray]) -> list[np.ndarray]:
        """For each class and each of its cuts, the negatives at or above it, on all ranks."""
        ends = np.cumsum([len(own) for own in cuts])
        total = np.zeros(ends[-1], np.int64)
        counts = np.split(total, ends[:-1])  # views of `total`
        with self._negatives as file:
            file.seek(0)
            while data := file.read(4 * _CHUNK * self.num_classes):
                chunk = np.frombuffer(data, np.float32).reshape(-1, self.num_classes)
                for start in range(0, self.num_classes, 64):  # a transpose that stays in the cache
                    rows = chunk[:, start : start + 64].copy().T.copy()
                    rows.sort()
                    for c, row in enumerate(rows, start):
                        counts[c] += len(row) - row.searchsorted(cuts[c])
        return np.split(distributed.all_sum(torch.from_numpy(total)).numpy(), ends[:-1])
