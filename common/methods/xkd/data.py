"""Aligned clips of picture and sound: their flags and sizes, and cutting them from videos."""

import functools
import math
from argparse import Namespace
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from common import flags
from common.cache import cache_folder
from common.cli import Parser
from common.data import audio, splits, video
from common.data.demo import demo_folder
from common.data.images import IMAGENET_MEAN, IMAGENET_STD
from common.data.video_index import Videos
from common.errors import UserError
from common.loader import Batch, EvalLoader
from common.methods.xkd.copies import Copies
from common.methods.xkd.demo import write_sounding_digits
from common.methods.xkd.sound import read_clip
from common.methods.xkd.splits import read_splits
from common.report import animation, side_by_side

MODALITIES = ("video", "audio")
Pair = dict[str, Tensor]  # one tensor for each modality
Prepare = Callable[[Tensor, Namespace], Tensor]  # the script's `backbone_input`
_MEMORY = 2**28  # bytes; a smaller set of short videos is decoded once, and kept


def add_data_flags(parser: Parser) -> None:
    size, count = flags.positive_int, flags.non_negative_int
    positive, switch = flags.positive_float, flags.boolean
    add = parser.group("data", modes=["train", "eval"])
    add("--data_dir", None, "videos with sound, or the files to fine-tune on", type=flags.path)
    add("--val_share", 0.02, "share of the videos held out if there is no val/", type=flags.share)
    add("--class_folders", True, "subfolders are classes, for evaluation only", type=switch)
    add("--eval_clips", 4096, "most clips to score, and to fit probes on; 0 is all", type=count)
    add("--transcode", False, "read from small copies, made in the first epoch", type=switch)
    splits.add_flags(parser)
    add = parser.group("data", modes=["train"])
    add("--clips_per_video", 1, "clips of each video an epoch; raise it for long videos", type=size)
    add("--shuffle_pairs", False, "a control: train with another video's sound", type=switch)
    add = parser.group("machine", kind="machine")
    cache = "folder for the video index and the small copies; by default below ~/.cache"
    add("--cache_dir", None, cache, type=flags.path)

    add = parser.group("clips")
    add("--clip_duration", 4.0, "seconds of video", type=positive)
    add("--video_fps", 8.0, "frames taken a second", type=positive)
    add("--crop_size", 112, "short side of the frames, and side of the global view", type=size)
    add("--audio_clip_duration", None, "seconds of sound, if not --clip_duration", type=positive)
    add("--audio_fps", 16000, "sample rate of the sound", type=size)
    add("--n_fft", 1024, "spectrogram window, in samples", type=size)
    add("--hop_length", 143, "spectrogram step, in samples", type=size)
    add("--n_mels", 80, "spectrogram bands", type=size)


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
        self.tokens = {  # the patches of a global view
            modality: math.prod(self.global_view[modality]) // math.prod(self.patch[modality])
            for modality in MODALITIES
        }
        self.visible = {  # how many of those are not masked
            "video": round(self.tokens["video"] * (1 - args.video_mask_ratio)),
            "audio": round(self.tokens["audio"] * (1 - args.audio_mask_ratio)),
        }

    def check(self, has_local: bool) -> None:
        """Refuse a view that does not divide into patches."""
        video_flags = "--clip_duration, --video_fps, --crop_size or --vid_patch_*"
        audio_flags = "--clip_duration, --hop_length, --n_mels or --spec_patch_*"
        views = [(self.global_view, "video", video_flags), (self.global_view, "audio", audio_flags)]
        if has_local:
            views.append((self.local_view, "video", "--video_temporal_ratio or --spatial_ratio"))
            views.append((self.local_view, "audio", "--audio_temporal_ratio"))
        for view, modality, remedy in views:
            sizes, patch = view[modality], self.patch[modality]
            if any(size % length or not size for size, length in zip(sizes, patch, strict=True)):
                problem = f"the {modality} view {sizes} does not divide into patches of {patch}"
                raise UserError(f"{problem}: change {remedy}")


