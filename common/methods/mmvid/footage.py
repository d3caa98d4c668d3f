"""Video files, GIFs and folders of frames, all read as square frames chosen by their number."""

import functools
import math
import os
import re
from argparse import Namespace
from collections import defaultdict
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from common.data import video
from common.data.files import PathList, list_files, write_atomically
from common.data.images import IMAGE_SUFFIXES, read_image, to_image, to_tensor
from common.errors import Unreadable, UserError
from common.loader import EvalLoader, check_bad_share

FRAME_SUFFIXES = IMAGE_SUFFIXES - video.VIDEO_SUFFIXES  # a GIF is a video
BASELINE_FRAMES = 1024  # of the training set, from which the baselines are made
_frame_times = functools.lru_cache(4096)(video.frame_times)
_NUMBER = re.compile(r"[0-9]+")
_CAMERA = re.compile(r"(?:cam|camera|view)[_-]?[0-9]+")
_WORD = re.compile(r"[a-z]+")
_PLAIN_WORD = re.compile(r"rgb|colou?r|img|image|frame|left|jpe?g")
_DERIVED_WORD = re.compile(
    r"((opt|optical)?flow[xyuv]?|flo|depth|disp|disparity|normal|alpha|matte|mask|label|gt"
    r"|seg|segmentation|thumb|thumbnail|cover|poster|preview)(map)?s?"
)
_MOST_SERIES = 16  # names with more patterns than this, such as hashes, follow no pattern


class Crop(NamedTuple):
    """A square with this share of the largest one's area. Its place runs from 0 to 1."""

    share: float = 1.0
    x: float = 0.5
    y: float = 0.5


CENTRE = Crop()


def random_crop(least_share: float, rng: np.random.Generator) -> Crop:
    return CENTRE if least_share == 1 else Crop(rng.uniform(least_share, 1), *rng.random(2))


def square(image: Image.Image, size: int, crop: Crop = CENTRE) -> Tensor:
    """uint8 [3, size, size]"""
    side = min(image.size) * math.sqrt(crop.share)
    left, top = int(crop.x * (image.width - side)), int(crop.y * (image.height - side))
    box = left, top, left + side, top + side
    return to_tensor(image.resize((size, size), Image.Resampling.BILINEAR, box))


class Footage:
    """Each path is a video file, a folder of frames or a single image, with `lengths` frames.
    A folder's `listing`, its frames' names joined by "/", saves listing it at every read.
    `hashes` are of all the bytes of each video."""

    def __init__(
        self,
        paths: Sequence[Path],
        lengths: Sequence[int],
        size: int,
        listings: Sequence[str] = (),
        hashes: Sequence[int] = (),
    ) -> None:
        self.hashes = np.array(hashes, np.uint64)
        self._listings = PathList(listings or [""] * len(paths))
        self.paths = PathList(paths)
        self.lengths = np.array(lengths)
        self.size = size
        self.starts = np.cumsum([0, *lengths])  # each video's first position among all frames

    def read(self, index: int, frames: Sequence[int], crop: Crop = CENTRE) -> Tensor:
        """uint8 [len(frames), 3, size, size]"""
        path = self.paths[index]
        try:
            if _is_video_file(path):
                pixels = video.read_frames(path, _frame_times(path)[list(frames)], self.size)
                images = [Image.fromarray(frame) for frame in pixels]
            else:
                least_side = self.size / math.sqrt(crop.share)
                images = [read_image(file, least_side) for file in self._files_of(index, frames)]
        except IndexError as error:
            raise Unreadable(path, "it has lost frames since the start of the run") from error
        return torch.stack([square(image, self.size, crop) for image in images])

    def _files_of(self, index: int, frames: Sequence[int]) -> list[Path]:
        path = self.paths[index]
        if listing := self._listings.text(index):
            names = listing.split("/")
            return [path / names[frame] for frame in frames]
        files = _files(path)
        return [files[frame] for frame in frames]

    def locate(self, position: int) -> tuple[int, int]:
        """The video and the frame at this position among all videos' frames."""
        index = int(np.searchsorted(self.starts, position, side="right")) - 1
        return index, int(position - self.starts[index])


def _is_video_file(path: Path) -> bool:
    return path.suffix.lower() in video.VIDEO_SUFFIXES and not os.path.isdir(path)


