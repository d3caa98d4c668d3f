"""From an image to the model's input: aspect-ratio buckets, and the choices of --augment."""

import math
import statistics
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageEnhance, ImageOps

from common import distributed, log
from common.data import files, images, tables
from common.errors import Unreadable, refuse_if, some

# -------------------------------------------------------------------------------------- buckets

Size = tuple[int, int]  # width, height
Buckets = list[tuple[Size, np.ndarray]]  # each bucket's size, and the indices of its images
_MAX_RATIO = 3  # longer images are squashed to this
_MAX_CROP = 32  # pixels that may be cut off to fit a bucket


def area_size(size: Size, side: int, grid: int = 8) -> Size:
    """The size with the same ratio and the area side x side, rounded down to the grid."""
    width, height = size
    new_width = math.isqrt(side**2 * width // height)
    new_height = math.isqrt(side**2 * height // width)
    return max(grid, new_width // grid * grid), max(grid, new_height // grid * grid)


def bucket_size(size: Size, side: int, grid: int | None = None) -> Size:
    grid = grid or (32 if side >= 256 else 8)  # a coarse one means few shapes to tune and compile
    width, height = size
    return area_size((min(width, _MAX_RATIO * height), min(height, _MAX_RATIO * width)), side, grid)


def fit(image: Image.Image, size: Size, side: int) -> Image.Image:
    """Resize to the area side x side and crop from the top left. An image that does not quite
    cover `size`, or would lose more than a margin, is stretched to it instead."""
    resized = area_size(image.size, side, grid=1)
    if not all(0 <= have - want < _MAX_CROP for have, want in zip(resized, size, strict=True)):
        resized = size
    return image.resize(resized, Image.Resampling.BICUBIC).crop((0, 0, *size))


def build_buckets(paths: files.PathList | list[Any], side: int, at_least: int = 1) -> Buckets:
    """Group images by aspect ratio. A bucket of fewer than `at_least` joins its nearest."""
    if isinstance(paths, list):  # from a user's program, whose ranks may each have their own
        sizes = [_size_of(image) for image in paths]
    else:
        sizes = distributed.shared_map(_size_of, paths, threads=8)
    members: dict[Size, list[int]] = defaultdict(list)
    usual = statistics.mode([size for size in sizes if size] or [(1, 1)])
    for index, size in enumerate(sizes):  # an unreadable file joins readable ones, to be replaced
        members[bucket_size(size or usual, side)].append(index)
    while len(members) > 1 and min(map(len, members.values())) < at_least:
        rarest = min(members, key=lambda size: (len(members[size]), size))
        indices = members.pop(rarest)
        nearest = min(members, key=lambda size: abs(_log_ratio(size) - _log_ratio(rarest)))
        members[nearest] += indices
    return [(size, np.sort(members[size])) for size in sorted(members)]


def read_buckets(file: str | Path, paths: files.PathList, side: int) -> Buckets:
    """Read {"any key": [id, ...]}, where an id is an image's file name, with or without suffix."""
    groups = tables.read_json(file)
    is_valid = isinstance(groups, dict) and all(isinstance(ids, list) for ids in groups.values())
    refuse_if(not is_valid, f'--arb: {file} should be an object like {{"wide": [1006, 7], ...}}')
    bucket_of = {str(name): key for key, ids in groups.items() for name in ids}
    members: dict[str | None, list[int]] = defaultdict(list)
    for index, path in enumerate(paths):
        members[bucket_of.get(path.stem, bucket_of.get(path.name))].append(index)
    if unlisted := [paths[index].name for index in members.pop(None, [])]:
        refuse_if(not members, f"--arb: {file} names none of the images {some(unlisted)}")
        log.warn(f"{file} omits {len(unlisted)} images, which are not trained on: {some(unlisted)}")
    buckets = []
    for indices in members.values():  # each takes the median ratio of its first images
        first = [_size_of(paths[index]) for index in indices[:51]]
        sizes = sorted(filter(None, first), key=_log_ratio) or [(1, 1)]
        buckets.append((bucket_size(sizes[len(sizes) // 2], side, grid=8), np.array(indices)))
    return buckets


def _size_of(image: Any) -> Size | None:
    try:
        return images.read_size(image)
    except Unreadable:
        return None  # the loader will name and count this file


def _log_ratio(size: Size) -> float:
    return math.log(size[0] / size[1])


# --------------------------------------------------------------------------------- augmentation


def _geometry(image: Image.Image, rng: np.random.Generator) -> Image.Image:
    """RandAugment's shears, shifts and rotations alone. Each pixel keeps a colour of the image."""
    border = max(image.size) // 10 + 2  # the edge is repeated, so that no black moves in
    pixels = np.pad(np.asarray(image), [(border, border), (border, border), (0, 0)], mode="edge")
    names = ["Identity", "ShearX", "ShearY", "TranslateX", "TranslateY", "Rotate"]
    return ImageOps.crop(_two_of(names, Image.fromarray(pixels), rng), border)


def _flips(image: Image.Image, rng: np.random.Generator) -> Image.Image:
    """Any mirror image or turn that keeps the shape: one of 8 for a square, or else one of 4."""
    flips = [Image.Transpose.FLIP_LEFT_RIGHT, Image.Transpose.FLIP_TOP_BOTTOM]
    if image.width == image.height:
        flips.append(Image.Transpose.TRANSPOSE)  # with one of the others, a quarter turn
    for flip in flips:
        if rng.random() < 0.5:
            image = image.transpose(flip)
    return image


def _two_of(names: list[str], image: Image.Image, rng: np.random.Generator) -> Image.Image:
    for _ in range(2):
        name = names[rng.integers(len(names))]
        level = 0.3 if rng.random() < 0.5 else -0.3
        image = OPERATIONS[name](image, level)
    return image


def _affine(image: Image.Image, shear: Any = (0, 0), right: int = 0, down: int = 0) -> Image.Image:
    matrix = (1, shear[0], -right, shear[1], 1, -down)
    return image.transform(image.size, Image.Transform.AFFINE, matrix)


# ML-Danbooru's weak RandAugment (arXiv:1909.13719): small ranges, and no Color or Solarize.
OPERATIONS = {  # each takes an image and a level from -1 to 1
    "Identity": lambda image, level: image,
    "ShearX": lambda image, level: _affine(image, shear=(0.1 * level, 0)),
    "ShearY": lambda image, level: _affine(image, shear=(0, 0.1 * level)),
    "TranslateX": lambda image, level: _affine(image, right=int(0.1 * level * image.width)),
    "TranslateY": lambda image, level: _affine(image, down=int(0.1 * level * image.height)),
    "Rotate": lambda image, level: image.rotate(8 * level),
    "Brightness": lambda image, level: ImageEnhance.Brightness(image).enhance(1 + 0.1 * level),
    "Contrast": lambda image, level: ImageEnhance.Contrast(image).enhance(1 + 0.1 * level),
    "Sharpness": lambda image, level: ImageEnhance.Sharpness(image).enhance(1 + 0.2 * level),
    "Posterize": lambda image, level: ImageOps.posterize(image, 8 - round(4 * abs(level))),
    "AutoContrast": lambda image, level: ImageOps.autocontrast(image),
    "Equalize": lambda image, level: ImageOps.equalize(image),
}
AUGMENTATIONS: dict[str, Callable[[Image.Image, np.random.Generator], Image.Image]] = {
    "weak": lambda image, rng: _two_of(list(OPERATIONS), image, rng),
    "geometry": _geometry,
    "flips": _flips,
    "none": lambda image, rng: image,
}
