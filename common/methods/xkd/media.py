"""Files that may lack a picture or sound: what each holds, and clips of whatever is there."""

import math
from argparse import Namespace
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import av
import numpy as np
import torch

from common.data.audio import log_mel
from common.data.decoding import demux, seconds
from common.data.files import PathList
from common.data.video import VIDEO_SUFFIXES, open_video, read_timeline
from common.data.video_index import RECORD, Videos
from common.errors import Unreadable
from common.methods.xkd.data import ClipReader, Shapes, squares
from common.methods.xkd.sound import read_sound

_SOUND_SUFFIXES = frozenset(".wav .flac .mp3 .m4a .aac .oga .opus .aif .aiff".split())
_SHORT = 30  # seconds; a shorter sound is decoded whole, and a longer one a window at a time
_MEMORY = 2**28  # bytes of whole sounds that a process keeps


def suffixes_for(modalities: Collection[str]) -> frozenset[str]:
    """Of the files that may hold one of these. A video may serve for its sound alone."""
    return VIDEO_SUFFIXES | _SOUND_SUFFIXES if "audio" in modalities else VIDEO_SUFFIXES


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    try:
        with open_video(path) as container:
            yield container
    except Unreadable as error:
        reason = error.reason.replace("not a video", "not a video or a sound file")
        raise Unreadable(path, reason) from error


def modalities_in(path: Path) -> list[str]:
    """Which of "video" and "audio" a file has. An album's cover is no video."""
    with _opened(path) as container:
        is_cover = av.stream.Disposition.attached_pic
        has_picture = any(not stream.disposition & is_cover for stream in container.streams.video)
        has_sound = bool(container.streams.audio)
    return ["video"] * has_picture + ["audio"] * has_sound


def _sound_span(path: Path) -> tuple[float, float]:
    """Start and end, measured from the packets, since headers misstate the length."""
    with _opened(path) as container:
        stream = container.streams.best("audio")
        start, end = math.inf, -math.inf
        for packet in demux(container, stream) if stream else []:
            start = min(start, seconds(packet))
            end = max(end, seconds(packet) + float((packet.duration or 0) * packet.time_base))
            if container.format.name == "mp3" and packet.has_sidedata("skip_samples"):
                # The encoder has filled up the last packet, and says by how many samples.
                padding = int.from_bytes(bytes(packet.get_sidedata("skip_samples"))[4:8], "little")
                end -= padding / stream.rate
        if stream and stream.start_time is not None:  # what lies before it is the encoder's delay
            start = max(start, float(stream.start_time * stream.time_base))
    if end <= start:
        raise Unreadable(path, "it has no sound")
    return start, end


class Sounds:
    """Cuts mono clips of `samples` at `rate` from sound files, or from the sound of videos."""

    def __init__(self, paths: PathList, samples: int, rate: int) -> None:
        self._paths, self._samples, self._rate = paths, samples, rate
        self._spans: dict[int, tuple[float, float]] = {}  # of the long files
        self._waves: dict[int, np.ndarray] = {}  # of the short ones, while there is room
        self._room = _MEMORY

    def read(self, index: int, places: Sequence[float]) -> np.ndarray:
        """float32 [places, samples]. A place is from 0 to 1. A short sound ends in zeros."""
        samples, rate = self._samples, self._rate
        wave = self._waves.get(index)
        if wave is None:
            path = self._paths[index]
            start, end = self._spans.get(index) or _sound_span(path)
            length = max(round((end - start) * rate), samples)
            if end - start > _SHORT:
                self._spans[index] = start, end
                times = [start + round(place * (length - samples)) / rate for place in places]
                return np.stack([read_sound(path, time, samples, rate) for time in times])
            wave = read_sound(path, start, length, rate)
            if wave.nbytes <= self._room:
                self._waves[index] = wave = wave.copy()  # not a view of something larger
                self._room -= wave.nbytes
        firsts = [round(place * (len(wave) - samples)) for place in places]
        return np.stack([wave[first : first + samples] for first in firsts])