def count_frames(path: Path) -> int:
    """Of a video file or a folder of frames, as it is now."""
    _frame_times.cache_clear()  # a program may have written another video to the same path
    return len(_frame_times(path) if _is_video_file(path) else _files(path))


def _files(path: Path) -> list[Path]:
    """A folder's frames in natural order, or else the one file."""
    try:
        files = list_files(path, FRAME_SUFFIXES, "")
    except UserError as error:
        raise Unreadable(path, "it is gone, or holds no frames") from error
    if files == [path]:
        return files
    return one_series([file for file in files if file.parent == path])


class Frames:
    """Single frames as a data set: all of them, or `limit` evenly spaced ones."""

    def __init__(self, footage: Footage, least_share: float = 1, limit: int | None = None) -> None:
        self.footage, self.least_share = footage, least_share
        self.total = int(footage.starts[-1])
        self.count = min(limit or self.total, self.total)

    def __len__(self) -> int:
        return self.count

    def load(self, index: int, rng: np.random.Generator) -> dict[str, Any]:
        owner, frame = self.footage.locate(index * self.total // self.count)
        crop = random_crop(self.least_share, rng)
        return {"frame": self.footage.read(owner, [frame], crop)[0]}

    def batches(self, args: Namespace) -> Iterator[Tensor]:
        """This rank's share of the frames: uint8 [B, 3, S, S]. All ranks finish this loop."""
        loader = EvalLoader(self, args)
        yield from (batch["frame"] for batch in loader)
        # The loader sets bad files against frames, and one video file holds many of those.
        bad = [path for path in loader.unreadable if _is_video_file(Path(path))]
        check_bad_share(bad, min(len(self.footage.paths), len(self)), "cannot be read", args)


def write_clip(stem: Path, clip: Tensor, fps: float) -> None:
    """uint8 [T, 3, S, S] as STEM.gif and STEM.mp4."""
    images = [to_image(frame) for frame in clip]
    first, *rest = images
    with write_atomically(f"{stem}.gif") as file:
        first.save(file, "gif", save_all=True, append_images=rest, duration=1000 / fps, loop=0)
    video.write_video(f"{stem}.mp4", map(np.asarray, images), fps)


# ------------------------------------------------------ which images of a folder are its frames


def one_series(images: Sequence[Path], pattern: str | None = None) -> list[Path]:
    """The frames among one folder's images: those that match `pattern`, or else the main series.

    A series is the names that differ only in their numbers. Another one is kept too if it goes on
    with other frame numbers, as when 1.png is followed by 2.jpg.
    """
    if pattern:
        return [image for image in images if fnmatchcase(image.name, pattern)]
    series = defaultdict(list)
    for image in images:
        series[_series_name(image)].append(image)
    if not 1 < len(series) <= _MOST_SERIES:
        return list(images)

    main = min(series, key=lambda name: _rank(name, len(series[name])))
    main_numbers = _frame_numbers(series[main])
    left_out = set()
    for name, members in series.items():
        numbers = _frame_numbers(members)
        is_derived = _derived_words(name) > _derived_words(main)
        is_separate = name != main and (not numbers or bool(numbers & main_numbers))
        if is_derived or (is_separate and len(series[main]) > 1):
            left_out.update(members)
    return [image for image in images if image not in left_out]


def _series_name(image: Path) -> str:
    """The name with # for each number, as in flow_x_#.png. A camera's number is part of it."""
    name = image.name.casefold()
    without_camera = _CAMERA.sub("", name)
    cameras = _CAMERA.findall(name) if _NUMBER.search(without_camera) else []
    return " ".join([_NUMBER.sub("#", name), *cameras])


def _derived_words(name: str) -> int:
    return sum(bool(_DERIVED_WORD.fullmatch(word)) for word in _WORD.findall(name))


def _rank(name: str, size: int) -> tuple[bool, int, int, int]:
    """Lowest for the main series: several images, not derived, the most, the plainest name."""
    other_words = sum(not _PLAIN_WORD.fullmatch(word) for word in _WORD.findall(name))
    return size == 1, _derived_words(name), -size, other_words


def _frame_numbers(images: Sequence[Path]) -> set[int]:
    """The values of the number in these names that varies most. Of equals, it is the longest."""
    numbers = [_NUMBER.findall(image.stem) for image in images]
    places = zip(*numbers, strict=True)
    counter = max(places, key=lambda place: (len(set(place)), len(place[0])), default=())
    return set(map(int, counter))
