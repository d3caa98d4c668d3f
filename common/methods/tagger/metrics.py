"""Exact multi-label scores over all ranks, in memory that grows with the positives alone.

A tag's average precision needs, for each of its positives, the number of negatives that score
at least as high. So the ranks first share their positives' logits, then each counts its own
negatives against them, and the counts are summed.
"""

import tempfile
from dataclasses import dataclass
from typing import IO

import numpy as np
import torch
from torch import Tensor

from common import distributed, meters
from common.errors import RunError, refuse_if

MOST = 1000  # suspect labels that are kept
_GRID = np.arange(1, 100) / 100  # the probabilities tried as one threshold for all tags
_CHUNK = 2048  # images sorted at a time
_UNFITTED = 2  # the part of the images that no threshold is fitted on; 0 and 1 are the halves
_CELL = np.dtype([("image", "i4"), ("tag", "i4"), ("logit", "f4"), ("label", "?")])


@dataclass
class TagScores:
    """Each array has one entry a tag, NaN if the tag has no positive. Scores are 0 to 1.

    A tag that is on every image has no AP either, since any order of them would be perfect.
    """

    images: int
    positives: np.ndarray
    ap: np.ndarray
    interval: tuple[float, float]  # of the mean of `ap`, at 95%
    threshold: float  # the one for all tags; a tag is predicted at or above it
    micro_f1: float  # these four judge no image by a threshold that was fitted on it
    precision: np.ndarray
    recall: np.ndarray
    f1: np.ndarray
    best_f1: np.ndarray  # at each tag's own best threshold
    best_threshold: np.ndarray
    cells: np.ndarray  # not by tag: all positives, and the negatives of `_highest_of`
    choices: np.ndarray  # for a model that gives one class: each image's true class, and the given