def sound_thumbnail(path: Path) -> np.ndarray:
    """[8, 8] log-mel values of the middle second, to tell whether two files sound alike."""
    wave = Sounds(PathList([path]), samples=8000, rate=8000).read(0, [0.5])
    return log_mel(torch.from_numpy(wave), 8000, n_fft=2048, hop=1024, n_mels=8)[0, 0].numpy()


class _Pictures:
    """Cuts clips with --input_size pixels on the short side. The index, `videos`, is optional."""

    def __init__(self, paths: PathList, videos: Videos | None, args: Namespace) -> None:
        self.paths = paths
        self.frames = Shapes(args).frames
        changes = {"crop_size": args.input_size, "transcode": args.transcode and bool(videos)}
        self.args = Namespace(**vars(args) | changes)
        self.reader = ClipReader(videos, self.frames, 0, self.args) if videos else None

    def read(self, index: int, places: Sequence[float]) -> np.ndarray:
        """uint8 [places, T, H, W, 3]"""
        if self.reader:
            return np.stack([self.reader.read(index, place)[0] for place in places])
        timeline = read_timeline(self.paths[index])
        start, end = timeline.frame_times[0], timeline.video_end
        record = (start, end, end, len(timeline.frame_times))
        records = np.array([(*record, -1)], RECORD)
        alone = Videos([self.paths[index]], records, np.zeros(1, np.uint64))
        reader = ClipReader(alone, self.frames, 0, self.args)
        if end - start > len(places) * self.args.clip_duration:
            reader.kept = None  # decoding it whole would cost more than the clips do
        return np.stack([reader.read(0, place)[0] for place in places])


def reader_for(paths: PathList, videos: Videos | None, args: Namespace) -> _Pictures | Sounds:
    if args.modality == "video":
        return _Pictures(paths, videos, args)
    return Sounds(paths, Shapes(args).samples, args.audio_fps)


def _even_places(count: int) -> list[float]:
    """From the start, 0, to the end, 1. A single place is the middle."""
    return np.linspace(0, 1, count).tolist() if count > 1 else [0.5]


class Views:
    """--test_clips evenly spaced clips of each file and, of video, --test_crops squares of each."""

    def __init__(self, paths: PathList, videos: Videos | None, args: Namespace) -> None:
        self.paths = paths
        self._args = args
        self._reader = reader_for(paths, videos, args)
        self.count = args.test_clips * (args.test_crops if args.modality == "video" else 1)

    def __len__(self) -> int:
        return len(self.paths)

    def load(self, index: int, rng: np.random.Generator | None = None) -> dict[str, Any]:
        """Its "views" are uint8 [views, 3, T, H, W], or waveforms [views, samples]."""
        clips = self._reader.read(index, _even_places(self._args.test_clips))
        if self._args.modality == "video":
            return {"views": squares(clips, _even_places(self._args.test_crops))}
        return {"views": torch.from_numpy(clips)}


class AnyClips:
    """--clips central views of each file, for each of `modalities`. One that a file lacks is all
    zeros, and its "has_video" or "has_audio" is false."""

    def __init__(self, paths: PathList, modalities: Iterable[str], args: Namespace) -> None:
        self.paths = paths
        self.count = args.clips
        plain = {"input_size": args.crop_size, "test_clips": args.clips, "test_crops": 1}
        self._views = {
            modality: Views(paths, None, Namespace(**vars(args) | plain | {"modality": modality}))
            for modality in modalities
        }
        shapes = Shapes(args)
        frames = torch.zeros(args.clips, 3, *shapes.global_view["video"], dtype=torch.uint8)
        self._blanks = {"video": frames, "audio": torch.zeros(args.clips, shapes.samples)}

    def __len__(self) -> int:
        return len(self.paths)

    def load(self, index: int, rng: np.random.Generator | None = None) -> dict[str, Any]:
        path = self.paths[index]
        present = modalities_in(path)
        if self._views.keys().isdisjoint(present):
            raise Unreadable(path, f"it has no {'sound' if 'audio' not in present else 'picture'}")
        sample: dict[str, Any] = {}
        for name, views in self._views.items():
            sample[f"has_{name}"] = name in present
            sample[name] = views.load(index)["views"] if name in present else self._blanks[name]
        return sample
