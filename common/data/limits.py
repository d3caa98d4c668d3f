"""How large a file may be. The limits catch a wrong or corrupt one before it fills the memory."""

import gzip
import io
import os
import zlib
from pathlib import Path

from common.errors import UserError, refuse_if

FILE_BYTES = 8_000_000_000  # of a file that is read whole
STREAM_BYTES = 1_000_000_000  # of a gzip file once unpacked, or of a pipe
NOTE_BYTES = 16_000_000  # of a config, or of one sample's tags or captions
CONFIG_VALUES = 100_000  # with its aliases spelled out


def too_large(size: int, limit: int) -> str:
    return f"it is too large: {size:,} bytes, and the limit is {limit:,}"


def read_bytes(path: str | Path, limit: int = FILE_BYTES) -> bytes:
    """A whole file, unpacked if it is gzipped."""
    data = io.BytesIO()
    try:
        with open(path, "rb") as file:
            size = os.fstat(file.fileno()).st_size
            stream = gzip.GzipFile(fileobj=file) if file.peek(2).startswith(b"\x1f\x8b") else file
            if stream is not file or not size:  # gzip and pipes tell no size
                limit = min(limit, STREAM_BYTES)
            while size <= limit and data.write(stream.read(2**16)):
                size = max(size, data.tell())
    except (OSError, EOFError, zlib.error) as error:
        raise UserError(f"cannot read {path}: {getattr(error, 'strerror', 0) or error}") from error
    refuse_if(size > limit, f"cannot read {path}: {too_large(size, limit)}")
    return data.getvalue()
