"""Video files, GIFs and folders of frames: finding them, and reading their frames or tokens."""

import functools
import math
import re
from argparse import Namespace
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from common import cache, log, row_cache
from common.data import fingerprints, video_index
from common.data import video as video_files
from common.data.files import PathList, list_files
from common.data.images import IMAGE_SUFFIXES, Levels, find_white, read_image, to_tensor
from common.errors import Unreadable, UserError, refuse_if
from common.loader import EvalLoader, gather
from common.methods.mmvid.vqgan import VQGAN

Crop = tuple[float, float, float]  # a square's share of the largest one's area; x and y from 0 to 1
CENTRE = (1.0, 0.5, 0.5)
_FRAME_SUFFIXES = IMAGE_SUFFIXES - video_files.VIDEO_SUFFIXES  # a GIF is a video
_CHUNK = 64  # the most frames that are encoded together, and in one row of the token cache
_frame_times = functools.lru_cache(4096)(video_files.frame_times)
_NUMBER = re.compile(r"[0-9]+")
_CAMERA = re.compile(r"(?:cam|camera|view)[_-]?[0-9]+")
_PLAIN_WORD = re.compile(r"rgb|colou?r|img|image|frame|left")
_DERIVED_WORD = re.compile(
    r"((opt|optical)?flow[xyuv]?|flo|depth|disp|disparity|normal|alpha|matte|mask|label|gt"
    r"|seg|segmentation|thumb|thumbnail|cover|poster|preview)(map)?s?"
)
_MOST_SERIES = 16  # names with more patterns than this, such as hashes, follow no pattern


@dataclass
class Video:
    """A video file, a folder of frames or a single image."""

    key: str  # its path below the folder of videos, without a suffix
    path: Path
    length: int  # in frames
    listing: str = ""  # of a folder: the names of its frames, joined by "/"
    captions: list[str] = field(default_factory=list)
    controls: dict[str, "Video"] = field(default_factory=dict)
    side: str | None = None  # its split and its group, if a table names them
    group: str | None = None
    hash: int = 0  # of all its bytes

    def files(self) -> list[str]:
        return [f"{self.path}/{name}".rstrip("/") for name in self.listing.split("/")]


def scan(top: Path, flag: str, args: Namespace, stills: bool = False) -> list[Video]:
    """Video files, and folders of frames. With `stills`, every image also counts on its own."""
    refuse_if(top.is_file(), f"{flag}: {top} is a file, not a folder")
    files = list_files(top, video_files.VIDEO_SUFFIXES | _FRAME_SUFFIXES, flag)
    images = [file for file in files if file.suffix.lower() in _FRAME_SUFFIXES]
    clips = [file for file in files if file.suffix.lower() in video_files.VIDEO_SUFFIXES]
    singles = [(image, 1) for image in images if stills]
    if clips:
        index = video_index.index_videos(clips, args, need_sound=False)
        singles += zip(index.paths, index.records["frames"].tolist(), strict=True)
    found = [Video(p.relative_to(top).with_suffix("").as_posix(), p, n) for p, n in singles]

    folders, beside_videos = defaultdict(list), {clip.parent for clip in clips}
    for image in images:
        if image.parent not in beside_videos:  # such an image is a thumbnail
            folders[image.parent].append(image)
    if not found and set(folders) == {top}:
        raise UserError(f"{flag}: {top} holds images, not videos. Give each clip a subfolder.")
    example = None
    for folder, members in folders.items():
        frames = one_series(members, None if stills else args.frame_pattern)
        listing = "/".join(frame.name for frame in frames)
        found.append(Video(folder.relative_to(top).as_posix(), folder, len(frames), listing))
        if 0 < len(frames) < len(members) and folder != top:
            example = f"{frames[0]} to {frames[-1].name}"
    if example:
        log.info(f"one series of a folder's images is read, as {example}; see --frame_pattern")
    return found


