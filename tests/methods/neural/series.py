"""Features and responses whose rows are related in time or in runs."""

import numpy as np
from scipy.ndimage import gaussian_filter1d
from scipy.signal import lfilter

ROWS = 400
RUNS = np.arange(ROWS) // 20


def noise(kind, rng, columns, rows=ROWS):
    values = rng.normal(size=(rows + 100, columns))
    if kind == "ar":
        values = lfilter([1], [1, -0.7], values, axis=0)
    if kind == "smooth":
        values = gaussian_filter1d(values, 5, axis=0)
    values = values[50:-50] / values.std()
    if kind in ("sessions", "unnamed sessions", "categories"):
        values += (2 if kind == "categories" else 0.7) * rng.normal(size=(20, columns))[RUNS]
    return values


def write_study(folder, kind, signal=0, voxels=1000):
    """Its flags, and those of a separate set."""
    rng = np.random.default_rng(0)
    weights = signal * rng.normal(size=(20, voxels)) / 20**0.5
    flags = []
    for prefix in ("", "val_"):
        x, y = folder / f"{prefix}x.npy", folder / f"{prefix}y.npy"
        np.save(x, features := noise(kind, rng, 20))
        np.save(y, features @ weights + noise(kind, rng, voxels))
        flags.append([f"--{prefix}features", x, f"--{prefix}responses", y])
        if kind in ("sessions", "categories"):
            lines = [f"{prefix}{row},{run // 4},{run % 4}" for row, run in enumerate(RUNS)]
            (folder / f"{prefix}ids.csv").write_text("\n".join(["image_id,session,Run", *lines]))
            flags[-1] += [f"--{prefix}stimulus_ids", folder / f"{prefix}ids.csv"]
    return flags
