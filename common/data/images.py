"""Image files as upright RGB, whatever their format."""

import os
import random
import re
import struct
import sys
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import ExifTags, Image, ImageFile, ImageOps, PngImagePlugin
from torch import Tensor

from common import distributed, log
from common.data.files import PathList, list_files
from common.errors import Unreadable, refuse_if

IMAGENET_MEAN, IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
IMAGE_SUFFIXES = {".jpg", ".jpeg", ".jfif", ".png", ".webp", ".avif", ".bmp", ".gif"}
IMAGE_SUFFIXES |= {".tif", ".tiff", ".ppm", ".pgm"}
# Pillow refuses twice this, by the header. Left alone, it would refuse a 200-megapixel photo.
Image.MAX_IMAGE_PIXELS = 200_000_000
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)
PngImagePlugin.MAX_TEXT_CHUNK = PngImagePlugin.MAX_TEXT_MEMORY = 64_000_000  # colour profiles too
_FILE_BYTES = 8_000_000_000
_LARGE_PIXELS = 1_000_000  # at 1/8 of its size, such a JPEG decodes in half the time
_ORIENTATION = ExifTags.Base.Orientation
_TURNED = range(2, 9)  # the orientations that are not upright
Source = str | Path | Image.Image | np.ndarray | Tensor
Levels = Sequence[float] | None  # the value of white, after that of black if it is not 0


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


def read_image(path: Source, least_side: float | None = None, white: Levels = None) -> Image.Image:
    """Turn the image upright, scale deeper values to 8 bits, and put transparency on white.

    An animation gives its first frame. A missing, truncated or broken file raises `Unreadable`.
    In place of a path it takes a Pillow image, a uint8 array [H, W, 3] or a tensor [3, H, W].
    If it will be shrunk to `least_side`, a large JPEG may come at 1/2, 1/4 or 1/8 of its size.
    `white` is what `find_white` gave for its set. Without that, it is a set of its own.
    """
    if not (file := _file_of(path)):
        return _from_memory(path)
    with _opened(file) as image:
        orientation = _orientation(image, file)
        if least_side and image.width * image.height > _LARGE_PIXELS:
            side = round(1.3 * least_side)  # with a margin, the resize hides most of the change
            image.draft(None, (side, side))
        pixels = _to_8_bits(image, file, white) if _is_deep(image) else image
        return _upright_rgb(pixels, orientation)


def _file_of(source: Any) -> str | None:
    """A path, or the file of an image that Pillow has yet to decode, so that both read alike."""
    if isinstance(source, ImageFile.ImageFile) and source.tile and not source.tell():
        return os.fsdecode(source.filename) if os.path.isfile(source.filename) else None
    return os.fspath(source) if isinstance(source, str | os.PathLike) else None


def _from_memory(image: Any) -> Image.Image:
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
    copy = image.copy()  # which loads it, and that turns a TIFF upright
    return _upright_rgb(copy, image.getexif().get(_ORIENTATION, 1))


def _upright_rgb(image: Image.Image, orientation: int) -> Image.Image:
    image.load()
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    if orientation in _TURNED:
        image.info.clear()  # Pillow would write the other tags anew, and fails on sloppy ones
        image.getexif()[_ORIENTATION] = orientation
        ImageOps.exif_transpose(image, in_place=True)
    return image if image.mode == "RGB" else image.convert("RGB")


def thumbnail(path: Source) -> np.ndarray:
    """[8, 8, 3], to tell whether two images look alike."""
    return np.asarray(read_image(path, least_side=8).resize((8, 8), Image.Resampling.BOX))


def read_size(path: Source) -> tuple[int, int]:
    """The (width, height) that `read_image` would give, without decoding a file's pixels."""
    if not (file := _file_of(path)):
        return _from_memory(path).size
    with _opened(file) as image:
        return (image.height, image.width) if _orientation(image, file) > 4 else image.size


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


