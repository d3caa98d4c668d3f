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
from common.data.video import VIDEO_SUFFIXES, open_video
from common.errors import Unreadable
from common.methods.xkd.data import PlainClips, Shapes, even_places, open_videos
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


class AnyClips:
    """What the script's `PlainClips` gives, for those of `modalities` that each file has.

    "has_video" and "has_audio" say which those are. The other one is all zeros.
    """

    def __init__(
        self,
        paths: Iterable[str | Path],
        modalities: Collection[str],
        make_clips: type[PlainClips],
        args: Namespace,
    ) -> None:
        self.paths = PathList(paths)
        self._modalities = modalities
        self._make_clips = make_clips
        self._args = Namespace(**vars(args) | {"transcode": False})  # each file is read once
        self._shapes = Shapes(args)
        no_clips = make_clips(open_videos([], need_sound=False), self._args)
        self.inputs = no_clips.inputs

    def __len__(self) -> int:
        return len(self.paths)

    def load(self, index: int, rng: np.random.Generator | None = None) -> dict[str, Any]:
        args, path = self._args, self.paths[index]
        present = modalities_in(path)
        usable = [modality for modality in present if modality in self._modalities]
        if not usable:
            raise Unreadable(path, f"it has no {'sound' if 'audio' not in present else 'picture'}")
        marks = {"has_video": "video" in usable, "has_audio": "audio" in usable}

        if "video" not in present:
            sounds = Sounds(PathList([path]), self._shapes.samples, args.audio_fps)
            waves = torch.from_numpy(sounds.read(0, even_places(args.clips)))
            blank = torch.zeros(args.clips, 3, *self._shapes.global_view["video"]).byte()
            return {"video": blank, "audio": waves, **marks}

        videos = open_videos([path], need_sound="audio" in usable)
        clips = self._make_clips(videos, args, args.clips, sound="audio" in usable)
        duration = videos.records["end"][0] - videos.records["start"][0]
        if duration > args.clips * args.clip_duration:
            clips.reader.kept = None  # decoding it whole would cost more than the clips do
        sample = clips.load(0)
        return {"video": sample["video"], "audio": sample["audio"], **marks}
