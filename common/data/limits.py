"""How large an input may be. The limits are far above real use, and catch a wrong or corrupt file
before it fills the memory. docs/reliability.md lists them."""

import gzip
import os
import zlib
from pathlib import Path

from common.errors import UserError

IMAGE_PIXELS = 400_000_000  # twice the largest phone camera
METADATA_BYTES = 64_000_000  # of a PNG's colour profile, or of its text, once unpacked
FRAME_PIXELS = 140_000_000  # 16K video
FRAME_RATIO = 100  # of a frame's longer side to its shorter one, which sets its scale
FILE_BYTES = 8_000_000_000  # of a file that is read whole
STREAM_BYTES = 1_000_000_000  # of a gzip file once unpacked, or of a pipe
NOTE_BYTES = 16_000_000  # of a config, or of one sample's tags or captions
DEPTH = 100  # of folders, and of a config's levels
CONFIG_VALUES = 100_000  # with its aliases spelled out
_PIECE = 2**24


def too_large(size: int, limit: int) -> str:
    return f"it is too large: {size:,} bytes, and the limit is {limit:,}"


def read_bytes(path: str | Path, limit: int = FILE_BYTES) -> bytes:
    """A whole file, unpacked if it is gzipped."""
    try:
        with open(path, "rb") as file:
            if (size := os.fstat(file.fileno()).st_size) > limit:
                raise UserError(f"cannot read {path}: {too_large(size, limit)}")
            stream = gzip.GzipFile(fileobj=file) if file.peek(2).startswith(b"\x1f\x8b") else file
            if stream is file and size:
                return file.read()
            data, limit = bytearray(), min(limit, STREAM_BYTES)  # gzip and pipes tell no size
            while piece := stream.read(_PIECE):
                data += piece
                if len(data) > limit:
                    raise UserError(f"cannot read {path}: it is over the limit of {limit:,} bytes")
            return bytes(data)
    except (OSError, EOFError, zlib.error) as error:
        raise UserError(f"cannot read {path}: {getattr(error, 'strerror', 0) or error}") from error
