"""A prediction that all ranks share, and that goes on where it was stopped:

with Job(output, args, identity) as job:
    for row in job.run(loader, compute):  # the new rows, on rank 0
        print(row)
    if distributed.is_main():
        write(output, job.rows())  # all rows, in order
"""

import base64
import glob
import io
import json
from argparse import Namespace
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import Any

import numpy as np

from common import distributed, log, precision
from common.cache import optional_cache
from common.data.fingerprints import digest, of_code
from common.errors import Stopped
from common.loader import Batch, EvalLoader
from common.resume import contents_of, lock_file

_Row = dict[str, Any]
_NO_MATTER = {"mode", "input", "output", "checkpoint", "config", "batch_size", "given", "_flags"}


class Job:
    """Keeps finished rows as JSON Lines beside `output`, until the block ends without an error.

    They serve a later job only if it has the same flags, code and `identity`: the fingerprints of
    the model and the inputs. Paths, the batch size and the machine may differ. If `is_cache`, the
    job goes on when its rows cannot be kept.
    """

    def __init__(
        self, output: Path, args: Namespace, identity: Iterable[object], is_cache: bool = False
    ) -> None:
        kinds = args._flags.kinds
        ignored = {*_NO_MATTER, *args._flags.paths, *(n for n in kinds if kinds[n] == "machine")}
        settings = sorted(item for item in vars(args).items() if item[0] not in ignored)
        given_files = [contents_of(getattr(args, n)) for n in sorted(args.given - _NO_MATTER)]
        code = of_code(args._flags.script or Job)
        key = digest([settings, given_files, precision.chosen(args), code, *identity])
        self._path = output.with_name(f"{output.name[:200]}.{key[:8]}.partial")
        self._pattern = glob.escape(output.name[:200])
        self._writing = optional_cache if is_cache else nullcontext
        self._starts: dict[int, int] = {}  # where in the file each sample's row is

    def __enter__(self) -> "Job":
        if distributed.is_main():
            for other in self._path.parent.glob(f"{self._pattern}.????????.partial"):
                if other != self._path:
                    log.warn(f"{other} is not used: it is from other flags, code, weights or input")
            self._path.parent.mkdir(parents=True, exist_ok=True)
            self._file = self._path.open("a+b")
            lock_file(self._file, f"another job is writing {self._path}. Wait for it, or stop it.")
            self._find_finished_rows()
            if self._starts:  # a kill may have struck while they were being joined
                for leftover in self._path.parent.glob(f".{self._pattern}.[0-9]*.tmp"):
                    leftover.unlink()
        return self

    def __exit__(self, kind: type[BaseException] | None, *details: object) -> None:
        if distributed.is_main():
            if kind is None or not self._starts:
                self._path.unlink()
            with self._writing():
                self._file.close()
        if kind is Stopped:
            raise Stopped("stopped. The same command goes on from the rows that are finished.")

    def run(self, loader: EvalLoader, compute: Callable[[Batch], Sequence[_Row]]) -> Iterator[_Row]:
        """Call `compute`, which gives a dict of plain values and NumPy arrays for each sample of a
        batch. All ranks run this loop. On rank 0 it yields each new row, with its "index" added.
        The row is kept only after that, so the caller may first take out what it stores itself."""
        finished = distributed.all_objects(set(self._starts))[0]
        for rows in loader.map(compute, skip=finished):
            if distributed.is_main():
                yield from rows
                with self._writing():
                    self._keep(rows)

    def rows(self) -> Iterator[_Row]:
        """On rank 0, the rows of all readable samples in the set's order, read one at a time."""
        for index in sorted(self._starts):
            self._file.seek(self._starts[index])
            yield json.loads(self._file.readline(), object_hook=_array_from_text)

    def _keep(self, rows: list[_Row]) -> None:
        for row in rows:
            self._starts[row["index"]] = self._file.tell()
            self._file.write(json.dumps(row, default=_array_as_text).encode() + b"\n")
        self._file.flush()

    def _find_finished_rows(self) -> None:
        self._file.seek(0)
        start = 0
        with suppress(ValueError):  # from a line that a kill tore, the rows are made again
            while (line := self._file.readline()).endswith(b"\n"):
                self._starts[json.loads(line)["index"]] = start
                start += len(line)
        self._file.seek(start)
        self._file.truncate()
        if self._starts:
            log.info(f"continuing after the {len(self._starts):,} rows in {self._path}")


def _array_as_text(array: np.ndarray) -> dict[str, str]:
    data = io.BytesIO()
    np.save(data, array, allow_pickle=False)
    return {".npy": base64.b64encode(data.getvalue()).decode()}


def _array_from_text(value: dict[str, Any]) -> Any:
    is_array = isinstance(value.get(".npy"), str)
    return np.load(io.BytesIO(base64.b64decode(value[".npy"]))) if is_array else value
