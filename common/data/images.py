"""Image files as upright RGB, whatever their format."""

import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import torch
from PIL import ExifTags, Image
from torch import Tensor

from common.data.files import list_files
from common.data.limits import FILE_BYTES, IMAGE_PIXELS, too_large
from common.errors import Unreadable

IMAGENET_MEAN, IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
IMAGE_SUFFIXES = frozenset(
    ".jpg .jpeg .jfif .png .webp .avif .bmp .gif .tif .tiff .ppm .pgm".split()
)
# Pillow checks the header. Left alone, it would refuse a 200-megapixel photo.
Image.MAX_IMAGE_PIXELS = IMAGE_PIXELS // 2  # it warns above this, and refuses above twice this
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)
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
        with Image.open(path) as image:
            yield image
    except Image.DecompressionBombError as error:
        raise Unreadable(path, f"it is over the limit of {IMAGE_PIXELS:,} pixels") from error
    except Image.UnidentifiedImageError as error:
        raise Unreadable(path, "not an image that Pillow knows") from error
    except MemoryError:
        raise
    except Exception as error:  # Pillow's decoders raise many kinds of error on a broken file
        raise Unreadable(path, getattr(error, "strerror", None) or error) from error


def read_image(path: str | Path) -> Image.Image:
    """Apply the EXIF orientation, scale 16-bit values down, and put transparency on white.

    An animation gives its first frame. A missing, truncated or broken file raises `Unreadable`.
    """
    with _opened(path) as image:
        turn = _TURNS.get(_orientation(image))
        kind = image.format
        image.load()
        if turn is not None:
            image = image.transpose(turn)
        if image.mode.startswith("I") or image.mode == "F":
            values = np.asarray(image, dtype=np.float32)
            white = 65535
            if image.mode == "F" or (image.mode == "I" and kind == "TIFF"):  # they state no range
                white = next((top for top in (1, 255, 65535) if values.max() <= top), values.max())
            levels = (values * (255 / white)).round().clip(0, 255)
            image = Image.fromarray(levels.astype(np.uint8))
        if image.has_transparency_data:
            background = Image.new("RGBA", image.size, "white")
            image = Image.alpha_composite(background, image.convert("RGBA"))
        return image if image.mode == "RGB" else image.convert("RGB")


def read_size(path: str | Path) -> tuple[int, int]:
    """The (width, height) that `read_image` would give, from the header."""
    with _opened(path) as image:
        return (image.height, image.width) if _orientation(image) > 4 else image.size


def _orientation(image: Image.Image) -> int:
    """Pillow turns a TIFF upright itself, and would decode a whole PNG in search of EXIF data."""
    if image.format == "TIFF" or (image.format == "PNG" and "exif" not in image.info):
        return 1
    orientation = image.getexif().get(ExifTags.Base.Orientation)
    return orientation if orientation in _TURNS else 1


def to_tensor(image: Image.Image) -> Tensor:
    """uint8 [3, H, W]. Loaders send these, a quarter the size of floats, to the device."""
    return torch.from_numpy(np.array(image)).permute(2, 0, 1)


def to_image(pixels: Tensor) -> Image.Image:
    """The inverse of `to_tensor`. Float values are read as 0 to 1."""
    if pixels.is_floating_point():
        pixels = (pixels.detach().float().clamp(0, 1) * 255).round().byte()
    return Image.fromarray(pixels.permute(1, 2, 0).cpu().numpy())
