"""Features that are computed once and found again by their image's content.

A folder belongs to one way of making features, the code included. Its files each hold some keys
and their rows, and are never changed, so jobs can share a folder, and a killed job keeps what it
had finished.
"""

import inspect
import time
import zipfile
from argparse import Namespace
from collections.abc import Callable, Collection, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from common import distributed, log
from common.cache import cache_folder, optional_cache
from common.data.arrays import write_arrays
from common.data.fingerprints import digest, of_code
from common.errors import RunError, Stopped
from common.loader import Batch, EvalLoader
from common.precision import autocast

_FILE_ROWS = 2048
_FILE_SECONDS = 60  # the most work that a kill can cost
_DAMAGE = (zipfile.BadZipFile, OSError, ValueError, LookupError, EOFError)
# These either leave features alone, or are in the key already. Any that a copy adds might not.
_STOCK_FLAGS = """
    mode preset config out_dir resume stop_after checkpoint input output epochs
    gradient_accumulation_steps batch_size seed nproc device workers precision compile
    shard_optimizer profile log_every eval_every save_every keep wandb max_bad_share images
    responses stimulus_ids val_images val_responses val_stimulus_ids val_share regions
    noise_ceiling algonauts subject_id neural_activity_path image_path double_mask_path
    volume_functional_path early_visual_path backbone pretrained quick_gelu image_size layers
    grid cache_dir solver lr_init lr_decay weight_decay gain shift noise zscore alphas cv bank
    voxels top logit_scale save_loc exp_name _flags method demo given
    resume_from global_batch features val_features mask folds against scores bank_tags
    sidecar_suffix tag_separator path_column tag_column min_confidence row_order groups group_by
    allow_overlap
""".split()
_Rows = list[dict[str, Any]]  # each has a sample's "index" and "features"


def folder_for(kind: str, tower: Any, args: Namespace) -> Path:
    """Where this `kind` of features of `tower` goes, at this size and precision."""
    device = distributed.device().type
    with autocast(args):
        precision = torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device)
    key = digest([kind, args.image_size, precision, tower.fingerprint()])
    return cache_folder("features", args.cache_dir) / key


class FeatureLoader(EvalLoader):
    """Gives the features of `loader`'s samples a batch at a time, from the cache or by `compute`.

    `keys[i]` stands for the content of sample i. The name of `folder` gains a fingerprint of the
    code behind `compute` and the samples, and of any added flags. Only rank 0 needs the folder.
    """

    def __init__(
        self,
        folder: Path,
        keys: Sequence[str],
        width: int,
        loader: EvalLoader,
        compute: Callable[[Batch], Tensor],
    ) -> None:
        indices = np.arange(len(keys))
        pieces = np.split(indices, indices[_FILE_ROWS::_FILE_ROWS])
        super().__init__(loader.dataset, loader.args, loader.batch_size, pieces)
        self.unreadable = loader.unreadable
        self.keys = keys
        self.width = width
        self._compute = compute

        makers = [compute, loader.dataset.load]
        in_python = [each for each in makers if inspect.isfunction(each) or inspect.ismethod(each)]
        added = sorted(item for item in vars(self.args).items() if item[0] not in _STOCK_FLAGS)
        key = digest([of_code(__file__, *in_python), *added])
        self.folder = folder.with_name(f"{folder.name}-{key}")

    def encode(self, batch: Batch) -> _Rows:
        """A batch's features, without the cache."""
        features = self._compute(batch).detach().float().cpu().numpy()  # [B, width]
        return [{"features": row} for row in features]

    def map(
        self, compute: Callable[[Batch], Sequence[dict[str, Any]]], skip: Collection[int] = ()
    ) -> Iterator[_Rows]:
        """Pass `encode`. First come the cached rows, on rank 0 alone, and then the new ones."""
        finished = set(skip)
        if distributed.is_main():
            for rows in self._read(skip):
                finished.update(row["index"] for row in rows)
                yield rows
        finished = distributed.all_objects(finished)[0]
        cached = len(finished) - len(skip)
        log.info(f"features of {cached} of {len(self.keys)} images are in {self.folder}")

        unsaved: _Rows = []
        saved_at = time.monotonic()
        extracted = 0
        try:
            for rows in super().map(compute, finished):
                if not all(np.isfinite(row["features"]).all() for row in rows):
                    raise RunError("the backbone's features are not finite. Try --precision fp32.")
                unsaved += rows
                extracted += len(rows)
                if len(unsaved) >= _FILE_ROWS or time.monotonic() - saved_at > _FILE_SECONDS:
                    self._write(unsaved)
                    unsaved = []
                    saved_at = time.monotonic()
                    log.info(f"extracted {extracted} of {len(self.keys) - len(finished)}")
                yield rows
        except Stopped:
            self._write(unsaved)
            raise
        self._write(unsaved)

    def join(self) -> Tensor:
        """float32 [keys, width] on every rank's CPU, with NaN in the rows of unreadable samples."""
        start = np.nan if distributed.is_main() else 0  # so that the sum is rank 0's
        features = np.full((len(self.keys), self.width), start, np.float32)
        for rows in self.map(self.encode):
            for row in rows if distributed.is_main() else []:
                features[row["index"]] = row["features"]
        return distributed.all_sum(torch.from_numpy(features))

    def _write(self, rows: _Rows) -> None:
        if rows and distributed.is_main():
            keys = [self.keys[row["index"]] for row in rows]
            features = np.stack([row["features"] for row in rows])
            with optional_cache():
                write_arrays(self.folder / f"{digest(keys)}.npz", keys=keys, features=features)

    def _read(self, skip: Collection[int]) -> Iterator[_Rows]:
        """The rows that the folder has, with one file in memory at a time."""
        wanted: dict[str, list[int]] = {}  # the samples that have each key
        for index, key in enumerate(self.keys):
            if index not in skip:
                wanted.setdefault(key, []).append(index)

        # Files are read in the order of the samples, so that a repeat adds up in the same order.
        files = []
        with optional_cache():
            for path in self.folder.glob("*.npz"):
                keys = _array_in(path, "keys").tolist()
                if indices := [wanted[key][0] for key in keys if key in wanted]:
                    files.append((min(indices), path, keys))

        for _, path, keys in sorted(files):
            rows = []
            for key, features in zip(keys, _array_in(path, "features"), strict=False):
                rows += [{"index": index, "features": features} for index in wanted.pop(key, [])]
            for start in range(0, len(rows), self.batch_size):
                yield rows[start : start + self.batch_size]


def _array_in(path: Path, name: str) -> np.ndarray:
    """It is empty if the file is damaged."""
    try:
        with path.open("rb") as stream, np.load(stream) as file:
            return file[name]
    except _DAMAGE as error:
        log.warn(f"{path} is damaged ({error}); its features are computed again")
        return np.empty(0)
