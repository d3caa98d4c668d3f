"""A set of responses, and how its rows depend on each other: not at all, in groups, or in time."""

from dataclasses import dataclass, replace

import numpy as np
from scipy import fft, ndimage
from torch import Tensor

RUN = "run "  # before the name of a group that is a run or a session
_UNRELATED = 0.05  # an autocorrelation
_COLUMNS = 1000  # enough to tell how the rows are related
_LEAST_BLOCKS = 6
_BLOCK = 1024  # voxels at a time, to keep float64 copies small


@dataclass
class Split:
    """One row for each stimulus, with its repeats averaged."""

    images: np.ndarray  # indices into the study's stimuli
    responses: np.ndarray  # float32 [images, voxels]
    repeats: np.ndarray  # how many trials each row averages
    folds: np.ndarray | None = None  # each row's fold, if the set is cross-validated
    groups: np.ndarray | None = None  # each row's group by name; the rows of one lie together
    is_centred: bool = False  # the groups are runs, whose offsets have been removed
    gap: int = 0  # if not 0, the rows are in time, and those further apart are unrelated

    def take(self, rows: np.ndarray) -> "Split":
        """The rows with these indices, or those where this mask is true."""
        if rows.dtype == bool and rows.all():
            return self
        arrays = {name: x[rows] for name, x in vars(self).items() if isinstance(x, np.ndarray)}
        return replace(self, **arrays)

    def readable(self, features: Tensor) -> "Split":
        """The rows whose image could be read. The others have NaN in the study's `features`."""
        return self.take(features[self.images, 0].isfinite().numpy())

    def usable(self) -> np.ndarray:
        return usable_voxels(self.responses)

    def named_groups(self) -> list[str]:
        """Each row's group, or "" for a run, whose name means nothing in another file."""
        names = [""] * len(self.images) if self.groups is None else self.groups.tolist()
        return ["" if name.startswith(RUN) else name for name in names]

    @property
    def has_offsets(self) -> bool:
        """Whether the rows of a group have more in common than those of different groups."""
        return self.groups is not None and not self.is_centred

    @property
    def are_independent(self) -> bool:
        return not (self.gap or self.has_offsets)

    @property
    def strata(self) -> np.ndarray | None:
        """The parts within which predictions and responses are centred before they correlate."""
        return self.groups if self.is_centred else self.folds

    def apart_from(self, scored: np.ndarray) -> np.ndarray:
        """The mask of the rows that may be trained on, if those in this mask are scored."""
        if self.groups is not None and self.has_offsets:
            scored = np.isin(self.groups, self.groups[scored])
        return ~ndimage.maximum_filter1d(scored, 2 * self.gap + 1, mode="constant")

    def shuffled(self, rng: np.random.Generator, strata: np.ndarray | None) -> np.ndarray:
        """A random order within each of the `strata`, in which related rows stay together."""
        order = np.arange(len(self.images))
        for rows in [order.copy()] if strata is None else members(strata):
            groups = members(self.groups[rows]) if self.groups is not None else []
            if self.are_independent:
                order[rows] = rng.permutation(rows)
            elif len(groups) > 1:
                order[rows] = rows[np.hstack([groups[i] for i in rng.permutation(len(groups))])]
            else:
                # The series goes round with its mirror image, as a jump from end to start would
                # narrow the null. In a long one, short shifts would keep a true signal.
                least = self.gap if len(rows) > 5 * self.gap else 0
                shift = rng.integers(least, 2 * len(rows) - least)
                order[rows] = np.roll(np.append(rows, rows[::-1]), shift)[: len(rows)]
        return order

    def blocks(self) -> np.ndarray | None:
        """The number of each row's block, which is resampled whole. None if each row is its own.

        Blocks in time follow the responses alone, so that two models of them have the same.
        """
        if self.are_independent:
            return None
        if self.groups is not None and self.has_offsets and len(set(self.groups)) > 1:
            return np.unique(self.groups, return_inverse=True)[1]
        rows = len(self.images)
        count = min(rows, max(_LEAST_BLOCKS, rows // (2 * memory(self.responses))))
        return np.arange(rows) * count // rows


def usable_voxels(responses: np.ndarray) -> np.ndarray:
    """The mask of those that are finite and not constant."""
    low, high = responses.min(0), responses.max(0)
    return np.isfinite(low) & np.isfinite(high) & (low < high)


def members(labels: np.ndarray) -> list[np.ndarray]:
    """The rows of each label, in their order."""
    order = np.argsort(labels, kind="stable")
    return np.split(order, np.unique(labels[order], return_index=True)[1][1:])


def some_columns(values: np.ndarray) -> np.ndarray:
    """The indices of evenly spaced columns that are finite and vary."""
    usable = np.flatnonzero(usable_voxels(values))
    return usable[:: 1 + (len(usable) - 1) // _COLUMNS] if len(usable) else usable


def memory(values: np.ndarray) -> int:
    """The lag at which the autocorrelation of [rows, columns] has died away; 1 if there is none."""
    columns = values[:, some_columns(values)].astype(np.float64)
    spectrum = np.abs(fft.rfft(columns - columns.mean(0), 2 * len(values), axis=0)) ** 2
    covariance = fft.irfft(spectrum.sum(1))
    return 1 + int(np.argmax(covariance[1:] <= _UNRELATED * covariance[0]))


def estimate_ceiling(responses: np.ndarray, shown: np.ndarray, repeats: np.ndarray) -> np.ndarray:
    """Each voxel's explainable share of variance, in means of so many `repeats` each.

    `responses` [trials, voxels] are single trials, and `shown` [trials] has their stimuli.
    It is the NSD's estimate (Allen et al., Nature Neuroscience 25:116, 2022).
    """
    order = np.argsort(shown, kind="stable")
    _, starts, counts = np.unique(shown[order], return_index=True, return_counts=True)
    repeated = counts > 1
    parts = []
    for start in range(0, responses.shape[1], _BLOCK):
        trials = responses[order, start : start + _BLOCK].astype(np.float64)
        with np.errstate(invalid="ignore"):  # an unusable voxel gives NaN
            means = np.add.reduceat(trials, starts) / counts[:, None]  # [stimuli, voxels]
            squares = np.add.reduceat((trials - means.repeat(counts, axis=0)) ** 2, starts)
            noise = (squares[repeated] / (counts[repeated, None] - 1)).mean(0)  # [voxels]
            signal = (trials.var(0, ddof=1) - noise).clip(min=0)
            parts.append(signal / (signal + noise * np.mean(1 / repeats)))
    return np.concatenate(parts)
