"""Image files as upright RGB, whatever their format."""

import os
import re
import struct
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import ExifTags, Image, PngImagePlugin
from torch import Tensor

from common import log
from common.data.bit_depth import to_8_bits
from common.data.files import list_files
from common.data.limits import FILE_BYTES, IMAGE_PIXELS, METADATA_BYTES, too_large
from common.data.signatures import file_kind
from common.errors import Unreadable, UserError, refuse_if

IMAGENET_MEAN, IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
IMAGE_SUFFIXES = frozenset(
    ".jpg .jpeg .jfif .png .webp .avif .bmp .gif .tif .tiff .ppm .pgm".split()
)
# Pillow checks the header. Left alone, it would refuse a 200-megapixel photo.
Image.MAX_IMAGE_PIXELS = IMAGE_PIXELS // 2  # it warns above this, and refuses above twice this
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)
PngImagePlugin.MAX_TEXT_CHUNK = PngImagePlugin.MAX_TEXT_MEMORY = METADATA_BYTES
_LARGE_PIXELS = 1_000_000
_ORIENTATION = ExifTags.Base.Orientation
# What makes each EXIF orientation upright. Pillow's own helper fails on sloppy tags beside it.
_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


def list_images(root: str | Path, flag: str) -> list[Path]:
    """The images below a folder, or that one file, in natural order."""
    return list_files(root, IMAGE_SUFFIXES, flag)


@contextmanager
def _opened(path: str | Path) -> Iterator[Image.Image]:
    try:
        if (size := os.path.getsize(path)) > FILE_BYTES:
            raise ValueError(too_large(size, FILE_BYTES))
        # Given a path, Pillow would map the file, which scrambles a TIFF with a quarter turn.
        with open(path, "rb") as file, Image.open(file) as image:
            yield image
    except Image.DecompressionBombError as error:
        raise Unreadable(path, f"it is over the limit of {IMAGE_PIXELS:,} pixels") from error
    except Image.UnidentifiedImageError as error:
        kind = file_kind(path)
        if kind == "an image":
            kind = "damaged, or of a rare type such as a TIFF of 64 bits or many bands"
        reason = "not an image that Pillow knows"
        raise Unreadable(path, f"{reason}: it is {kind}" if kind else reason) from error
    except MemoryError:
        raise
    except Exception as error:  # Pillow's decoders raise many kinds of error on a broken file
        if "MAX_TEXT" in str(error):
            reason = f"its colour profile or text is over the limit of {METADATA_BYTES:,} bytes"
            raise Unreadable(path, reason) from error
        raise Unreadable(path, getattr(error, "strerror", None) or error) from error


def read_image(
    path: str | Path | Image.Image | np.ndarray | Tensor, least_side: float | None = None
) -> Image.Image:
    """Turn the image upright, scale deeper values to 8 bits, and put transparency on white.

    An animation gives its first frame. A missing, truncated or broken file raises `Unreadable`.
    In place of a path it takes a Pillow image, a uint8 array [H, W, 3] or a tensor [3, H, W].
    If it will be shrunk to `least_side`, a large JPEG may come at 1/2, 1/4 or 1/8 of its size.
    """
    if not isinstance(path, str | os.PathLike):
        return _from_memory(path)
    with _opened(path) as image:
        notes = _png_notes(path) if image.format == "PNG" else {}
        orientation = _orientation(image, notes, path)
        if least_side and image.width * image.height > _LARGE_PIXELS:
            side = round(1.3 * least_side)  # with a margin, the resize hides most of the change
            image.draft(None, (side, side))
        return _upright_rgb(to_8_bits(image, path, notes.get("sbit")), orientation)


def _from_memory(image: Image.Image | np.ndarray | Tensor) -> Image.Image:
    is_known = isinstance(image, Image.Image | np.ndarray | Tensor)
    refuse_if(not is_known, f"expected an image or its path, not {type(image).__name__}")
    if not isinstance(image, Image.Image):
        pixels = torch.as_tensor(image.copy() if isinstance(image, np.ndarray) else image).cpu()
        if isinstance(image, Tensor) and pixels.ndim == 3:
            pixels = pixels.permute(1, 2, 0)
        if (
            pixels.dtype != torch.uint8
            or pixels.shape[2:] not in [(), (3,), (4,)]
            or pixels.ndim < 2
        ):
            raise UserError(
                "an image must be uint8, as an array [H, W, 3] or a tensor [3, H, W], "
                f"not {image.dtype} {list(image.shape)}"
            )
        image = Image.fromarray(pixels.numpy())
    is_deep = image.mode.startswith(("I", "F"))  # its file may state the range, and it does not
    refuse_if(is_deep, f"an image of mode {image.mode} has no known white: give its path instead")
    image.load()  # which turns a TIFF upright
    return _upright_rgb(image, image.getexif().get(_ORIENTATION, 1))


