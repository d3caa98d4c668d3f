"""Resized stimuli, kept from the first epoch for all loader workers and ranks of a machine."""

import os
import shutil
import socket
import tempfile
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from common import log
from common.data.parallel import from_sharing_ranks


class KeptImages:
    """`count` images of uint8 [3, side, side], in a temporary file that has no name, and so goes
    with the job. It takes at most half of its disk's free space. Ranks have one in common if
    they create it within `shared_by_ranks`."""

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