class Scorer:
    """`add` this rank's batches, then call `compute` on all ranks, once.

    `keys` are those of the images' groups, and `is_fitted` marks the ones that the threshold is
    or was fitted on. These form two halves, and each is judged by a threshold fitted on the other.
    Logits are needed twice, so beyond 128 MB a part they wait in a temporary file.
    A model that is not `multi_label` is judged by its best class, and by no threshold.
    """

    def __init__(
        self, num_tags: int, keys: np.ndarray, is_fitted: np.ndarray, multi_label: bool = True
    ) -> None:
        self._multi_label = multi_label
        self._choices = [np.empty((0, 2), int)]
        self._num_tags = num_tags
        self._keys = keys
        self._parts = np.where(is_fitted, keys % 2, _UNFITTED).astype(np.int8)  # [images]
        self._images = 0
        self._is_finite = True
        self._positives = [np.empty(0, _CELL)]
        self._negatives = [tempfile.SpooledTemporaryFile(2**27) for _ in range(3)]  # noqa: SIM115
        self._highest = np.empty(0, _CELL)  # of the negatives
        self._floor = -np.inf  # a negative can join them if it reaches this, or its tag's top
        self._tops = np.full(num_tags, -np.inf, np.float32)

    def add(self, logits: Tensor, targets: Tensor, index: Tensor) -> None:
        """`logits` and `targets` are [B, tags], and `index` [B] has their places in the set."""
        values = logits.detach().float().cpu().numpy().copy()
        labels, images = targets.bool().cpu().numpy(), index.cpu().numpy()

        def cells(mask: np.ndarray) -> np.ndarray:
            rows, tags = np.divmod(np.flatnonzero(mask), self._num_tags)
            columns = [images[rows], tags, values[rows, tags], labels[rows, tags]]
            return np.rec.fromarrays(columns, dtype=_CELL)

        self._images += len(values)
        self._is_finite &= bool(np.isfinite(values).all())
        self._positives.append(cells(labels))
        if not self._multi_label:  # an image with no class of the model's has the true class -1
            true = np.where(labels.any(1), np.where(labels, values, -np.inf).argmax(1), -1)
            self._choices.append(np.stack([true, values.argmax(1)], axis=1))
        values[labels] = -np.inf
        self._tops = np.maximum(self._tops, values.max(0))
        is_high = ~labels & (values >= np.minimum(self._floor, self._tops))
        self._highest = np.append(self._highest, cells(is_high))
        if len(self._highest) > 2 * (MOST + self._num_tags):
            self._highest = _highest_of(self._highest)
            self._floor = self._highest["logit"][MOST - 1]
        for row, part in zip(values, self._parts[images], strict=True):
            self._negatives[part].write(row.data)

    def compute(self, threshold: float | None = None) -> TagScores:
        """Without a `threshold`, the one that gives the best micro F1 is fitted."""
        mine = (np.concatenate(self._positives), self._highest, self._images, self._is_finite)
        found, highest, images, is_finite = zip(*distributed.all_objects(mine), strict=True)
        if not all(is_finite):
            raise RunError("the model's outputs are not finite. Try --precision bf16 or fp32.")
        positives = np.concatenate(found)
        refuse_if(not len(positives), "none of the scored images that can be read has a tag")
        order = np.lexsort((positives["image"], positives["logit"], positives["tag"]))
        positives = positives[order]
        tags, logits = positives["tag"], positives["logit"]
        counts = np.bincount(tags, minlength=self._num_tags)
        present = np.where(counts > 0, counts, np.nan)
        ends = counts.cumsum()[:-1]
        by_tag = np.split(logits, ends)

        # Count false positives at each threshold of the grid, and at each positive's logit.
        grid = _GRID if threshold is None else np.union1d(_GRID, [threshold])
        with np.errstate(divide="ignore"):
            cuts = np.log(grid / (1 - grid)).astype(np.float32).clip(-1e30, 1e30)  # as logits
        limits = [np.append(cuts, own) for own in by_tag]
        counted = [_count_negatives(file, limits) for file in self._negatives]
        false = np.array([[x[: len(cuts)] for x in part] for part in counted])  # [3, tags, grid]
        fp = np.sum([np.concatenate([x[len(cuts) :] for x in part]) for part in counted], 0)

        # Each tag alone, with a threshold at each of its positives.
        tp = np.concatenate([len(own) - own.searchsorted(own) for own in by_tag])
        ap = np.bincount(tags, tp / (tp + fp), self._num_tags) / present
        ap[counts == sum(images)] = np.nan
        ranked = [x[np.isfinite(ap)[tags]] for x in (tags, self._keys[positives["image"]], tp, fp)]
        interval = _map_interval(*ranked) if len(ranked[0]) else (np.nan, np.nan)
        best_f1, best_threshold = np.full((2, self._num_tags), np.nan)
        for c, f1 in enumerate(np.split(2 * tp / (tp + fp + counts[tags]), ends)):
            if len(f1):
                best_f1[c], best_threshold[c] = f1.max(), by_tag[c][f1.argmax()]

        # One threshold for all tags. Each half takes the other's.
        parts, totals = self._parts[positives["image"]], false.sum(1)
        best = _fit(cuts, logits, totals.sum(0))
        best = best if threshold is None else int(grid.searchsorted(threshold))
        halves = [_fit(cuts, logits[parts == other], totals[other]) for other in (1, 0)]
        chosen = np.array([*halves, best])
        tp = np.bincount(tags, logits >= cuts[chosen][parts], self._num_tags)
        fp = false[np.arange(3), :, chosen].sum(0)  # [tags]
        choices = np.concatenate(distributed.all_objects(np.concatenate(self._choices)))
        if not self._multi_label:
            true, given = choices.T
            tp = np.bincount(given, true == given, self._num_tags)
            fp = np.bincount(given, true != given, self._num_tags)
        return TagScores(
            images=sum(images),
            positives=counts,
            ap=ap,
            interval=interval,
            threshold=float(grid[best]),
            micro_f1=float(2 * tp.sum() / (tp.sum() + fp.sum() + counts.sum())),
            precision=np.where(counts > 0, tp / np.maximum(tp + fp, 1), np.nan),
            recall=tp / present,
            f1=2 * tp / (tp + fp + present),
            best_f1=best_f1,
            best_threshold=torch.from_numpy(best_threshold).sigmoid().numpy(),
            cells=np.append(positives, _highest_of(np.concatenate(highest))),
            choices=choices,
        )


