"""Features that are computed once and found again by their image's content.

A folder belongs to one way of making features. Its files each hold some keys and their rows, and
are never changed, so jobs can share a folder, and a killed job keeps what it had finished.
"""

import zipfile
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from common import distributed, log
from common.data.arrays import write_arrays
from common.data.files import digest
from common.errors import RunError
from common.loader import Batch, EvalLoader

_FILE_ROWS = 2048


def cached_features(
    folder: Path,
    keys: Sequence[str],
    width: int,
    loader: EvalLoader,
    compute: Callable[[Batch], Tensor],
) -> Tensor:
    """float32 [keys, width] on every rank's CPU, with NaN in the rows of unreadable samples.

    `keys[i]` stands for the content of the loader's sample i. All ranks call this, and share the
    work on the samples that `folder` lacks. Only rank 0 needs to see the folder.
    """
    features = torch.zeros(len(keys), width)
    if distributed.is_main():
        _read(folder, keys, features)
    features = distributed.all_sum(features)
    missing = np.flatnonzero(features[:, 0].isnan().numpy())
    log.info(f"features of {len(keys) - len(missing)} of {len(keys)} images are in {folder}")

    # Each rank fills the rows of its own batches, and a sum over the ranks joins them.
    for start in range(0, len(missing), _FILE_ROWS):
        indices = missing[start : start + _FILE_ROWS]
        rows = torch.zeros(len(indices), width)
        done = torch.zeros(len(indices))
        loader.buckets = [indices]
        for batch in loader:
            places = np.searchsorted(indices, batch["index"].cpu().numpy())
            rows[places] = compute(batch).cpu()
            done[places] = 1
        rows = distributed.all_sum(rows)
        readable = distributed.all_sum(done) > 0
        if not rows.isfinite().all():
            raise RunError("the backbone's features are not finite. Try --precision fp32.")
        features[indices] = rows.where(readable[:, None], torch.nan)
        if distributed.is_main() and readable.any():
            new = [keys[i] for i in indices[readable.numpy()]]
            write_arrays(folder / f"{digest(new)}.npz", keys=new, features=rows[readable].numpy())
        log.info(f"extracted {start + len(indices)} of {len(missing)}")
    return features


def _read(folder: Path, keys: Sequence[str], features: Tensor) -> None:
    """Fill `features` from the folder, with NaN in the rows that it lacks."""
    features.fill_(torch.nan)
    for path in sorted(folder.glob("*.npz")):
        try:
            with path.open("rb") as stream, np.load(stream) as file:
                row_of = {key: row for row, key in enumerate(file["keys"])}
                wanted = [i for i, key in enumerate(keys) if key in row_of]
                if wanted:
                    rows = file["features"][[row_of[keys[i]] for i in wanted]]
                    features[wanted] = torch.from_numpy(rows)
        except (zipfile.BadZipFile, OSError, ValueError, KeyError, EOFError) as error:
            log.warn(f"{path} is damaged ({error}); its features are computed again")
