"""Image files as upright RGB, whatever their format."""

import os
import re
import struct
import sys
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
from common.data.files import list_files
from common.errors import Unreadable, refuse_if

IMAGENET_MEAN, IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
IMAGE_SUFFIXES = {".jpg", ".jpeg", ".jfif", ".png", ".webp", ".avif", ".bmp", ".gif"}
IMAGE_SUFFIXES |= {".tif", ".tiff", ".ppm", ".pgm"}
# Pillow refuses twice this, by the header. Left alone, it would refuse a 200-megapixel photo.
Image.MAX_IMAGE_PIXELS = 200_000_000
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)
PngImagePlugin.MAX_TEXT_CHUNK = PngImagePlugin.MAX_TEXT_MEMORY = 64_000_000  # colour profiles too
_FILE_BYTES = 8_000_000_000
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
_FULL = 65535
_WHITES = (1, 255, 1023, 4095, 16383, _FULL)
_OVERSHOOT = 0.1  # resampling leaves floats this far outside their range
_NO_DATA = 42113  # GDAL's TIFF tag for the value that marks a missing pixel


def list_images(root: str | Path, flag: str) -> list[Path]:
    """The images below a folder, or that one file, in natural order."""
    return list_files(root, IMAGE_SUFFIXES, flag)


@contextmanager
def _opened(path: str | Path) -> Iterator[Image.Image]:
    try:
        if os.path.getsize(path) > _FILE_BYTES:
            raise ValueError(f"it is too large: the limit is {_FILE_BYTES:,} bytes")
        # Given a path, Pillow would map the file, which scrambles a TIFF with a quarter turn.
        with open(path, "rb") as file, Image.open(file) as image:
            yield image
    except Image.UnidentifiedImageError as error:
        raise Unreadable(path, "it is damaged, or not an image that Pillow knows") from error
    except MemoryError:
        raise
    except Exception as error:  # Pillow's decoders raise many kinds of error on a broken file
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
        return _upright_rgb(_to_8_bits(image, path, notes.get("sbit")), orientation)


def _from_memory(image: Image.Image | np.ndarray | Tensor) -> Image.Image:
    if not isinstance(image, Image.Image):
        pixels = np.asarray(image.cpu() if isinstance(image, Tensor) else image)
        if isinstance(image, Tensor) and pixels.ndim == 3:
            pixels = pixels.transpose(1, 2, 0)
        is_shaped = pixels.ndim >= 2 and pixels.shape[2:] in [(), (3,), (4,)]
        problem = "an image must be uint8, as an array [H, W, 3] or a tensor [3, H, W], or a path"
        refuse_if(pixels.dtype != np.uint8 or not is_shaped, problem)
        image = Image.fromarray(pixels)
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


# ------------------------------------------------------------------------- more than 8 bits a value