def _highest_of(cells: np.ndarray) -> np.ndarray:
    """The MOST highest in order, then any other tag's highest. Ties do not depend on the ranks."""
    cells = cells[np.lexsort((cells["tag"], cells["image"], -cells["logit"]))]
    firsts = np.unique(cells["tag"], return_index=True)[1]
    return np.append(cells[:MOST], cells[firsts[firsts >= MOST]])


def _count_negatives(file: IO[bytes], limits: list[np.ndarray]) -> list[np.ndarray]:
    """For each tag, the negatives in all ranks' `file` at or above each of its `limits`."""
    ends = np.cumsum([len(own) for own in limits])
    counts = np.zeros(ends[-1], np.int64)
    by_tag = np.split(counts, ends[:-1])  # views
    with file:
        file.seek(0)
        while data := file.read(4 * _CHUNK * len(limits)):
            chunk = np.frombuffer(data, np.float32).reshape(-1, len(limits))
            for start in range(0, len(limits), 64):  # a transpose that stays in the cache
                rows = chunk[:, start : start + 64].copy().T.copy()
                rows.sort()
                for c, row in enumerate(rows, start):
                    by_tag[c] += len(row) - row.searchsorted(limits[c])
    return np.split(distributed.all_sum(torch.from_numpy(counts)).numpy(), ends[:-1])


def _fit(cuts: np.ndarray, positives: np.ndarray, false: np.ndarray) -> int:
    """Which cut gives the best micro F1; of equal ones, the middle. `positives` are their logits,
    and `false` counts the negatives at or above each cut."""
    tp = len(positives) - np.sort(positives).searchsorted(cuts)
    f1 = 2 * tp / np.maximum(tp + false + len(positives), 1)
    best = np.flatnonzero(f1 == f1.max())
    return best[len(best) // 2]


def _map_interval(
    tags: np.ndarray, images: np.ndarray, tp: np.ndarray, fp: np.ndarray
) -> tuple[float, float]:
    """Where the mAP of these tags on many more such images lies. Each positive has its tag,
    its image, and the true and false positives down to it.

    mAP is a weighted mean of the positives' precisions, so it gets the interval of a share among
    as many trials as those weights are worth. They are worth fewer if an image's tags err together.
    """
    counts = np.bincount(tags)
    weights = 1 / (counts[tags] * np.count_nonzero(counts))
    precision = tp / (tp + fp)
    errors = weights * (precision - np.bincount(tags, precision)[tags] / counts[tags])
    by_image = np.bincount(np.unique(images, return_inverse=True)[1], errors)
    together = max(1, np.sum(by_image**2) / max(np.sum(errors**2), 1e-30))
    trials = 1 / (together * np.sum(weights**2))

    # A positive counts towards its own precision, which flatters rare tags. The lower end
    # leaves it out, and takes the mAP if nothing else ranks so high.
    mean = np.average(precision, weights=weights)
    others = tp - 1 + fp
    modest = np.average(np.where(others, (tp - 1) / np.maximum(others, 1), mean), weights=weights)
    low = meters.of_share("mAP", modest * trials, trials)["mAP_low"]
    return low, meters.of_share("mAP", mean * trials, trials)["mAP_high"]


def chance_map(positives: np.ndarray, images: int) -> tuple[float, float]:
    """The mean and the standard deviation of the mAP of random scores, from 0 to 100.

    `positives` has each tag's count. The mean is exact. The deviation takes the tags as
    independent, and AP as linear in whether each rank holds a positive.
    """
    counts = positives[(positives > 0) & (positives < images)].astype(float)  # [tags]
    share = (counts - 1) / (images - 1)  # of positives, among the images other than one positive
    inverse_rank = 1 / np.arange(1, images + 1)
    mean = share + (1 - share) * inverse_rank.mean()

    # A positive gains from its own rank, and from raising the precision of all below it.
    gains = np.cov(inverse_rank, -inverse_rank.cumsum(), bias=True)  # [2, 2]
    variance = np.einsum("it,ij,jt->t", [1 - share, share], gains, [1 - share, share])
    variance *= (images - counts) / (counts * (images - 1))  # draws without replacement
    return 100 * float(mean.mean()), 100 * float(np.sqrt(variance.sum())) / len(counts)