def _orientation(image: Image.Image, path: str) -> int:
    if image.format == "TIFF":  # Pillow turns it upright itself
        return 1
    notes = _png_notes(path) if image.format == "PNG" else None
    try:
        found = image.getexif().get(_ORIENTATION) if notes is None else _png_orientation(notes)
    except (SyntaxError, ValueError, TypeError, struct.error):
        log.warn_once("orientation", f"{path}: its EXIF data is damaged, so it is read as stored")
        return 1
    return found if found and found in _TURNED else 1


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

_FULL = 65535
_WHITES = (1, 255, 1023, 4095, 16383, _FULL)
_OVERSHOOT = 0.1  # resampling leaves floats this far outside their range
_FAR = 0.25  # of the range. Values up to this far outside it are clipped
_NO_DATA = 42113  # GDAL's TIFF tag for the value that marks a missing pixel
_DEEP_SUFFIXES = (".png", ".tif", ".tiff")  # a PGM or PPM always states its depth
# The lowest and highest value, whether they are floats, whether all are multiples of 257 (bytes
# that were scaled up), and the white that the file states.
_Extent = tuple[float, float, bool, bool, float | None]


def find_white(paths: Iterable[Any], known: Levels) -> Levels:
    """The levels that are `known` from --white or a model, or else those of this set. None if a
    sample of it has no image that needs any. All ranks call this, unless `paths` is a list."""
    if known:
        is_range = len(known) <= 2 and [0, *known][-2] < known[-1] < np.inf
        refuse_if(not is_range, "--white takes the value of white, or those of black and white")
        return known
    names = paths.texts() if isinstance(paths, PathList) else map(_file_of, paths)
    files = [name for name in names if name and name.lower().endswith(_DEEP_SUFFIXES)]
    if not any(map(_unstated_extent, random.Random(0).sample(files, min(len(files), 500)))):
        return None
    each = map if isinstance(paths, list) else partial(distributed.shared_map, threads=8)
    black, white = _levels([extent for extent in each(_unstated_extent, files) if extent])
    log.info(f"images of over 8 bits are read from {black:g} to {white:g}. --white sets others")
    return [black, white]


def _unstated_extent(path: str) -> _Extent | None:
    """None unless the file leaves its scale to the set."""
    with suppress(Unreadable), _opened(path) as image:  # the loader will name and count it
        if _is_deep(image):
            _, extent = _read_deep(image, path)
            return None if extent[-1] else extent  # the last is the white that it states
    return None


def _levels(extents: list[_Extent]) -> tuple[float, float]:
    """The smallest usual range that holds the values, or else their own range."""
    lows, highs, are_floats, are_from_bytes, _ = zip(*extents, strict=True)
    low, high = min(lows), max(highs)
    if low < -_OVERSHOOT * high and low < high:  # signed data
        return low, high
    if high > 0 and all(are_from_bytes):
        return 0, _FULL
    slack = 1 + _OVERSHOOT if any(are_floats) else 1
    if any(are_floats) and slack < high < 16:  # too large for 0 to 1, and too small for 0 to 255
        return 0, high
    return 0, next((white for white in _WHITES if high <= white * slack), high)


def _is_deep(image: Any) -> bool:
    """Whether Pillow would not give a newly opened image's values as bytes from 0 to 255."""
    if image.mode.startswith(("I", "F")):
        return True
    if image.format == "TIFF" and image.mode == "L":
        return image.tag_v2.get(ExifTags.Base.SampleFormat) == (2,)  # signed bytes
    if image.format == "TIFF" and image.mode in ("RGB", "RGBA"):
        return 16 in image.tag_v2.get(ExifTags.Base.BitsPerSample, ())
    return image.format == "PNG" and image.tile[0].args.endswith(";16B")


