"""Exact multi-label scores over all ranks, in memory that grows with the positives alone.

A class's average precision needs, for each of its positives, the number of negatives that score
at least as high. So the ranks first share their positives' logits, then each counts its own
negatives against them, and the counts are summed.
"""

import tempfile
from dataclasses import dataclass
from typing import IO

import numpy as np
import torch
from torch import Tensor

from common import distributed, intervals
from common.errors import RunError, refuse_if

_GRID = np.arange(1, 100) / 100  # the probabilities tried as one threshold for all classes
_CHUNK = 2048  # images sorted at a time
_UNFITTED = 2  # the part of the images that no threshold is fitted on; 0 and 1 are the halves
_POSITIVE = np.dtype([("class", "i4"), ("logit", "f4"), ("image", "i4")])
MOST = 1000  # labels kept over all tags
PER_TAG = 3  # and, for each tag, those kept of each kind
_ROW = np.dtype([("image", "i8"), ("tag", "i4"), ("label", "?"), ("logit", "f4"), ("margin", "f8")])


class MistakeFinder:
    """The labels that a model contradicts most. `add` batches, then call `ranked` on all ranks.

    A label's margin is how far, in logits, the model is beyond the threshold. The asymmetric loss
    raises all probabilities, so their distance from a half would put missing tags first.
    """

    def __init__(self, num_tags: int) -> None:
        self._pools = [_Pool(num_tags, label=False), _Pool(num_tags, label=True)]

    def add(self, logits: np.ndarray, labels: np.ndarray, images: np.ndarray) -> None:
        """`logits` and `labels` are [B, tags]. `images` [B] are the rows' places in the set."""
        for pool in self._pools:
            pool.add(logits, labels, images)

    def ranked(self, threshold: float) -> np.ndarray:
        """Rows of image, tag, label, logit and margin, the widest margin first. Among them are the
        first MOST of all labels, and each tag's first PER_TAG false positives and misses."""
        for pool in self._pools:
            pool.prune()
        mine = np.concatenate([part for pool in self._pools for part in pool.parts])
        rows = np.concatenate(distributed.all_objects(mine))
        threshold = min(max(threshold, 1e-6), 1 - 1e-6)
        cut = np.log(threshold / (1 - threshold))
        rows["margin"] += np.where(rows["label"], cut, -cut)
        return _in_order(rows)


class _Pool:
    """The candidates with one label. Their order does not depend on the threshold, which is not
    yet known, so their margins are counted from logit 0."""

    def __init__(self, num_tags: int, label: bool) -> None:
        self.label = label
        self.parts = [np.empty(0, _ROW)]
        self._floors = np.full(num_tags, -np.inf, np.float32)  # the least margin that can matter
        self._added = 0

    def add(self, logits: np.ndarray, labels: np.ndarray, images: np.ndarray) -> None:
        margins = -logits if self.label else logits  # [B, tags]
        is_candidate = (labels == self.label) & (margins >= self._floors)
        row, tag = np.divmod(np.flatnonzero(is_candidate), logits.shape[1])
        part = np.empty(len(row), _ROW)
        part["image"] = images[row]
        part["tag"] = tag
        part["label"] = self.label
        part["logit"] = logits[row, tag]
        part["margin"] = margins[row, tag]
        self.parts.append(part)
        self._added += len(part)
        if self._added > MOST + PER_TAG * len(self._floors):
            self.prune()

    def prune(self) -> None:
        rows = _in_order(np.concatenate(self.parts))
        by_tag = np.argsort(rows["tag"], kind="stable")
        tags = rows["tag"][by_tag]
        place_in_tag = np.empty(len(rows), int)
        place_in_tag[by_tag] = np.arange(len(rows)) - tags.searchsorted(tags)
        self.parts = [rows[(np.arange(len(rows)) < MOST) | (place_in_tag < PER_TAG)]]
        self._added = 0
        if len(rows) >= MOST:
            last = rows[place_in_tag == PER_TAG - 1]  # of each tag that has so many
            self._floors[last["tag"]] = np.minimum(last["margin"], rows["margin"][MOST - 1])


def _in_order(rows: np.ndarray) -> np.ndarray:
    """Ties go by image and tag, so neither the batches nor the ranks matter."""
    return rows[np.lexsort((rows["tag"], rows["image"], -rows["margin"]))]


