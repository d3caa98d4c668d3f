"""Aligned clips of picture and sound: their flags and sizes, and cutting them from videos."""

import functools
import math
from argparse import Namespace
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from common import distributed, flags
from common.cli import Parser
from common.data import audio, video
from common.data.demo import demo_folder
from common.data.files import cache_folder, digest
from common.data.video_index import Videos, file_stamp
from common.errors import UserError
from common.loader import Batch, EvalLoader
from common.methods.xkd import augment as clip_augment
from common.methods.xkd.demo import write_sounding_digits
from common.methods.xkd.splits import _read_splits
from common.report import animation, side_by_side

MODALITIES = ("video", "audio")
Pair = dict[str, Tensor]  # one tensor for each modality
_MEMORY = 2**28  # bytes; a smaller set of short videos is decoded once, and kept


def add_data_flags(parser: Parser) -> None:
    whole, count, positive = flags.positive_int, flags.non_negative_int, flags.positive_float
    share, switch = flags.share, flags.boolean
    add = parser.group("data", modes=["train", "eval"])
    add("--data_dir", None, "videos with sound, perhaps in train/ and val/", type=flags.path)
    add("--val_share", 0.02, "held out if there is no val/", type=share)
    add("--class_folders", True, "subfolders are classes, for evaluation only", type=switch)
    add("--eval_clips", 4096, "most clips to score, and to fit probes on; 0 is all", type=count)
    add("--transcode", False, "read from small copies, made in the first epoch", type=switch)
    add = parser.group("data", modes=["train"])
    add("--clips_per_video", 1, "clips an epoch; raise it for long videos", type=whole)
    add("--shuffle_pairs", False, "a control: train with another video's sound", type=switch)
    add = parser.group("machine", kind="machine")
    add("--cache_dir", None, "for the index and copies; else below ~/.cache", type=flags.path)

    add = parser.group("clips")
    add("--clip_duration", 4.0, "seconds of video", type=positive)
    add("--video_fps", 8.0, "frames taken a second", type=positive)
    add("--crop_size", 112, "the frames' short side, and the global view's", type=whole)
    add("--audio_clip_duration", None, "seconds of sound; by default, as of video", type=positive)
    add("--audio_fps", 16000, "sample rate", type=whole)
    add("--n_fft", 1024, "spectrogram window, in samples", type=whole)
    add("--hop_length", 143, "spectrogram step, in samples", type=whole)
    add("--n_mels", 80, "spectrogram bands", type=whole)