def _read_deep(image: Any, path: str) -> tuple[np.ndarray, _Extent]:
    """Such an image's values [H, W, 1, 3 or 4], with NaN for missing pixels, and their extent."""
    tags, uses_libtiff = getattr(image, "tag_v2", {}), image.tile[0].codec_name == "libtiff"
    if image.mode.startswith("RGB"):
        values = _decode_bytes(path, swap=False) * np.uint16(256) + _decode_bytes(path, swap=True)
        is_planar = tags.get(ExifTags.Base.PlanarConfiguration) == 2
        if is_planar and uses_libtiff and 0 < values.max() < 2**14:
            raise ValueError("Pillow reads only 8 bits of compressed planes: save it as a PNG")
    else:
        if uses_libtiff:  # Pillow forgets that it gives native byte order
            layout, *others = image.tile[0].args
            native = re.sub(r"B(?=[SF]$)", "N", layout)
            image.tile = [image.tile[0]._replace(args=(native, *others))]
        values = np.asarray(image).view(np.int8) if image.mode == "L" else np.asarray(image)

    is_missing = values == float(tags.get(_NO_DATA, "nan"))
    if len(np.unique(values[values <= -9999])) == 1:  # by custom, such a value marks them too
        is_missing |= values <= -9999
    if is_missing.any():
        values = np.where(is_missing, np.float32("nan"), values)
    values = np.atleast_3d(values)

    known = values[:, :, :3][np.isfinite(values[:, :, :3])]
    known = known if len(known) else np.zeros(1)
    hot = min(len(known) // 1000, 20)  # a few hot pixels do not count
    known.partition([hot, -1 - hot])
    low, high = float(known[hot]), float(known[-1 - hot])
    some = known[:: len(known) // 100_000 + 1].astype(float)

    largest = np.max(tags.get(ExifTags.Base.MaxSampleValue, 0))
    stated = float(largest) if largest in _WHITES and largest >= high else None
    if tags.get(ExifTags.Base.BitsPerSample) == (12,):
        stated = 4095
    elif image.format == "PPM" and image.mode != "F":  # Pillow scales it by its stated maximum
        stated = _FULL
    elif image.format == "PNG" and (bits := _png_notes(path).get("sbit")):
        # It should be scaled up from those bits. If so and it is dark, its spare bits hold 0 or 1.
        is_scaled = high >= 2**bits or (some % 2 ** (16 - bits) <= 1).all()
        stated = _FULL if is_scaled else 2**bits - 1
    return values, (low, high, image.mode == "F", not (some % 257).any(), stated)


def _to_8_bits(image: Any, path: str, of_set: Levels) -> Image.Image:
    values, extent = _read_deep(image, path)
    low, high, is_float, _, stated = extent
    levels = [stated] if stated else of_set or _levels([extent])
    black, white = [0, *levels][-2:]
    margin = _FAR * (white - black)
    is_unit = is_float and 0 <= low < high <= 1 + _OVERSHOOT and white - black >= 255
    if of_set and (low < black - margin or high > white + margin or is_unit):
        problem = f"its values run from {low:g} to {high:g}, the set's from {black:g} to {white:g}"
        raise ValueError(f"{problem}. If it has another scale, state that with --white")
    if getattr(image, "tag_v2", {}).get(ExifTags.Base.PhotometricInterpretation) == 0:
        black, white = white, black  # as in some X-rays

    bands = values.shape[2]
    starts, ends = np.full(bands, black, np.float32), np.full(bands, white, np.float32)
    if bands == 4:  # the alpha alone may have the full range
        starts[3], ends[3] = 0, _FULL if values[:, :, 3].max() > white else white
    pixels = np.empty(values.shape, np.uint8)
    for top in range(0, len(values), 256):  # floats for all rows could fill the memory
        shares = (values[top : top + 256] - starts) / (ends - starts)
        pixels[top : top + 256] = (np.nan_to_num(shares).clip(0, 1) * 255).round()
    return Image.fromarray(pixels[:, :, 0] if bands == 1 else pixels)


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
