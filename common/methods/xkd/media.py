"""Cutting clips of picture and of sound from files."""

import functools
import math
from argparse import Namespace
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import Any

import av
import numpy as np
import torch
from torch import Tensor

from common import errors, loader, log
from common.data import files, video
from common.methods.xkd import copies, sound

MODALITIES = ("video", "audio")
MEMORY = 2**28  # bytes of decoded pictures that a reader may keep, and as many of sound
_SOUND_SUFFIXES = frozenset(".wav .flac .mp3 .m4a .aac .oga .opus .aif .aiff".split())
_SHORT = 6  # seconds; a shorter sound is decoded whole, and a longer one a window at a time


def suffixes_for(modalities: Collection[str]) -> Collection[str]:
    """Of the files that may hold one of these. A video may serve for its sound alone."""
    return video.VIDEO_SUFFIXES | (_SOUND_SUFFIXES if "audio" in modalities else set())


def modalities_in(path: Path) -> list[str]:
    """Which of "video" and "audio" a file has. An album's cover is no video."""
    with video.open_video(path) as container:
        is_cover = av.stream.Disposition.attached_pic
        has_picture = any(not stream.disposition & is_cover for stream in container.streams.video)
        return ["video"] * has_picture + ["audio"] * bool(container.streams.audio)


