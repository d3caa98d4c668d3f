"""Cutting clips from video and sound files: aligned ones for pretraining, and those of either
modality alone."""

import math
import os
from argparse import Namespace
from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import av
import numpy as np
import torch
from torch import Tensor

from common.cache import cache_folder, optional_cache
from common.data import fingerprints, video
from common.data.files import PathList
from common.data.video_index import Videos
from common.loader import EvalLoader
from common.methods.xkd.sound import log_mel, read_clip, read_sound, read_span

MODALITIES = ("video", "audio")
MEMORY = 2**28  # bytes of decoded files that a reader may keep
_SOUND_SUFFIXES = frozenset(".wav .flac .mp3 .m4a .aac .oga .opus .aif .aiff".split())
_SHORT = 30  # seconds; a shorter sound is decoded whole, and a longer one a window at a time


def suffixes_for(modalities: Collection[str]) -> frozenset[str]:
    """Of the files that may hold one of these. A video may serve for its sound alone."""
    return video.VIDEO_SUFFIXES | (_SOUND_SUFFIXES if "audio" in modalities else set())


def modalities_in(path: Path) -> list[str]:
    """Which of "video" and "audio" a file has. An album's cover is no video."""
    with video.open_video(path) as container:
        is_cover = av.stream.Disposition.attached_pic
        has_picture = any(not stream.disposition & is_cover for stream in container.streams.video)
        return ["video"] * has_picture + ["audio"] * bool(container.streams.audio)