class ClipReader:
    """Cuts aligned clips from `videos`: `frames` pictures at `fps`, and `samples` of sound.

    With `--transcode` they come from small copies, each made when its video is first read.
    With 0 `samples`, files need no sound.
    """

    def __init__(self, videos: Videos, frames: int, samples: int, args: Namespace) -> None:
        self.videos = videos
        self.frames, self.side, self.fps = frames, args.crop_size, args.video_fps
        self.samples, self.rate = samples, args.audio_fps
        self.copies = None
        if args.transcode:
            folder = cache_folder("videos", args.cache_dir) / "copies"
            self.copies = Copies(videos, folder, self.side, self.fps, self.rate, samples > 0)

        # A small set is kept in memory, as {file: (frame times, frames, wave)}.
        records = videos.records
        pixels = records["frames"].sum() * 2 * self.side**2  # allowing for wide pictures
        seconds = (records["end"] - records["start"]).sum()
        decoded_bytes = 3 * pixels + 4 * self.rate * seconds
        is_small = decoded_bytes < _MEMORY and records["frames"].max(initial=0) < 1000
        self.kept: dict[Path, tuple[np.ndarray, ...]] | None = {} if is_small else None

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
            if copy := self.copies.find(index):
                path, start = copy, 0
        times = start + (video_at + np.arange(self.frames) / self.fps + 1e-6) % period

        if self.kept is None:
            return self._decode(path, times, start + sound_at, self.samples)
        if path not in self.kept:
            shown = video.frame_times(path)
            length = math.ceil(span * self.rate) + self.samples
            self.kept[path] = shown, *self._decode(path, shown, start, length)
        shown, pictures, wave = self.kept[path]
        first = round(sound_at * self.rate)
        return pictures[video.on_screen(shown, times)], wave[first : first + self.samples]

    def _decode(
        self, path: Path, times: np.ndarray, sound_start: float, samples: int
    ) -> tuple[np.ndarray, np.ndarray]:
        if not self.samples:
            return video.read_frames(path, times, self.side), np.zeros(samples, np.float32)
        return read_clip(path, times, self.side, sound_start, samples, self.rate)


def spectrograms(waves: Tensor, args: Namespace) -> Tensor:
    """[B, samples] -> normalised log-mel values [B, 1, mel, time]"""
    return audio.log_mel(waves, args.audio_fps, args.n_fft, args.hop_length, args.n_mels)


def squares(clips: np.ndarray, places: Sequence[float]) -> Tensor:
    """[clips, T, H, W, 3] -> [clips * places, 3, T, side, side]. A place is from 0, at one end of
    the long side, to 1."""
    height, width = clips.shape[2:4]
    side = min(height, width)
    crops = []
    for place in places:
        top, left = int(place * (height - side)), int(place * (width - side))
        crops.append(clips[:, :, top : top + side, left : left + side])
    return torch.from_numpy(np.stack(crops, 1)).flatten(0, 1).permute(0, 4, 1, 2, 3).contiguous()


class PlainClips:
    """The middle clip of each video, centre-cropped. `groups` of the videos are independent."""

    def __init__(self, videos: Videos, groups: int, prepare: Prepare, args: Namespace) -> None:
        shapes = Shapes(args)
        self.videos, self.groups = videos, groups
        self.prepare = prepare
        self.args = args
        self.reader = ClipReader(videos, shapes.frames, shapes.samples, args)

    @functools.cached_property
    def loader(self) -> EvalLoader:
        """One for the whole run, so that a bad file is named once."""
        return EvalLoader(self, self.args)

    def __len__(self) -> int:
        return len(self.videos)

    def load(self, index: int, rng: np.random.Generator | None = None) -> dict[str, Any]:
        frames, wave = self.reader.read(index, 0.5)
        crop = squares(frames[None], [0.5])[0]  # uint8 [3, T, H, W]
        return {"video": crop, "audio": wave, "label": self.videos.records["label"][index]}

    def inputs(self, batch: Batch) -> Pair:
        return {modality: self.prepare(batch[modality], self.args) for modality in MODALITIES}


class TrainingData(NamedTuple):
    train: Videos
    val: PlainClips
    test: PlainClips  # perhaps of no videos
    known: PlainClips | None  # clips to fit the probes on, if there are classes
    seen: dict[str, Any]

    def describe(self) -> dict[str, Any]:
        """For `Run(data=...)`."""
        scored = self.val.videos.describe("validation") | self.test.videos.describe("test")
        return self.train.describe("training") | scored


def read_training_data(args: Namespace, prepare: Prepare) -> TrainingData:
    def clips(videos: Videos) -> PlainClips:
        chosen = videos.at_most(args.eval_clips)
        groups = set(split.keys[np.isin(split.hashes, chosen.hashes)])
        return PlainClips(chosen, len(groups), prepare, args)

    root = args.data_dir or demo_folder("clips-2", write_sounding_digits, "--data_dir VIDEOS")
    train, val, test, split = read_splits(root, args)
    known = clips(train)
    has_classes = len(set(known.videos.records["label"])) > 1
    return TrainingData(
        train, clips(val), clips(test), known if has_classes else None, split.seen()
    )


def as_picture(inputs: Sequence[Tensor]) -> Image.Image | list[Image.Image]:
    """Normalised clips [1, 3, T, H, W] as an animation, or spectrograms as one image."""
    x = torch.cat(list(inputs))
    if x.ndim == 5:
        mean, std = x.new_tensor([IMAGENET_MEAN, IMAGENET_STD]).view(2, 3, 1, 1)
        return animation(x.transpose(1, 2) * std + mean)
    low, high = x[0].min(), x[0].max()
    x = x.flip(2).expand(-1, 3, -1, -1)  # grey, with the lowest band at the bottom
    return side_by_side((x - low) / (high - low + 1e-6), 128)