def _upright_rgb(image: Image.Image, orientation: int) -> Image.Image:
    if orientation in _TURNS:
        image = image.transpose(_TURNS[orientation])
    if image.has_transparency_data:
        background = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(background, image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def thumbnail(path: str | Path) -> np.ndarray:
    """[8, 8, 3], to tell whether two images look alike."""
    return np.asarray(read_image(path, least_side=8).resize((8, 8), Image.Resampling.BOX))


def read_size(path: str | Path | Image.Image | np.ndarray | Tensor) -> tuple[int, int]:
    """The (width, height) that `read_image` would give, without decoding a file's pixels."""
    if not isinstance(path, str | os.PathLike):
        return _from_memory(path).size
    with _opened(path) as image:
        notes = _png_notes(path) if image.format == "PNG" else {}
        return (image.height, image.width) if _orientation(image, notes, path) > 4 else image.size


def _png_notes(path: str | Path) -> dict[str, Any]:
    """A PNG's metadata, by lower-case name. Pillow decodes the pixels to get at what follows."""
    notes = {}
    with open(path, "rb") as file:
        chunks = PngImagePlugin.PngStream(file)
        file.seek(8)
        while len(head := file.read(8)) == 8 and head[4:] != b"IEND":
            length, name = struct.unpack(">I4s", head)
            start = file.tell()
            if name in (b"eXIf", b"tEXt", b"zTXt", b"iTXt"):
                chunks.call(name, start, length)
            elif name in (b"sBIT", b"orNT"):  # the significant bits; ImageMagick's orientation
                notes[name.decode().lower()] = int.from_bytes(file.read(1), "big")
            file.seek(start + length + 4)  # past the checksum
    return {str(name).lower(): value for name, value in chunks.im_info.items()} | notes


def _orientation(image: Image.Image, notes: dict[str, Any], path: str | Path) -> int:
    if image.format == "TIFF":  # Pillow turns it upright itself
        return 1
    try:
        is_png = image.format == "PNG"
        found = _png_orientation(notes) if is_png else image.getexif().get(_ORIENTATION)
    except (SyntaxError, ValueError, TypeError, struct.error):
        log.warn_once("orientation", f"{path}: its EXIF data is damaged, so it is read as stored")
        return 1
    return found if found in _TURNS else 1


def _png_orientation(notes: dict[str, Any]) -> int:
    """From EXIF data or else XMP, each in its own chunk or as hex digits in a text chunk."""
    notes = {"xmp": notes.get("xml:com.adobe.xmp", "").encode()} | notes
    for name in ("exif", "app1", "xmp"):
        digits = notes.get(f"raw profile type {name}", "").split()[2:]  # after a name and a size
        block = notes.get(name) or bytes.fromhex("".join(digits))
        if block[:2] in (b"Ex", b"II", b"MM"):
            exif = Image.Exif()
            exif.load(block)
            if _ORIENTATION in exif:
                return exif[_ORIENTATION]
        elif stated := re.search(rb"""tiff:Orientation\s*(=\s*["']|>)\s*(\d)""", block):
            return int(stated[2])
    return notes.get("ornt") or int(notes.get("exif:orientation", 1))


def to_tensor(image: Image.Image) -> Tensor:
    """uint8 [3, H, W]. Loaders send these, a quarter the size of floats, to the device."""
    return torch.from_numpy(np.array(image)).permute(2, 0, 1)


def to_image(pixels: Tensor) -> Image.Image:
    """The inverse of `to_tensor`. Float values are read as 0 to 1."""
    if pixels.is_floating_point():
        pixels = (pixels.detach().float().clamp(0, 1) * 255).round().byte()
    return Image.fromarray(pixels.permute(1, 2, 0).cpu().numpy())
