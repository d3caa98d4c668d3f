"""Work that is done once for each sample, and kept on disk: features and tokens.

An entry is one file, with a place for each sample's row and its checksum. So a killed job keeps
what it finished, jobs can fill one entry together, and a damaged row is simply made again.
"""

import fcntl
import os
import tempfile
import weakref
import zlib
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import IO

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

from common import distributed, log
from common.cache import optional_cache
from common.data.fingerprints import digest, of_code
from common.errors import RunError
from common.loader import Batch, EvalLoader


class RowCache:
    """A row of the type `row`, such as np.dtype((np.float32, 512)), for each sample. All ranks
    create it, and `fill` it.

    `identity` stands for the data, the weights and the flags that matter. `makers` are the
    functions and classes whose code makes the rows. An entry replaces those of other code.
    """

    def __init__(
        self, folder: Path, row: np.dtype, identity: Iterable[object], makers: Iterable[object]
    ) -> None:
        name = f"{digest([row, *identity])}-{of_code(RowCache, *makers)}.rows"
        self.path = folder / distributed.all_objects(name)[0]
        self._row = row
        self._bytes = row.itemsize + 4  # with its checksum
        self._file = _open(self.path)
        self._in_memory: dict[int, bytes] = {}  # the rows that the file did not take
        weakref.finalize(self, self._file.close)
        _remove_older(self.path)

    def fill(self, loader: EvalLoader, compute: Callable[[Batch], Tensor]) -> None:
        """`compute` the rows that any rank lacks. A sample that cannot be read gets none, and is
        tried again at the next start."""
        count = len(loader.dataset)
        own = [self._stored(index)[-4:] for index in range(count)]
        checksums = zip(*distributed.all_objects(own), strict=True)
        self.has_row = np.array([all(each) and len(set(each)) == 1 for each in checksums])
        end = np.flatnonzero(self.has_row).max(initial=-1) + 1
        if end < count:  # a batch that a kill tore is made whole: its size can change the last bits
            self.has_row[end - end % loader.batch_size :] = False
        done = set(np.flatnonzero(self.has_row).tolist())
        rest = ". Computing the rest" if len(done) < count else ""
        log.info(f"{len(done):,} of {count:,} rows are cached in {self.path}{rest}")

        def rows_of(batch: Batch) -> list[dict[str, np.ndarray]]:
            rows = compute(batch).detach()
            if not rows.isfinite().all():
                raise RunError("the model's outputs are not finite. Try --precision fp32.")
            return [{"row": row} for row in rows.cpu().numpy().astype(self._row.base)]

        quiet = None if distributed.is_main() else True
        with tqdm(total=count, initial=len(done), leave=False, disable=quiet) as progress:
            for results in loader.map(rows_of, skip=done):
                for each in results:  # on every rank, since nodes may share no disk
                    self._store(each["index"], each["row"])
                progress.update(len(results))

    def __len__(self) -> int:
        return len(self.has_row)

    def __getitem__(self, index: int) -> np.ndarray:
        if not (record := self._stored(index)):
            raise RunError(f"{self.path} was damaged while in use. The same command mends it.")
        return np.frombuffer(record, self._row, count=1)[0]

    def floats(self, indices: Sequence[int]) -> Tensor:
        """These samples' rows as float32, with NaN for those that cannot be read."""
        rows = np.full((len(indices), *self._row.shape), np.nan, np.float32)
        for place in np.flatnonzero(self.has_row[indices]).tolist():
            rows[place] = self[indices[place]]
        return torch.from_numpy(rows)

    def _stored(self, index: int) -> bytes:
        """A row and its checksum, or nothing if they do not agree."""
        start = index * self._bytes
        record = self._in_memory.get(index) or os.pread(self._file.fileno(), self._bytes, start)
        return record if record[self._row.itemsize :] == _checksum(index, record[:-4]) else b""

    def _store(self, index: int, row: np.ndarray) -> None:
        data = row.reshape(self._row.shape).tobytes()
        record = data + _checksum(index, data)
        self.has_row[index] = True
        with optional_cache():
            os.pwrite(self._file.fileno(), record, index * self._bytes)
        if self._stored(index) != record:
            self._in_memory[index] = record


def _checksum(index: int, data: bytes) -> bytes:
    """It covers the place too, so that neither zeros nor another sample's row can pass."""
    return zlib.crc32(data, zlib.crc32(b"row %d" % index)).to_bytes(4, "little")


def _open(path: Path) -> IO[bytes]:
    """The entry. If it cannot be made, a temporary file stands in for it."""
    with optional_cache():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()
        file = path.open("r+b")
        with suppress(OSError):  # where nothing can be locked, nothing is removed either
            fcntl.flock(file, fcntl.LOCK_SH)
        return file
    return path.open("rb") if os.access(path, os.R_OK) else tempfile.TemporaryFile()


def _remove_older(path: Path) -> None:
    """The entries of the same identity and of other code, unless a job is using them."""
    for other in set(path.parent.glob(f"{path.name.partition('-')[0]}-*.rows")) - {path}:
        with suppress(OSError), other.open("r+b") as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            other.unlink()