@dataclass
class TagScores:
    """Each array has one entry per class, NaN if the class has no positive. Scores are 0 to 1."""

    images: int
    positives: np.ndarray
    ap: np.ndarray
    interval: tuple[float, float]  # of the mean of `ap`, at 95%
    threshold: float  # the one for all classes; a tag is predicted at or above it
    micro_f1: float  # these four judge no image by a threshold that was fitted on it
    precision: np.ndarray
    recall: np.ndarray
    f1: np.ndarray
    best_f1: np.ndarray  # at each class's own best threshold
    best_threshold: np.ndarray
    mistakes: np.ndarray  # not by class: the result of `MistakeFinder.ranked`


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


def _map_interval(
    classes: np.ndarray, images: np.ndarray, tp: np.ndarray, fp: np.ndarray
) -> tuple[float, float]:
    """Where the mAP of these classes on many more such images lies. Each positive has its class,
    its image, and the true and false positives down to it.

    mAP is a weighted mean of the positives' precisions, so it gets the interval of a share among
    as many trials as those weights are worth. They are worth fewer if an image's tags err together.
    """
    counts = np.bincount(classes)
    weights = 1 / (counts[classes] * np.count_nonzero(counts))
    precision = tp / (tp + fp)
    errors = weights * (precision - np.bincount(classes, precision)[classes] / counts[classes])
    by_image = np.bincount(np.unique(images, return_inverse=True)[1], errors)
    together = max(1, np.sum(by_image**2) / max(np.sum(errors**2), 1e-30))
    trials = 1 / (together * np.sum(weights**2))

    # A positive counts towards its own precision, which flatters rare classes. The lower end
    # leaves it out, and takes the mAP if nothing else ranks so high.
    mean = np.average(precision, weights=weights)
    others = tp - 1 + fp
    modest = np.average(np.where(others, (tp - 1) / np.maximum(others, 1), mean), weights=weights)
    return (
        intervals.of_share("", modest * trials, trials)["_low"],
        intervals.of_share("", mean * trials, trials)["_high"],
    )


