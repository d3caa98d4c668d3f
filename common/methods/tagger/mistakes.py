"""The labels that a model contradicts most, found in memory that does not grow with the images.

A label's margin is the distance, in logits, by which the model is on the other side of the
threshold. The asymmetric loss raises all probabilities, so their distance from a half would put
missing tags ahead of spurious ones.
"""

import numpy as np

from common import distributed

MOST = 1000  # labels kept over all tags
PER_TAG = 3  # and, for each tag, those kept of each kind
_ROW = np.dtype([("image", "i8"), ("tag", "i4"), ("label", "?"), ("logit", "f4"), ("margin", "f8")])


class MistakeFinder:
    """`add` this rank's batches, then call `ranked` on all ranks."""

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
