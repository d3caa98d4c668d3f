"""The images that were shown: files, or the datasets of one HDF5 file."""

import hashlib
import os
import shutil
import socket
import tempfile
import weakref
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from common import log
from common.data.files import PathList
from common.data.fingerprints import digest, hashes
from common.data.images import read_image
from common.data.parallel import each_file, from_sharing_ranks, shared_by_ranks
from common.errors import Unreadable
from common.methods.neural.arrays import open_hdf5

_NO_BYTES = (0, int(hashlib.sha256().hexdigest()[:16], 16))  # of unreadable and of empty files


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

    def hashes(self) -> list[int]:
        """Of each file's bytes. All ranks call this, and share the reading."""
        with shared_by_ranks():
            return hashes(self.names).tolist()

    def content_keys(self) -> list[str]:
        """A fingerprint of each image's bytes, or of its name if it has none: the loader will name
        and count it. All ranks call this, and share the reading."""
        if self.archive:
            with shared_by_ranks():
                return each_file(self._key_in_archive, range(len(self)))
        found = zip(self.names, self.hashes(), strict=True)
        return [digest([name]) if key in _NO_BYTES else f"{key:016x}" for name, key in found]

    def _key_in_archive(self, index: int) -> str:
        try:
            pixels = np.asarray(self.read(index))
        except Unreadable:
            return digest([self.names[index]])
        return digest([pixels.shape, pixels])


class Inputs(Stimuli):
    """A program's list of paths, Pillow images and arrays."""

    def __init__(self, images: list[Any]) -> None:
        super().__init__(map(str, range(len(images))))
        self.images = images

    def read(self, index: int) -> Image.Image:
        return read_image(self.images[index], self.least_side)


class KeptImages:
    """`count` resized images of uint8 [3, side, side], kept from the first epoch in a temporary
    file that has no name. It takes at most half of its disk's free space. A machine's workers have
    it in common, and so do its ranks if they create it within `shared_by_ranks`."""

    def __init__(self, count: int, side: int) -> None:
        self._shape = 3, side, side
        self._bytes = 3 * side**2  # of an image; one more byte after it says that it is whole
        with tempfile.NamedTemporaryFile(prefix="stimuli-") as own:
            host = socket.gethostname()
            offers = from_sharing_ranks((host, own.name))
            path = next(path for at, path in offers if at == host and os.path.exists(path))
            self._file = os.open(path, os.O_RDWR)
            from_sharing_ranks("opened")  # before its owner removes the name
        weakref.finalize(self, os.close, self._file)
        folder = os.path.dirname(path)
        self._room = shutil.disk_usage(folder).free // 2 // self._bytes
        if self._room < count:
            log.warn(
                f"{folder} has room for {self._room:,} of the {count:,} resized images, so the "
                "others are resized in every epoch. Point $TMPDIR at a larger local disk."
            )

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_room": 0}  # only a forked process has the file

    def get(self, index: int, make: Callable[[], Tensor]) -> Tensor:
        """The kept image, or else what `make` gives, which must be the same every time."""
        if index >= self._room:
            return make()
        start = index * (self._bytes + 1)
        if os.pread(self._file, 1, start + self._bytes) == b"\1":
            pixels = bytearray(os.pread(self._file, self._bytes, start))
            return torch.frombuffer(pixels, dtype=torch.uint8).view(self._shape)
        image = make()
        if image.shape == self._shape:
            try:
                if os.pwrite(self._file, image.numpy().tobytes(), start) == self._bytes:
                    os.pwrite(self._file, b"\1", start + self._bytes)
            except OSError as error:
                log.warn_once("kept images", f"cannot keep more resized images: {error.strerror}")
        return image