def one_series(images: Sequence[Path], pattern: str | None = None) -> list[Path]:
    """The frames among one folder's images: those that match `pattern`, or else the main series.

    A series is the names that differ only in their numbers and suffixes. Another one is kept too if
    it goes on with other frame numbers. Of 1.jpg and 1.png, the first counts.
    """
    if pattern:
        return [image for image in images if fnmatchcase(image.name, pattern)]
    series: dict[str, dict[str, Path]] = defaultdict(dict)
    for image in images:
        series[_series_name(image)].setdefault(image.stem, image)
    if not 0 < len(series) <= _MOST_SERIES:
        return list(images)
    ranks = {name: _rank(name, len(members)) for name, members in series.items()}
    main = min(ranks, key=ranks.__getitem__)
    kept: set[Path] = set()
    for name, members in series.items():
        numbers = _frame_numbers(members)
        goes_on = numbers and numbers.isdisjoint(_frame_numbers(series[main]))
        is_derived = ranks[name][1] > ranks[main][1]
        if name == main or ((goes_on or len(series[main]) == 1) and not is_derived):
            kept.update(members.values())
    return [image for image in images if image in kept]


def _frame_numbers(stems: Iterable[str]) -> set[int]:
    """The values of the number in these names that varies most. Of equals, it is the longest."""
    places = zip(*map(_NUMBER.findall, stems), strict=True)
    return set(map(int, max(places, key=lambda each: (len(set(each)), len(each[0])), default=())))


def _series_name(image: Path) -> str:
    """The name with # for each number, as in flow_x_#. A camera's number is part of it."""
    name = image.stem.casefold()
    without_camera = _CAMERA.sub("", name)
    cameras = _CAMERA.findall(name) if _NUMBER.search(without_camera) else []
    return " ".join([_NUMBER.sub("#", name), *cameras])


def _rank(name: str, size: int) -> tuple[bool, int, int, int]:
    """Lowest for the main series: several images, not derived, the most, the plainest name."""
    words = re.findall("[a-z]+", name)
    derived = sum(bool(_DERIVED_WORD.fullmatch(word)) for word in words)
    return size == 1, derived, -size, sum(not _PLAIN_WORD.fullmatch(word) for word in words)


def random_crop(least_share: float, rng: np.random.Generator) -> Crop:
    return CENTRE if least_share == 1 else (rng.uniform(least_share, 1), rng.random(), rng.random())


def square(image: Image.Image, size: int, crop: Crop = CENTRE) -> Tensor:
    """uint8 [3, size, size]"""
    share, x, y = crop
    side = min(image.size) * math.sqrt(share)
    left, top = int(x * (image.width - side)), int(y * (image.height - side))
    box = left, top, left + side, top + side
    return to_tensor(image.resize((size, size), Image.Resampling.BILINEAR, box))


def white_of(videos: Sequence[Video], args: Namespace) -> Levels:
    """For all their frames and controls that are images."""
    parts = (part for video in videos for part in (video, *video.controls.values()))
    return find_white([file for part in parts for file in part.files()], args.white)