def usual_length(args: Namespace) -> float:
    """The seconds that hold nine in ten of some evenly spaced files whole, from 0.5 to 5."""
    paths = files.list_files(args.data_dir, suffixes_for([args.modality]), "--data_dir")
    lengths = []
    for path in paths[:: len(paths) // 50 + 1]:
        with suppress(errors.Unreadable):  # it is named when the set is read
            lengths.append(Clips([path], [], args).find(0, args.modality or "video", 0)[2])
    return float(np.quantile(lengths or [1], 0.9).clip(0.5, 5).round(1))


class Shapes:
    """The sizes that follow from the flags: (T, H, W) for video, and (mel, time) for audio."""

    def __init__(self, args: Namespace) -> None:
        self.frames = round(args.clip_duration * args.video_fps)
        self.samples = round((args.audio_clip_duration or args.clip_duration) * args.audio_fps)
        self.local_frames = round(self.frames / args.video_temporal_ratio)
        self.local_side = int(args.crop_size / args.spatial_ratio)
        self.local_samples = round(self.samples / args.audio_temporal_ratio)

        def view(frames: int, side: int, samples: int) -> dict[str, tuple[int, ...]]:
            steps = 1 + samples // args.hop_length
            return {"video": (frames, side, side), "audio": (args.n_mels, steps)}

        self.global_view = view(self.frames, args.crop_size, self.samples)
        self.local_view = view(self.local_frames, self.local_side, self.local_samples)
        cuboid = args.vid_patch_temporal, *args.vid_patch_spatial
        self.patch = {"video": cuboid, "audio": tuple(args.spec_patch_spatial)}
        self.tokens, self.visible = {}, {}  # the patches of a global view, and the unmasked ones
        for name, ratio in (("video", args.video_mask_ratio), ("audio", args.audio_mask_ratio)):
            self.tokens[name] = math.prod(self.global_view[name]) // math.prod(self.patch[name])
            self.visible[name] = round(self.tokens[name] * (1 - ratio))


class Clips:
    """The clips of some files. As a data set, it gives each file's evenly spaced views.

    With `videos`, the files' index, picture and sound are aligned, and copies can be used. Without
    it, each of the `modalities` is cut on its own, and a file may lack one of the two.
    """

    def __init__(self, paths: Any, modalities: Any, args: Namespace, videos: Any = None) -> None:
        self.paths, self.modalities = files.PathList(paths), list(modalities)
        self.args, self.videos, self.shapes = args, videos, Shapes(args)
        self.side = args.input_size if args.modality else args.crop_size  # the frames' short side
        self.clips = args.test_clips if args.modality else 1 if videos else args.clips
        self.crops = args.test_crops if args.modality == "video" else 1
        views = self.clips * self.crops  # 0 if each file has its own number
        files_a_batch = math.ceil(min(args.batch_size, 32) / views) if views else 1
        self.loader = loader.EvalLoader(self, args, files_a_batch)  # so a bad file is named once
        self.copies: copies.Copies | None = None  # if they are read in place of the files

        # A small set of short videos is decoded once, and kept. So are short sounds without video.
        counts = videos.records["frames"] if videos else np.array([math.inf])
        size = 3 * counts.sum() * 2 * self.side**2  # allowing for wide pictures
        self.keeps_pictures = size < MEMORY and counts.max() < 1000
        self.pictures_kept: dict[Path, tuple[np.ndarray, np.ndarray]] = {}
        longest = 4 * (_SHORT * args.audio_fps + self.shapes.samples)  # bytes
        room = MEMORY // longest if self.keeps_pictures or not videos else 0
        self.whole_sound = functools.lru_cache(room)(sound.read_sound)
        self.span_of = functools.cache(sound.read_span)
        self.timeline_of = functools.lru_cache(1)(video.read_timeline)

    def __len__(self) -> int:
        return len(self.paths)

    def pictures(self, index: int, place: float) -> np.ndarray:
        """uint8 [T, H, W, 3]. `place`, from 0 to 1, is where in the file. A short video loops."""
        path, start, period, at = self.find(index, "video", place)
        times = (at + np.arange(self.shapes.frames) / self.args.video_fps + 1e-6) % period
        if self.copies:
            return self.copies.frames(index, times)
        if not self.keeps_pictures:
            return video.read_frames(path, start + times, self.side)
        if path not in self.pictures_kept:
            shown = video.frame_times(path)
            self.pictures_kept[path] = shown, video.read_frames(path, shown, self.side)
        shown, pictures = self.pictures_kept[path]
        return pictures[video.on_screen(shown, start + times)]

    def sound(self, index: int, place: float) -> np.ndarray:
        """float32 [samples], to go with the `pictures` of the same place. Silence pads it."""
        path, start, period, at = self.find(index, "audio", place)
        samples, rate = self.shapes.samples, self.args.audio_fps
        if self.copies:
            return self.copies.sound(index, at, samples)
        if period > _SHORT:
            return sound.read_sound(path, start + at, samples, rate)
        wave = self.whole_sound(path, start, math.ceil(period * rate) + samples, rate)
        return wave[round(at * rate) :][:samples]

    def load(self, index: int, rng: np.random.Generator | None = None) -> dict[str, Any]:
        """Its "video" is uint8 [views, 3, T, H, W], and its "audio" is [views, samples]. A modality
        that the file lacks is all zeros, and its "has_video" or "has_audio" is false."""
        places, present = _even_places(self.clips or self._cover(index)), self.modalities
        if len(present) > 1 and not self.videos:  # reading a file with neither raises `Unreadable`
            present = modalities_in(self.paths[index]) or present
        sample: dict[str, Any] = {f"has_{name}": name in present for name in self.modalities}
        if "video" in present:
            clips = [squares(self.pictures(index, place), self.crops) for place in places]
            sample["video"] = torch.cat(clips)
        elif "video" in self.modalities:
            sample["video"] = torch.zeros(self.clips, 3, *self.shapes.global_view["video"]).byte()
        if "audio" in present:
            sample["audio"] = torch.tensor(np.stack([self.sound(index, place) for place in places]))
        elif "audio" in self.modalities:
            sample["audio"] = torch.zeros(self.clips, self.shapes.samples)
        return sample

    def _cover(self, index: int) -> int:
        """One clip if it holds the file, but for a sliver. Else the published three, or more."""
        args = self.args
        clip = (args.modality == "audio" and args.audio_clip_duration) or args.clip_duration
        count = math.ceil(self.find(index, args.modality, 0)[2] / clip - 0.05)
        return 1 if count <= 1 else min(max(count, 3), 64)  # they are in memory together

    def find(self, index: int, modality: str, place: float) -> tuple[Path, float, float, float]:
        """The file, its start and its length, and how long after that start the clip is."""
        path, args = self.paths[index], self.args
        if self.videos:  # from `start` to `end`, there is both picture and sound
            start, end, video_end, *_ = self.videos.records[index].item()
        elif modality == "video":
            (start, *_), end, _ = self.timeline_of(path)
        else:
            start, end = self.span_of(path)
        period = (video_end if self.videos else end) - start

        # If picture and sound differ in length, this puts the shorter within the longer.
        frames, samples = self.shapes.frames, self.shapes.samples
        seconds = frames / args.video_fps if modality == "video" else samples / args.audio_fps
        return path, start, period, place * max(end - start - seconds, 0)

    def use_copies(self) -> bool:
        """Use them if --transcode says so, or else if they pay and fit. All ranks call this."""
        args, lengths = self.args, self.videos.records["end"] - self.videos.records["start"]
        read = args.epochs * args.clips_per_video * lengths.clip(max=args.clip_duration).sum()
        pays = read > 2 * lengths.sum() and not self.keeps_pictures
        if args.transcode or (pays and args.transcode is None):
            small = copies.Copies(self.videos, self.side, args)
            self.copies = small if small.make_room() or args.transcode else None
            log.info(f"training on {'small copies' if self.copies else 'the originals'}")
        return bool(self.copies)


def _even_places(count: int) -> list[float]:
    """From the start, 0, to the end, 1. A single place is the middle."""
    return np.linspace(0, 1, count).tolist() if count > 1 else [0.5]


def squares(frames: np.ndarray, count: int) -> Tensor:
    """[T, H, W, 3] -> [count, 3, T, side, side], along the long side."""
    clip = torch.from_numpy(frames).permute(3, 0, 1, 2)
    short, long = sorted(clip.shape[2:])
    axis = 2 if clip.shape[2] == long else 3
    starts = [int(place * (long - short)) for place in _even_places(count)]
    return torch.stack([clip.narrow(axis, start, short) for start in starts])


def sound_thumbnail(path: Path) -> np.ndarray:
    """[8, 8] log-mel values of the middle second, to tell whether two files sound alike."""
    start, end = sound.read_span(path)
    wave = sound.read_sound(path, max(start, (start + end - 1) / 2), samples=8000, rate=8000)
    return sound.log_mel(torch.tensor(wave[None]), 8000, 2048, 1024, n_mels=8)[0, 0].numpy()
