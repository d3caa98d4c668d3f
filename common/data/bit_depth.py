"""Images of more than 8 bits a value, whose files seldom say which value is white."""

import re
import sys
from pathlib import Path
from typing import Any

import numpy as np
from PIL import ExifTags, Image

from common import log

_FULL = 65535
_WHITES = (1, 255, 1023, 4095, 16383, _FULL)
_OVERSHOOT = 0.1  # resampling leaves floats this far outside their range
_NO_DATA = 42113  # GDAL's TIFF tag for the value that marks a missing pixel


def to_8_bits(image: Any, path: str | Path, bits: int | None) -> Image.Image:
    """Decode a newly opened image. `bits` is the number of significant bits, if it is stated."""
    tags = dict(image.tag_v2) if image.format == "TIFF" else {}
    if image.format == "PPM" and image.mode != "F":  # Pillow scales it by its stated maximum
        bits = 16
    if image.mode.startswith("I") or image.mode == "F":
        _mend_byte_order(image)
        values = np.array(image, np.float32)[:, :, None]  # [H, W, 1]
    elif image.mode == "L" and tags.get(ExifTags.Base.SampleFormat) == (2,):  # signed bytes
        values = np.array(image).view(np.int8).astype(np.float32)[:, :, None]
    elif image.mode in ("RGB", "RGBA") and _has_16_bits(image, tags):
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
    if largest in _WHITES and largest >= high:
        return float(largest)
    return None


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


def _mend_byte_order(image: Any) -> None:
    """libtiff unpacks to the machine's order. Pillow forgets that for signed numbers and floats."""
    if image.tile[0].codec_name == "libtiff":
        layout, *others = image.tile[0].args
        native = re.sub(r"B(?=[SF]$)", "N", layout)
        image.tile = [image.tile[0]._replace(args=(native, *others))]


def _has_16_bits(image: Any, tags: dict[int, Any]) -> bool:
    if image.format == "PNG":
        return image.tile[0].args.endswith(";16B")
    return 16 in tags.get(ExifTags.Base.BitsPerSample, ())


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