def _fit(cuts: np.ndarray, positives: np.ndarray, false: np.ndarray) -> int:
    """Which cut gives the best micro F1; of equal ones, the middle. `positives` are their logits,
    and `false` counts the negatives at or above each cut."""
    tp = len(positives) - np.sort(positives).searchsorted(cuts)
    f1 = 2 * tp / np.maximum(tp + false + len(positives), 1)
    best = np.flatnonzero(f1 == f1.max())
    return best[len(best) // 2]


class MultiLabelScorer:
    """`add` this rank's batches, then call `compute` on all ranks, once.

    `keys` are those of the images' groups, and `is_fitted` marks the ones that the threshold is
    or was fitted on. These form two halves, and each is judged by a threshold fitted on the other.
    Logits are needed twice, so beyond 128 MB a part they wait in a temporary file.
    """

    def __init__(self, num_classes: int, keys: np.ndarray, is_fitted: np.ndarray) -> None:
        self.num_classes = num_classes
        self.images = 0
        self._keys = keys
        self._parts = np.where(is_fitted, keys % 2, _UNFITTED).astype(np.int8)  # [images]
        self._positives = [np.empty(0, _POSITIVE)]
        self._negatives = [tempfile.SpooledTemporaryFile(2**27) for _ in range(3)]  # noqa: SIM115
        self._finite = True
        self._mistakes = MistakeFinder(num_classes)

    def add(self, logits: Tensor, targets: Tensor, index: Tensor) -> None:
        """`logits` and `targets` are [B, classes], and `index` [B] has their places in the set."""
        values = logits.detach().float().cpu().numpy().copy()
        labels, images = targets.bool().cpu().numpy(), index.cpu().numpy()
        self._finite &= bool(np.isfinite(values).all())
        self._mistakes.add(values, labels, images)
        rows, classes = np.divmod(np.flatnonzero(labels), self.num_classes)
        columns = [classes, values[rows, classes], images[rows]]
        self._positives.append(np.rec.fromarrays(columns, dtype=_POSITIVE))
        values[rows, classes] = -np.inf
        for row, part in zip(values, self._parts[images], strict=True):
            self._negatives[part].write(row.data)
        self.images += len(values)

    def compute(self, threshold: float | None = None) -> TagScores:
        """Without a `threshold`, the one that gives the best micro F1 is fitted."""
        positives, images = self._gather_positives()
        classes, logits = positives["class"], positives["logit"]
        counts = np.bincount(classes, minlength=self.num_classes)
        present = np.where(counts > 0, counts, np.nan)
        ends = counts.cumsum()[:-1]
        by_class = np.split(logits, ends)

        # Count false positives at each threshold of the grid, and at each positive's logit.
        grid = _GRID if threshold is None else np.union1d(_GRID, [threshold])
        with np.errstate(divide="ignore"):
            cuts = np.log(grid / (1 - grid)).astype(np.float32).clip(-1e30, 1e30)  # as logits
        counted = [_count_negatives(file, cuts, by_class) for file in self._negatives]
        false = np.array([at_cuts for at_cuts, _ in counted])  # [parts, classes, grid]
        fp = np.sum([at_positives for _, at_positives in counted], 0)  # [positives]

        # Each class alone, with a threshold at each of its positives.
        tp = np.concatenate([len(own) - own.searchsorted(own) for own in by_class])
        ap = np.bincount(classes, tp / (tp + fp), self.num_classes) / present
        interval = _map_interval(classes, self._keys[positives["image"]], tp, fp)
        best_f1, best_threshold = np.full((2, self.num_classes), np.nan)
        for c, f1 in enumerate(np.split(2 * tp / (tp + fp + counts[classes]), ends)):
            if len(f1):
                best_f1[c], best_threshold[c] = f1.max(), by_class[c][f1.argmax()]

        # One threshold for all classes. Each half takes the other's.
        parts, totals = self._parts[positives["image"]], false.sum(1)
        best = (
            _fit(cuts, logits, totals.sum(0)) if threshold is None else grid.searchsorted(threshold)
        )
        halves = [_fit(cuts, logits[parts == other], totals[other]) for other in (1, 0)]
        chosen = np.array([*halves, best])
        tp = np.bincount(classes, logits >= cuts[chosen][parts], self.num_classes)
        fp = false[np.arange(3), :, chosen].sum(0)  # [classes]
        return TagScores(
            images=images,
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
            mistakes=self._mistakes.ranked(float(grid[best])),
        )

    def _gather_positives(self) -> tuple[np.ndarray, int]:
        """From all ranks: the positives by class and rising logit, and the count of images."""
        mine = (np.concatenate(self._positives), self.images, self._finite)
        found, images, finite = zip(*distributed.all_objects(mine), strict=True)
        if not all(finite):
            raise RunError("the model's outputs are not finite. Try --precision bf16 or fp32.")
        rows = np.concatenate(found)
        refuse_if(not len(rows), "none of the scored images that can be read has a tag")
        return rows[np.lexsort((rows["image"], rows["logit"], rows["class"]))], sum(images)


def _count_negatives(
    file: IO[bytes], cuts: np.ndarray, positives: list[np.ndarray]
) -> tuple[np.ndarray, np.ndarray]:
    """The negatives in all ranks' `file` at or above each cut, [classes, cuts], and at or above
    each of a class's `positives`, in one row."""
    at_cuts = np.zeros((len(positives), len(cuts)), np.int64)
    ends = np.cumsum([len(own) for own in positives])
    at_positives = np.zeros(ends[-1], np.int64)
    by_class = np.split(at_positives, ends[:-1])  # views
    with file:
        file.seek(0)
        while data := file.read(4 * _CHUNK * len(positives)):
            chunk = np.frombuffer(data, np.float32).reshape(-1, len(positives))
            for start in range(0, len(positives), 64):  # a transpose that stays in the cache
                rows = chunk[:, start : start + 64].copy().T.copy()
                rows.sort()
                for c, row in enumerate(rows, start):
                    at_cuts[c] += len(row) - row.searchsorted(cuts)
                    by_class[c] += len(row) - row.searchsorted(positives[c])
    return (
        distributed.all_sum(torch.from_numpy(at_cuts)).numpy(),
        distributed.all_sum(torch.from_numpy(at_positives)).numpy(),
    )