class Shapes:
    """The sizes that follow from the flags: (T, H, W) for video, and (mel, time) for audio."""

    def __init__(self, args: Namespace) -> None:
        self.frames = round(args.clip_duration * args.video_fps)
        self.samples = round((args.audio_clip_duration or args.clip_duration) * args.audio_fps)
        self.global_view: dict[str, tuple[int, ...]] = {
            "video": (self.frames, args.crop_size, args.crop_size),
            "audio": (args.n_mels, 1 + self.samples // args.hop_length),
        }

        self.local_frames = round(self.frames / args.video_temporal_ratio)
        local_side = int(args.crop_size / args.spatial_ratio)
        self.local_samples = round(self.samples / args.audio_temporal_ratio)
        self.local_view: dict[str, tuple[int, ...]] = {
            "video": (self.local_frames, local_side, local_side),
            "audio": (args.n_mels, 1 + self.local_samples // args.hop_length),
        }

        self.patch = {
            "video": (args.vid_patch_temporal, *args.vid_patch_spatial),
            "audio": tuple(args.spec_patch_spatial),
        }
        self.tokens, self.visible = {}, {}  # the patches of a global view, and the unmasked ones
        for name, ratio in (("video", args.video_mask_ratio), ("audio", args.audio_mask_ratio)):
            self.tokens[name] = math.prod(self.global_view[name]) // math.prod(self.patch[name])
            self.visible[name] = round(self.tokens[name] * (1 - ratio))


class ClipReader:
    """Cuts aligned clips: `frames` pictures with `side` pixels on the short side, and `samples` of
    sound. With 0 `samples`, files need no sound."""

    def __init__(self, videos: Videos, frames: int, side: int, samples: int, args: Any) -> None:
        self.videos = videos
        self.frames, self.side, self.fps = frames, side, args.video_fps
        self.samples, self.rate = samples, args.audio_fps
        self.copies: Path | None = None  # the folder of --transcode
        self.can_write = True
        if args.transcode:
            code = fingerprints.of_code(ClipReader)
            self.copies = cache_folder("videos", args.cache_dir) / "copies" / code

        # A small set of short videos is decoded once, and kept: {file: (times, frames, wave)}.
        records = videos.records
        pixels = records["frames"].sum() * 2 * side**2  # allowing for wide pictures
        seconds = (records["end"] - records["start"]).sum()
        is_small = 3 * pixels + 4 * self.rate * seconds < MEMORY
        self.keeps = is_small and records["frames"].max(initial=0) < 1000
        self.kept: dict[Path, tuple[np.ndarray, ...]] = {}

    def read(self, index: int, place: float, inner: float = 0.5) -> tuple[np.ndarray, np.ndarray]:
        """uint8 [frames, H, W, 3] and float32 [samples]. A short video loops, in silence.

        `place`, from 0 to 1, is where the clip lies in the video. If picture and sound differ in
        length, `inner`, from 0 to 1, is where the shorter lies in the longer.
        """
        path = self.videos.paths[index]
        start, end, video_end, *_ = self.videos.records[index].item()
        span = end - start  # the seconds that have both picture and sound
        period = video_end - start  # the frames loop after this long

        # Where picture and sound begin, in seconds after `start`.
        video_seconds = self.frames / self.fps
        sound_seconds = self.samples / self.rate
        clip_seconds = min(span, max(video_seconds, sound_seconds))
        offset = place * (span - clip_seconds)
        video_at = offset + inner * max(clip_seconds - video_seconds, 0)
        sound_at = offset + inner * max(clip_seconds - sound_seconds, 0)
        if self.copies:  # a copy has a frame only every 1 / fps seconds, so start on one of those
            early = video_at % (1 / self.fps)
            video_at -= early
            sound_at = max(sound_at - early, 0)
            if copy := self._copy(self.copies, index, start, period):
                path, start = copy, 0
        times = start + (video_at + np.arange(self.frames) / self.fps + 1e-6) % period

        if not self.keeps:
            return read_clip(path, times, self.side, start + sound_at, self.samples, self.rate)
        if path not in self.kept:
            shown = video.frame_times(path)
            length = math.ceil(span * self.rate) + self.samples if self.samples else 0
            self.kept[path] = shown, *read_clip(path, shown, self.side, start, length, self.rate)
        shown, pictures, wave = self.kept[path]
        first = round(sound_at * self.rate)
        return pictures[video.on_screen(shown, times)], wave[first : first + self.samples]

    def _copy(self, folder: Path, index: int, start: float, duration: float) -> Path | None:
        """A video's small copy, made when it is first read. None if it cannot be written."""
        settings = [self.side, self.fps, self.rate, self.samples > 0, start, duration]
        name = fingerprints.digest([self.videos.hashes[index], *settings])
        copy = folder / name[:2] / f"{name}.mp4"
        if self.can_write and not os.path.exists(copy):  # Path.exists fails in a forbidden folder
            with optional_cache():
                self._transcode(self.videos.paths[index], start, duration, copy)
            self.can_write = os.path.exists(copy)
        return copy if os.path.exists(copy) else None

    def _transcode(self, path: Path, start: float, duration: float, copy: Path) -> None:
        """The copy's clock starts at 0."""
        fps, rate = self.fps, self.rate

        def pictures() -> Iterator[np.ndarray]:  # in pieces, since a video may last for hours
            times = start + np.arange(math.ceil(duration * fps)) / fps
            for first in range(0, len(times), 512):
                yield from video.read_frames(path, times[first : first + 512], self.side)

        length, minute = math.ceil(duration * rate), 60 * rate
        starts = range(0, length, minute) if self.samples else []
        parts = [read_sound(path, start + at / rate, minute, rate) for at in starts]
        wave = np.concatenate(parts)[:length] if parts else None
        video.write_video(copy, pictures(), fps, wave, rate, keyframe_every=16, sound_codec="flac")


def sound_thumbnail(path: Path) -> np.ndarray:
    """[8, 8] log-mel values of the middle second, to tell whether two files sound alike."""
    start, end = read_span(path)
    wave = read_sound(path, max(start, (start + end - 1) / 2), samples=8000, rate=8000)
    return log_mel(torch.tensor(wave[None]), 8000, n_fft=2048, hop=1024, n_mels=8)[0, 0].numpy()


def _even_places(count: int) -> list[float]:
    """From the start, 0, to the end, 1. A single place is the middle."""
    return np.linspace(0, 1, count).tolist() if count > 1 else [0.5]


def squares(clips: np.ndarray, count: int = 1) -> Tensor:
    """[clips, T, H, W, 3] -> [clips * count, 3, T, side, side], along the long side."""
    height, width = clips.shape[2:4]
    side = min(height, width)
    crops = []
    for place in _even_places(count):
        top, left = int(place * (height - side)), int(place * (width - side))
        crops.append(clips[:, :, top : top + side, left : left + side])
    return torch.from_numpy(np.stack(crops, 1)).flatten(0, 1).permute(0, 4, 1, 2, 3).contiguous()


class MiddleClips:
    """To score pretraining: the aligned middle clip of each video, centre-cropped. `groups` of the
    videos are independent."""

    def __init__(self, videos: Videos, groups: int, args: Namespace) -> None:
        shapes = Shapes(args)
        self.videos, self.groups = videos, groups
        self.reader = ClipReader(videos, shapes.frames, args.crop_size, shapes.samples, args)
        self.loader = EvalLoader(self, args)  # one for the whole run, so a bad file is named once

    def __len__(self) -> int:
        return len(self.videos)

    def load(self, index: int, rng: np.random.Generator | None = None) -> dict[str, Any]:
        frames, wave = self.reader.read(index, 0.5)
        crop = squares(frames[None])[0]  # uint8 [3, T, H, W]
        return {"video": crop, "audio": wave, "label": self.videos.records["label"][index]}


class Views:
    """Evenly spaced clips of any files, for each of `modalities` on its own. A fine-tuned model
    also takes several squares of each video clip. `videos` is the files' index, if there is one."""

    def __init__(
        self, paths: list, modalities: Iterable[str], args: Namespace, videos: Videos | None = None
    ) -> None:
        self.paths, self.modalities, self.args = PathList(paths), list(modalities), args
        self.shapes = Shapes(args)
        self.side = args.input_size if args.modality else args.crop_size
        self.clips = args.test_clips if args.modality else args.clips
        self.crops = args.test_crops if args.modality == "video" else 1
        self.spans: dict[int, tuple[float, float]] = {}  # of each file's sound
        self.waves: dict[int, np.ndarray] = {}  # the short sounds, while there is room
        self.room = MEMORY
        self.reader = ClipReader(videos, self.shapes.frames, self.side, 0, args) if videos else None
        self.files_a_batch = math.ceil(min(args.batch_size, 32) / (self.clips * self.crops))
        self.loader = EvalLoader(self, args, self.files_a_batch)

    def __len__(self) -> int:
        return len(self.paths)

    def pictures(self, index: int, places: Sequence[float]) -> np.ndarray:
        """uint8 [places, T, H, W, 3]. A place is from 0 to 1. A short video loops."""
        if self.reader:
            return np.stack([self.reader.read(index, place)[0] for place in places])
        path, frames, fps = self.paths[index], self.shapes.frames, self.args.video_fps
        (start, *_), end, _ = video.read_timeline(path)
        offsets = np.multiply(places, max(end - start - frames / fps, 0))
        times = start + (offsets[:, None] + np.arange(frames) / fps + 1e-6) % (end - start)
        return np.stack([video.read_frames(path, each, self.side) for each in times])

    def sounds(self, index: int, places: Sequence[float]) -> np.ndarray:
        """float32 [places, samples]. A short sound ends in zeros."""
        path, samples, rate = self.paths[index], self.shapes.samples, self.args.audio_fps
        start, end = self.spans[index] = self.spans.get(index) or read_span(path)
        length = max(round((end - start) * rate), samples)
        firsts = [round(place * (length - samples)) for place in places]
        if end - start > _SHORT:
            return np.stack([read_sound(path, start + at / rate, samples, rate) for at in firsts])
        wave = self.waves[index] if index in self.waves else read_sound(path, start, length, rate)
        if index not in self.waves and wave.nbytes <= self.room:
            self.waves[index] = wave.copy()  # not a view of something larger
            self.room -= wave.nbytes
        return np.stack([wave[first : first + samples] for first in firsts])

    def load(self, index: int, rng: np.random.Generator | None = None) -> dict[str, Any]:
        """Its "video" is uint8 [views, 3, T, H, W], and its "audio" is [views, samples]. Of two
        modalities a file may lack one. That is all zeros, and "has_video" or "has_audio" false."""
        path, places = self.paths[index], _even_places(self.clips)
        # Reading a file that has nothing for us raises `Unreadable`.
        present = (len(self.modalities) > 1 and modalities_in(path)) or self.modalities
        sample: dict[str, Any] = {f"has_{name}": name in present for name in self.modalities}
        if "video" in present:
            sample["video"] = squares(self.pictures(index, places), self.crops)
        elif "video" in self.modalities:
            sample["video"] = torch.zeros(self.clips, 3, *self.shapes.global_view["video"]).byte()
        if "audio" in present:
            sample["audio"] = torch.from_numpy(self.sounds(index, places))
        elif "audio" in self.modalities:
            sample["audio"] = torch.zeros(self.clips, self.shapes.samples)
        return sample
