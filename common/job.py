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
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from common import distributed, log, precision
from common.data.fingerprints import digest, of_code
from common.errors import Stopped
from common.loader import Batch, EvalLoader
from common.resume import contents_of, paths_in

_Row = dict[str, Any]
_NO_MATTER = {"input", "output", "checkpoint", "config", "batch_size", "workers", "given", "_flags"}


class Job:
    """Keeps finished rows as JSON Lines beside the claimed `output`, until the block ends well.

    They serve a later job only if it has the same flags, code and `identity`: the fingerprints of
    the model and the inputs. Paths, the batch size and the machine may differ.
    """

    def __init__(self, output: Path, args: Namespace, identity: Iterable[object]) -> None:
        facts, settings = args._flags, {}
        for name, value in vars(args).items():
            if name in _NO_MATTER or facts.kinds.get(name) == "machine":
                continue
            if not (name in facts.paths and paths_in(value)):
                settings[name] = value
            elif name in args.given - facts.data:
                settings[name] = contents_of(value)
        code = of_code(facts.script or Job)
        key = digest([sorted(settings.items()), precision.chosen(args), code, *identity])
        self._name = output.name[:200]
        self._path = output.with_name(f"{self._name}.{key[:8]}.partial")
        self._starts: dict[int, int] = {}  # where in the file each sample's row is

    def __enter__(self) -> "Job":
        if distributed.is_main():
            self._path.parent.mkdir(parents=True, exist_ok=True)
            self._file = self._path.open("a+b")
            self._file.seek(0)
            start = 0
            with suppress(ValueError):  # from a line that a kill tore, the rows are made again
                while (line := self._file.readline()).endswith(b"\n"):
                    self._starts[json.loads(line)["index"]] = start
                    start += len(line)
            self._file.truncate(self._file.seek(start))
        if self._starts:
            log.info(f"continuing after the {len(self._starts):,} rows in {self._path}")
            for leftover in self._path.parent.glob(f".{glob.escape(self._name)}.[0-9]*.tmp"):
                leftover.unlink()  # a kill struck while the rows were being joined
        return self

    def __exit__(self, kind: type[BaseException] | None, *details: object) -> None:
        if distributed.is_main():
            if kind is None or not self._starts:
                self._path.unlink()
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
                for row in rows:
                    self._starts[row["index"]] = self._file.tell()
                    self._file.write(json.dumps(row, default=_array_as_text).encode() + b"\n")
                self._file.flush()

    def rows(self) -> Iterator[_Row]:
        """On rank 0, the rows of all readable samples in the set's order, read one at a time."""
        for index in sorted(self._starts):
            self._file.seek(self._starts[index])
            yield json.loads(self._file.readline(), object_hook=_array_from_text)


def _array_as_text(array: np.ndarray) -> dict[str, str]:
    data = io.BytesIO()
    np.save(data, array, allow_pickle=False)
    return {".npy": base64.b64encode(data.getvalue()).decode()}


def _array_from_text(value: dict[str, Any]) -> Any:
    is_array = isinstance(value.get(".npy"), str)
    return np.load(io.BytesIO(base64.b64decode(value[".npy"]))) if is_array else value