class Footage:
    """Videos as square frames, chosen by their number. Forked workers share its arrays."""

    def __init__(self, videos: Sequence[Video], size: int, white: Levels) -> None:
        self.size, self.white = size, white
        self.paths = PathList(video.path for video in videos)
        self.listings = PathList(video.listing for video in videos)
        self.hashes = np.array([video.hash for video in videos], np.uint64)
        self.lengths = np.array([video.length for video in videos])

    def read(self, index: int, frames: Sequence[int], crop: Crop = CENTRE) -> Tensor:
        """uint8 [len(frames), 3, size, size]"""
        path, listing = self.paths[index], self.listings.text(index)
        if listing or path.suffix.lower() in _FRAME_SUFFIXES:
            names, least_side = listing.split("/"), self.size / math.sqrt(crop[0])
            images = [read_image(path / names[frame], least_side, self.white) for frame in frames]
        else:
            pixels = video_files.read_frames(path, _frame_times(path)[list(frames)], self.size)
            images = [Image.fromarray(frame) for frame in pixels]
        return torch.stack([square(image, self.size, crop) for image in images])

    def frame_rate(self) -> float | None:
        """The median of some video files' frames a second. A folder of frames has none."""
        files = [x for x in range(len(self.lengths)) if not self.listings.text(x)]
        times = [_frame_times(self.paths[index]) for index in files[:: len(files) // 32 + 1]]
        rates = [1 / np.diff(each).mean() for each in times if len(each) > 1]
        return float(np.median(rates)) if rates else None


def read_source(args: Namespace) -> Tensor:
    """The first T frames of --source_clip, spaced and cropped as in training: [T, 3, S, S]."""
    path = Path(args.source_clip)
    if path.is_dir():
        images = list_files(path, _FRAME_SUFFIXES, "--source_clip")
        names = [file.name for file in one_series([x for x in images if x.parent == path])]
        video = Video(path.name, path, len(names), "/".join(names))
    else:
        _frame_times.cache_clear()  # a program may have written another video to the same path
        video = Video(path.name, path, len(_frame_times(path)))
    frames = range(0, args.num_targets * args.frame_step, args.frame_step)
    problem = f"{video.length} frames, too few for {len(frames)} at --frame_step {args.frame_step}"
    refuse_if(video.length <= frames[-1], f"--source_clip: {path} has {problem}")
    return Footage([video], args.image_size, white_of([video], args)).read(0, frames)


class Frames:
    """A data set of chunks of `length` frames of one video: all, or `limit` evenly spaced ones."""

    def __init__(
        self, footage: Footage, least_share: float = 1, limit: int = 0, length: int = 1
    ) -> None:
        self.footage, self.least_share, self.length = footage, least_share, length
        self.starts = np.cumsum([0, *np.ceil(footage.lengths / length).astype(int)])  # by video
        self.count = int(min(limit or math.inf, self.starts[-1]))

    def __len__(self) -> int:
        return self.count

    def load(self, index: int, rng: np.random.Generator) -> dict[str, Any]:
        """A video's last chunk is filled up with its last frame."""
        chunk = index * self.starts[-1] // len(self)
        video = int(np.searchsorted(self.starts, chunk, side="right")) - 1
        start, last = (chunk - self.starts[video]) * self.length, self.footage.lengths[video] - 1
        frames = [min(start + place, last) for place in range(self.length)]
        crop = random_crop(self.least_share, rng)
        return {"pixels": self.footage.read(video, frames, crop), "video": video}


def baseline_frames(footage: Footage, args: Namespace) -> Tensor:
    """On every rank, the evenly spaced training frames from which the baselines are made."""
    return gather(EvalLoader(Frames(footage, limit=1024), args, _CHUNK))["pixels"][:, 0]


class TokenCache(Frames):
    """Reads like its `Footage`, but gives the tokens of the centre crop. All ranks create it."""

    def __init__(self, footage: Footage, vqgan: VQGAN, args: Namespace) -> None:
        super().__init__(footage, length=min(_CHUNK, int(footage.lengths.min())))
        shape = self.length, (footage.size // vqgan.stride) ** 2
        row = np.dtype((np.int16 if vqgan.codes <= 2**15 else np.int32, shape))
        frames = footage.size, footage.white
        identity = [frames, footage.hashes, footage.lengths, fingerprints.of_weights(vqgan)]
        folder = cache.cache_folder("tokens", args.cache_dir)
        self.chunks = row_cache.RowCache(folder, row, identity, [TokenCache, type(vqgan)])
        loader = EvalLoader(self, args, batch_size=_CHUNK // self.length)
        self.chunks.fill(loader, lambda batch: vqgan.encode(batch["pixels"]))

    def read(self, index: int, frames: Sequence[int], crop: Crop = CENTRE) -> Tensor:
        """Tokens [len(frames), n]"""
        assert crop == CENTRE, "other crops have other tokens"
        chunks, places = np.divmod(self.starts[index] * self.length + np.array(frames), self.length)
        if not self.chunks.has_row[chunks].all():
            raise Unreadable(self.footage.paths[index], "it was unreadable when the run began")
        tokens = [self.chunks[chunk][place] for chunk, place in zip(chunks, places, strict=True)]
        return torch.from_numpy(np.array(tokens, np.int64))
