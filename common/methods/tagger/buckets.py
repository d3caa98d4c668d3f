"""Aspect-ratio buckets: groups of images that share one size of about the same area."""

import math
import statistics
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from common import flags, log
from common.data.files import PathList
from common.data.fingerprints import digest
from common.data.images import read_size
from common.data.parallel import each_file, shared_by_ranks
from common.data.tables import read_json
from common.errors import Unreadable, UserError, some

_Size = tuple[int, int]  # width, height
Buckets = list[tuple[_Size, np.ndarray]]  # each bucket's size, and the indices of its images
_MAX_RATIO = 3  # longer images are squashed to this
_MAX_CROP = 32  # pixels that may be cut off to fit a bucket


def auto_or_path(text: str) -> str:
    """The type of --arb."""
    return text if text == "auto" else flags.path(text)


def _area_size(size: _Size, side: int, grid: int = 8) -> _Size:
    """The size with the same ratio and the area side x side, rounded down to the grid."""
    width, height = size
    new_width = math.isqrt(side**2 * width // height)
    new_height = math.isqrt(side**2 * height // width)
    return max(grid, new_width // grid * grid), max(grid, new_height // grid * grid)


def fit(image: Image.Image, size: _Size, side: int) -> Image.Image:
    """Resize to the area side x side and crop from the top left. An image that does not quite
    cover `size`, or would lose more than a margin, is stretched to it instead."""
    resized = _area_size(image.size, side, grid=1)
    if not all(0 <= have - want < _MAX_CROP for have, want in zip(resized, size, strict=True)):
        resized = size
    return image.resize(resized, Image.Resampling.BICUBIC).crop((0, 0, *size))


def build_buckets(paths: PathList | list[Any], side: int, at_least: int = 1) -> Buckets:
    """Group images by aspect ratio. A bucket of fewer than `at_least` joins its nearest."""
    grid = 32 if side >= 256 else 8  # a coarse grid means few shapes to pad, tune and compile for
    members: dict[_Size, list[int]] = defaultdict(list)
    sizes = _sizes(paths, range(len(paths)))
    usual = statistics.mode([size for size in sizes if size] or [(1, 1)])
    for index, size in enumerate(sizes):  # an unreadable file joins readable ones, to be replaced
        members[_area_size(_capped(size or usual), side, grid)].append(index)
    while len(members) > 1:
        rarest = min(members, key=lambda size: (len(members[size]), size))
        if len(members[rarest]) >= at_least:
            break
        indices = members.pop(rarest)
        nearest = min(members, key=lambda size: abs(_log_ratio(size) - _log_ratio(rarest)))
        members[nearest] += indices
    return [(size, np.sort(members[size])) for size in sorted(members)]


def read_buckets(file: str | Path, paths: PathList, side: int) -> Buckets:
    """Read {"any key": [id, ...]}, where an id is an image's file name, with or without suffix.

    A bucket takes its size from the median ratio of its first images.
    """
    groups = read_json(file)
    if not isinstance(groups, dict) or not all(isinstance(ids, list) for ids in groups.values()):
        raise UserError(f'--arb: {file} should be an object like {{"wide": [1006, 7], ...}}')
    bucket_of = {str(name): key for key, ids in groups.items() for name in ids}
    members: dict[str | None, list[int]] = defaultdict(list)
    for index, path in enumerate(paths):
        members[bucket_of.get(path.stem, bucket_of.get(path.name))].append(index)
    unlisted = [paths[index].name for index in members.pop(None, [])]
    if not members:
        raise UserError(
            f"--arb: {file} names none of the training images, such as {some(unlisted)}"
        )
    if unlisted:
        log.warn(f"{file} omits {len(unlisted)} images, which are not trained on: {some(unlisted)}")
    buckets = []
    for indices in members.values():
        sizes = sorted(filter(None, _sizes(paths, indices[:51])), key=_log_ratio) or [(1, 1)]
        median = sizes[len(sizes) // 2]
        buckets.append((_area_size(_capped(median), side), np.array(indices)))
    return buckets


def describe_buckets(buckets: list[np.ndarray] | None, sizes: list[_Size]) -> dict[str, str]:
    """For `Run(data=...)`, which then refuses an --arb file that was edited in place."""
    return {"the checksum of the --arb buckets": digest([*buckets, sizes])} if buckets else {}


def _sizes(paths: PathList | list[Any], indices: Sequence[int]) -> list[_Size | None]:
    """The sizes in these images' headers. Each rank reads a share of a PathList."""

    def size_or_none(index: int) -> _Size | None:
        try:
            return read_size(paths[index])
        except Unreadable:
            return None  # the loader will name and count this file

    if isinstance(paths, list):  # from a user's program, whose ranks may each have their own
        return [size_or_none(index) for index in indices]
    with shared_by_ranks():
        return each_file(size_or_none, indices, threads=8)


def _capped(size: _Size) -> _Size:
    width, height = size
    return min(width, _MAX_RATIO * height), min(height, _MAX_RATIO * width)


def _log_ratio(size: _Size) -> float:
    return math.log(size[0] / size[1])