def _to_8_bits(image: Any, path: str | Path, bits: int | None) -> Image.Image:
    """Decode a newly opened image. `bits` is the number of significant bits, if it is stated."""
    tags = dict(image.tag_v2) if image.format == "TIFF" else {}
    has_16_bits = 16 in tags.get(ExifTags.Base.BitsPerSample, ())
    has_16_bits |= image.format == "PNG" and image.tile[0].args.endswith(";16B")
    if image.format == "PPM" and image.mode != "F":  # Pillow scales it by its stated maximum
        bits = 16
    if image.mode.startswith("I") or image.mode == "F":
        if image.tile[0].codec_name == "libtiff":  # Pillow forgets that it gives native byte order
            layout, *others = image.tile[0].args
            native = re.sub(r"B(?=[SF]$)", "N", layout)
            image.tile = [image.tile[0]._replace(args=(native, *others))]
        values = np.array(image, np.float32)[:, :, None]  # [H, W, 1]
    elif image.mode == "L" and tags.get(ExifTags.Base.SampleFormat) == (2,):  # signed bytes
        values = np.array(image).view(np.int8).astype(np.float32)[:, :, None]
    elif image.mode in ("RGB", "RGBA") and has_16_bits:
        high_bytes = _decode_bytes(path, swap=False)
        if not bits and high_bytes[:, :, :3].max() >= 64:  # over 14 bits, so this is all we need
            return Image.fromarray(high_bytes)
        values = high_bytes * np.float32(256) + _decode_bytes(path, swap=True)  # [H, W, 3 or 4]
    elif image.format == "PPM" and image.tile[0].args[-1] == _FULL:
        values = np.array(image, np.float32) * 257
    else:
        image.load()
        return image

    values[values == float(tags.get(_NO_DATA, "nan"))] = np.nan  # missing pixels
    if len(np.unique(values[values <= -9999])) == 1:  # by custom, such a value marks them too
        values[values <= -9999] = np.nan
    colours = values[:, :, :3]
    known = colours[np.isfinite(colours)]
    low, high = float(known.min(initial=np.inf)), float(known.max(initial=-np.inf))
    black, white = 0.0, _stated_white(known, high, tags, bits)
    if white is None:
        black, white = _guessed_range(known, low, high, image.mode == "F")
        usual = (1, 255, _FULL) if image.mode in ("I", "F") else (_FULL,)
        if high > low and (black or white not in usual):
            reading = f"{black:g} is read as black and {white:g} as white"
            advice = "To put all images on one scale, save them with 8 bits."
            log.warn_once("range", f"{path} states no range, so {reading}. {advice}")
    bright = np.percentile(known[:: 1 + len(known) // 10_000], 99) if len(known) else black
    if 0 < bright - black <= (white - black) / 16:  # but for a few hot pixels
        log.warn_once("dark", f"{path} is read as almost black: up to {bright:g} of {white:g}")

    levels = (values - black) * (255 / (white - black))
    if values.shape[2] > 1 and white == _FULL:
        levels = values // 256  # as Pillow reads colour
    if values.shape[2] == 4 and values[:, :, 3].max() > white:  # only the alpha has the full range
        levels[:, :, 3] = values[:, :, 3] // 256
    if tags.get(ExifTags.Base.PhotometricInterpretation) == 0:  # 0 is white, as in some X-rays
        levels = 255 - levels
    pixels = np.nan_to_num(levels).clip(0, 255).round().astype(np.uint8)
    return Image.fromarray(pixels[:, :, 0] if pixels.shape[2] == 1 else pixels)


def _stated_white(
    values: np.ndarray, high: float, tags: dict[int, Any], bits: int | None
) -> float | None:
    if bits:  # a PNG should be scaled up from its significant bits, but not every writer does so
        is_scaled = high >= 2**bits or not (values % 2 ** (16 - bits)).any()
        return _FULL if is_scaled else 2**bits - 1
    if tags.get(ExifTags.Base.BitsPerSample) == (12,):
        return 4095
    largest = np.max(tags.get(ExifTags.Base.MaxSampleValue, 0))
    return float(largest) if largest in _WHITES and largest >= high else None


def _guessed_range(
    values: np.ndarray, low: float, high: float, is_float: bool
) -> tuple[float, float]:
    """Black and white: the smallest usual range that holds the values, or else their own range."""
    if low < -_OVERSHOOT * high and low < high:  # signed data
        return low, high
    if 0 < high < 2**14 and not (values % 257).any():  # 8 bits, scaled up to 16
        return 0, _FULL
    slack = 1 + _OVERSHOOT if is_float else 1
    white = next((white for white in _WHITES if high <= white * slack), high)
    if is_float and slack < high < 16:  # too large for 0 to 1, and too small for 0 to 255
        return 0, high
    return 0, white


def _decode_bytes(path: str | Path, swap: bool) -> np.ndarray:
    """Pillow keeps the high byte of a colour. Told the other byte order, it keeps the low one."""
    image: Any
    with open(path, "rb") as file, Image.open(file) as image:
        is_big = image.format == "PNG" or image.tag_v2.prefix == b"MM"
        if image.tile[0].codec_name == "libtiff":
            is_big = sys.byteorder == "big"
        order = "B" if is_big != swap else "L"
        if image.tile[0].args == "LA;16B" and swap:  # Pillow has no LA;16L, so take all four bytes
            image.tile = [image.tile[0]._replace(args="RGBA")]
            return np.asarray(image)[:, :, [1, 1, 1, 3]]
        for number, tile in enumerate(image.tile):
            layout, *others = [tile.args] if isinstance(tile.args, str) else tile.args
            bands = layout.partition(";")[0]
            image.tile[number] = tile._replace(args=(f"{bands};16{order}", *others))
        return np.asarray(image)
