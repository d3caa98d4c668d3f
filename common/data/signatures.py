"""What a file really is, by its first bytes, so that a refusal can say so."""

import gzip
import re
import zlib
from pathlib import Path

_KINDS = {
    rb"\x93NUMPY": "a NumPy .npy file",
    rb".{344}n[+i]1\0": "a NIfTI file",
    rb".{4}n[+i]2\0": "a NIfTI-2 or CIFTI file",
    rb"<\?xml.*<(!DOCTYPE )?GIFTI": "a GIFTI file",
    rb"MATLAB \d": "a MATLAB file",
    rb"\x89HDF": "an HDF5 file",
    rb".{128}DICM": "a DICOM file",
    rb"PAR1\x15": "a Parquet table",
    rb"ARROW1": "an Arrow table",
    rb"SQLite format": "an SQLite database",
    rb"\x80[\x02-\x05]": "a Python pickle",
    rb"PK\x03\x04.*data\.pkl": "a PyTorch file",
    rb"PK\x03\x04.*\.npy": "a NumPy .npz file",
    rb"PK\x03\x04.*(\[Content_Types\]|_rels/|docProps/|xl/|opendocument)|\xd0\xcf\x11\xe0": (
        "a spreadsheet or office document"
    ),
    rb"PK\x03\x04": "a zip archive",
    rb".{257}ustar": "a tar archive",
    rb"%PDF": "a PDF document",
    rb"\xff\xd8\xff|\x89PNG|GIF8[79]a|II\*\0|MM\0\*|RIFF....WEBP": "an image",
    rb".{4}ftyp(hei|mif)": "a HEIF photo",
    rb"RIFF....WAVE|fLaC|ID3[\x02-\x04]": "a sound file",
    rb".{4}ftyp|\x1aE\xdf\xa3|RIFF....AVI ": "a video",
    rb"version https://git-lfs": "a Git LFS pointer (run `git lfs pull`)",
    rb"(?i)\s*<(!doctype html|html)": "a web page, as a failed download leaves",
}


def file_kind(path: str | Path) -> str | None:
    """Such as "a NIfTI file", gzipped or not. None for text, and for what we do not know."""
    try:
        with open(path, "rb") as file:
            stream = gzip.GzipFile(fileobj=file) if file.peek(2).startswith(b"\x1f\x8b") else file
            start = stream.read(512)
    except (OSError, EOFError, zlib.error):
        return None  # the caller has its own, plainer message
    return next((kind for mark, kind in _KINDS.items() if re.match(mark, start, re.DOTALL)), None)
