"""The images that were shown: files, or the datasets of one HDF5 file."""

import hashlib
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from common.data.files import PathList
from common.data.fingerprints import digest
from common.data.images import read_image
from common.data.limits import read_bytes
from common.data.parallel import each_file, shared_by_ranks
from common.errors import Unreadable, UserError
from common.methods.neural.formats import open_hdf5


class Stimuli:
    """`names` are paths or, with an `archive`, the names of its uint8 [H, W, 3] datasets."""

    least_side: int | None = None  # for `read_image`

    def __init__(self, names: Iterable[str | Path], archive: str | None = None) -> None:
        self.names = PathList(names)
        self.archive = archive
        self._open_in: dict[int, Any] = {}  # by process id: a forked worker needs its own handle

    def __len__(self) -> int:
        return len(self.names)

    def read(self, index: int) -> Image.Image:
        if self.archive is None:
            return read_image(self.names[index], self.least_side)
        if os.getpid() not in self._open_in:
            self._open_in[os.getpid()] = open_hdf5(self.archive, "--image_path")
        name = str(self.names[index])
        try:
            pixels = self._open_in[os.getpid()][name][()]
        except (KeyError, OSError) as error:
            raise Unreadable(f"{name} in {self.archive}", error) from error
        if pixels.dtype != np.uint8 or pixels.shape[2:] != (3,):
            problem = f"{pixels.dtype} {pixels.shape} is not uint8 (height, width, 3)"
            raise Unreadable(f"{name} in {self.archive}", problem)
        return Image.fromarray(pixels)

    def content_keys(self) -> list[str]:
        """A fingerprint of each image's bytes. All ranks call this, and share the reading."""
        with shared_by_ranks():
            return each_file(self._key, range(len(self)))

    def _key(self, index: int) -> str:
        try:
            if self.archive:
                pixels = np.asarray(self.read(index))
                return digest([pixels.shape, pixels])
            if data := read_bytes(self.names[index]):
                return hashlib.sha256(data).hexdigest()[:16]
        except UserError:
            pass  # the loader will name and count it
        return digest([self.names[index]])
