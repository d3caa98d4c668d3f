"""Choosing the files to score, where nobody has named them."""

import functools
import math
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress

import numpy as np

from common.errors import Unreadable

_PAIRS = 200  # of neighbours in natural order, drawn at random, whose thumbnails are compared
# Squared distances, as shares of the median one between two random files.
_ALIKE = 0.7
_ONE_SCENE = 0.35
_LEAST_STRETCH = 5  # files; a shorter end of a series lies too near the rest
_MOST_STEPS = 100  # back from a cut, to where its scene begins


def by_hash(keys: np.ndarray, count: int, classes: np.ndarray | None = None) -> np.ndarray:
    """A mask of at least `count` files, in whole groups. Each file has its group's hash in `keys`.

    The lowest hashes go first. With `classes`, each gives its share, and at least one group.
    One group always stays, of each class if that is possible.
    """
    if not count:
        return np.zeros(len(keys), bool)
    _, first, group_of = np.unique(keys, return_index=True, return_inverse=True)
    sizes = np.bincount(group_of)
    labels = np.zeros(len(sizes)) if classes is None else classes[first]
    turns = np.empty(len(sizes))
    by_label = np.lexsort((sizes > len(keys) / 2, labels))  # a group of most files goes last
    starts = np.unique(labels[by_label], return_index=True)[1]
    for members in np.split(by_label, starts[1:]):
        turns[members] = np.arange(len(members)) / len(members)
        turns[members[-1]] = np.inf

    order = turns.argsort(kind="stable")
    taken = max(np.searchsorted(sizes[order].cumsum(), count) + 1, np.sum(turns == 0))
    spare = np.isfinite(turns).sum() or len(order) - 1
    return np.isin(group_of, order[: min(taken, spare)])


class Neighbours:
    """How alike `count` files or rows are in their order. `read(index)` gives a small array.
    Look-alikes that are not neighbours, such as resized copies, are not found."""

    def __init__(self, count: int, read: Callable[[int], np.ndarray]) -> None:
        self._read = functools.cache(read)
        rng = np.random.default_rng(0)
        starts = rng.permutation(max(count - 1, 0))[:_PAIRS].tolist()
        self._near = self._distances([(start, start + 1) for start in starts])
        shuffled = zip(starts * 3, rng.permutation(starts * 3).tolist(), strict=True)
        self._far = self._distances([(one, other) for one, other in shuffled if one != other])
        self._usual = float(np.median(self._far)) if len(self._far) else 0.0

    def are_alike(self) -> bool:
        """Whether most neighbours are much closer than random pairs, or a good part of them are
        one scene, as with frames among photos. Neither may be luck."""
        if not (self._usual and len(self._near)):
            return False
        luck = 1.25 / np.sqrt(len(self._near))  # 2.5 standard errors of a share, at the most
        are_close = np.median(self._near) < _ALIKE * self._usual
        are_close &= np.mean(self._near < self._usual) > 0.5 + luck
        near, far = (np.mean(each < _ONE_SCENE * self._usual) for each in (self._near, self._far))
        return bool(are_close or near > far + 2 * luck)

    def are_one_scene(self, pairs: Sequence[tuple[int, int]]) -> bool:
        distances = self._distances(pairs)
        return bool(len(distances) and np.median(distances) < _ONE_SCENE * self._usual)

    def _distances(self, pairs: Sequence[tuple[int, int]]) -> np.ndarray:
        distances = []
        for one, other in pairs:
            with suppress(Unreadable):  # the loader will name it
                difference = np.subtract(self._read(one), self._read(other), dtype=float)
                distances.append(np.nansum(difference**2))
        return np.array(distances)


def by_order(
    names: list[str], keys: np.ndarray, share: float, classes: np.ndarray, neighbours: Neighbours
) -> np.ndarray:
    """A mask of about that `share`, in long stretches: the ends of series, or whole series where
    these are short or stay in one scene. Classes count if the files are sorted by them."""
    if np.sum(classes[1:] != classes[:-1]) >= len(set(classes)):
        classes = np.zeros(len(names))
    class_sizes = Counter(classes)
    all_series = _series(names, classes)
    ends = [zip(each[: len(each) // 4 + 1], reversed(each), strict=False) for each in all_series]
    pairs = [pair for of_series in ends for pair in of_series]
    are_scenes = neighbours.are_one_scene(pairs[:: 1 + len(pairs) // _PAIRS])

    held_out = np.zeros(len(names), bool)
    series_keys = np.zeros_like(keys)  # of the series that stay whole
    for series in all_series:
        stretch = max(1, round(share * len(series)))
        is_dispensable = len(series) <= class_sizes[classes[series[0]]] / 2
        if is_dispensable and (are_scenes or stretch < _LEAST_STRETCH):
            series_keys[series] = keys[series].min()
        elif stretch < len(series):
            held_out[series[_cut(series, len(series) - stretch, names, neighbours) :]] = True
    whole = np.flatnonzero(series_keys)
    held_out[whole] = by_hash(series_keys[whole], math.ceil(share * len(whole)), classes[whole])
    return held_out


def _series(names: Sequence[str], classes: np.ndarray) -> list[list[int]]:
    """The files of one class whose names differ only in their numbers. The others go by folder."""
    patterns = [re.sub(r"\d+", "0", name) for name in names]
    sizes = Counter(patterns)
    series = defaultdict(list)
    for index, (pattern, label) in enumerate(zip(patterns, classes, strict=True)):
        series[label, pattern if sizes[pattern] > 1 else pattern.rpartition("/")[0]].append(index)
    return list(series.values())


def _cut(series: list[int], place: int, names: Sequence[str], neighbours: Neighbours) -> int:
    """Where the scene at `place` begins, if that is near. Else where its video does, as in
    video7_0.jpg, if that leaves half of the series. Else `place` itself."""
    cuts = range(place, max(len(series) // 2 - 1, 0), -1)
    for cut in cuts[:_MOST_STEPS]:
        if not neighbours.are_one_scene([(series[cut - 1], series[cut])]):
            return cut
    videos = [re.sub(r"\d+\D*$", "", names[index]) for index in series]
    return next((cut for cut in cuts if videos[cut - 1] != videos[cut]), place)
