"""Noise ceilings from repeats, as for the NSD (Allen et al., Nature Neuroscience 25:116, 2022)."""

import numpy as np

_BLOCK = 1024  # voxels at a time, to keep float64 copies small


def estimate_ceiling(responses: np.ndarray, shown: np.ndarray, repeats: np.ndarray) -> np.ndarray:
    """Each voxel's explainable share of variance, in means of so many `repeats` each.

    `responses` [trials, voxels] are single trials, and `shown` [trials] has their stimuli.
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