class Shapes:
    """The sizes that follow from the flags: (T, H, W) for video, and (mel, time) for audio."""

    def __init__(self, args: Namespace) -> None:
        frames, side = round(args.clip_duration * args.video_fps), args.crop_size
        local_side = int(side / args.spatial_ratio)
        self.samples = round((args.audio_clip_duration or args.clip_duration) * args.audio_fps)
        self.local_samples = round(self.samples / args.audio_temporal_ratio)
        self.whole: dict[str, tuple[int, ...]] = {
            "video": (frames, side, side),
            "audio": (args.n_mels, 1 + self.samples // args.hop_length),
        }
        self.local: dict[str, tuple[int, ...]] = {
            "video": (round(frames / args.video_temporal_ratio), local_side, local_side),
            "audio": (args.n_mels, 1 + self.local_samples // args.hop_length),
        }
        self.patch = {
            "video": (args.vid_patch_temporal, *args.vid_patch_spatial),
            "audio": tuple(args.spec_patch_spatial),
        }
        self.tokens = {m: math.prod(self.whole[m]) // math.prod(self.patch[m]) for m in MODALITIES}
        self.visible = {
            m: round(self.tokens[m] * (1 - getattr(args, f"{m}_mask_ratio"))) for m in MODALITIES
        }

    def check(self, has_local: bool) -> None:
        views = {
            ("video", "--clip_duration, --video_fps, --crop_size or --vid_patch_*"): self.whole,
            ("audio", "--clip_duration, --hop_length, --n_mels or --spec_patch_*"): self.whole,
        }
        if has_local:
            views["video", "--video_temporal_ratio or --spatial_ratio"] = self.local
            views["audio", "--audio_temporal_ratio"] = self.local
        for (m, remedy), sizes in views.items():
            if any(size % p or not size for size, p in zip(sizes[m], self.patch[m], strict=True)):
                raise UserError(
                    f"the {m} view {sizes[m]} does not divide into patches of {self.patch[m]}: "
                    f"change {remedy}"
                )


class ClipReader:
    """Cuts aligned clips from `videos`: `frames` pictures at `fps`, and `samples` of sound.

    With `--transcode` they come from small copies, each made when its video is first read.
    Without `sound`, files need none, and the clips are silent.
    """

    def __init__(
        self, videos: Videos, frames: int, samples: int, args: Namespace, sound: bool = True
    ) -> None:
        self.videos, self.frames, self.samples, self.sound = videos, frames, samples, sound
        self.side, self.fps, self.rate = args.crop_size, args.video_fps, args.audio_fps
        self.copies = cache_folder("videos", args.cache_dir) / "copies" if args.transcode else None
        records = videos.records
        pixels = records["frames"].sum() * 2 * self.side**2  # allowing for wide pictures
        size = 3 * pixels + 4 * self.rate * (records["end"] - records["start"]).sum()
        is_small = size < _MEMORY and records["frames"].max() < 1000
        self.kept: dict[int, tuple[np.ndarray, ...]] | None = {} if is_small else None

    def read(self, index: int, place: float, inner: float = 0.5) -> tuple[np.ndarray, np.ndarray]:
        """uint8 [frames, H, W, 3] and float32 [samples]. A short video loops, in silence.

        `place`, from 0 to 1, puts the clip in the video, and `inner` puts the shorter of picture
        and sound in the longer.
        """
        start, end, video_end, *_ = self.videos.records[index].item()
        durations = self.frames / self.fps, self.samples / self.rate
        span, longest = end - start, max(durations)
        offset = place * max(span - longest, 0)
        video_at, sound_at = (offset + inner * max(min(span, longest) - d, 0) for d in durations)
        path, period = self.videos.paths[index], video_end - start
        if self.copies:  # a copy has only every 1 / fps seconds' picture, so start on one of them
            early = video_at % (1 / self.fps)
            video_at, sound_at = video_at - early, max(sound_at - early, 0)
            path, start = self._copy(path, start, period), 0
        times = start + (video_at + np.arange(self.frames) / self.fps + 1e-6) % period

        if not self.sound:
            return video.read_frames(path, times, self.side), np.zeros(self.samples, np.float32)
        if self.kept is None:
            return video.read_clip(
                path, times, self.side, start + sound_at, self.samples, self.rate
            )
        if index not in self.kept:
            shown = video.frame_times(path)
            length = math.ceil(span * self.rate) + self.samples
            whole = video.read_clip(path, shown, self.side, start, length, self.rate)
            self.kept[index] = shown, *whole
        shown, pictures, wave = self.kept[index]
        first = round(sound_at * self.rate)
        return pictures[video.on_screen(shown, times)], wave[first : first + self.samples]

    def _copy(self, path: Path, start: float, duration: float) -> Path:
        assert self.copies
        name = digest([file_stamp(path), self.side, self.fps, self.rate])
        copy = self.copies / name[:2] / f"{name}.mp4"
        if copy.exists():
            return copy

        def pictures() -> Iterator[np.ndarray]:  # in pieces, since a video may last for hours
            times = start + np.arange(math.ceil(duration * self.fps)) / self.fps
            for first in range(0, len(times), 512):
                yield from video.read_frames(path, times[first : first + 512], self.side)

        length, piece = math.ceil(duration * self.rate), 60 * self.rate
        sound = [
            video.read_sound(path, start + at / self.rate, min(piece, length - at), self.rate)
            for at in range(0, length, piece)
        ]
        options: dict[str, Any] = {"keyframe_every": 16, "sound_codec": "flac"}
        video.write_video(copy, pictures(), self.fps, np.concatenate(sound), self.rate, **options)
        return copy


def spectrograms(waves: Tensor, args: Namespace) -> Tensor:
    return audio.log_mel(waves, args.audio_fps, args.n_fft, args.hop_length, args.n_mels)


class PlainClips:
    """Evenly spaced clips of each video, centre-cropped. One clip is the middle one."""

    def __init__(self, videos: Videos, args: Namespace, clips: int = 1, sound: bool = True) -> None:
        shapes = Shapes(args)
        self.videos, self.args = videos, args
        self.reader = ClipReader(videos, shapes.whole["video"][0], shapes.samples, args, sound)
        self.places = np.linspace(0, 1, clips) if clips > 1 else [0.5]

    @functools.cached_property
    def loader(self) -> EvalLoader:
        """One for the whole run, so that a bad file is named once."""
        return EvalLoader(self, self.args)

    def __len__(self) -> int:
        return len(self.videos)

    def load(self, index: int, rng: np.random.Generator | None = None) -> dict[str, Any]:
        clips = [self.reader.read(index, place) for place in self.places]
        crops = [clip_augment._centre_crop(frames, self.args.crop_size) for frames, _ in clips]
        return {
            "video": torch.stack(crops),
            "audio": torch.from_numpy(np.stack([wave for _, wave in clips])),
            "label": self.videos.records["label"][index],
        }

    def inputs(self, batch: Batch) -> Pair:
        """[videos * clips, ...] for each backbone, from a batch or from one sample."""
        pixels = batch["video"].to(distributed.device()).flatten(0, -5) / 255
        waves = batch["audio"].to(distributed.device()).flatten(0, -2)
        return {"video": clip_augment.normalise(pixels), "audio": spectrograms(waves, self.args)}


def read_training_data(args: Namespace) -> tuple[Videos, PlainClips, PlainClips | None]:
    """Training videos, validation clips, and, if there are classes, clips to fit probes on."""
    root = args.data_dir or demo_folder("clips-2", write_sounding_digits, "--data_dir VIDEOS")
    train, val = _read_splits(root, args)
    some = train.at_most(args.eval_clips)
    known = PlainClips(some, args) if len(set(some.records["label"])) > 1 else None
    return train, PlainClips(val.at_most(args.eval_clips), args), known


def as_picture(inputs: Sequence[Tensor]) -> Image.Image | list[Image.Image]:
    """Normalised clips [1, 3, T, H, W] as an animation, or spectrograms as one image."""
    x = torch.cat(list(inputs))
    if x.ndim == 5:
        return animation(clip_augment._denormalise(x).transpose(1, 2))
    low, high = x[0].min(), x[0].max()
    return side_by_side((x.flip(2).expand(-1, 3, -1, -1) - low) / (high - low + 1e-6), 128)
