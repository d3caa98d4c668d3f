"""What fine-tuning cuts from a file: one augmented clip to train on, or several views to score."""

from argparse import Namespace
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from common.data.files import PathList
from common.data.video_index import Videos
from common.methods.xkd import augment
from common.methods.xkd.data import ClipReader, Shapes, even_places, open_videos
from common.methods.xkd.labels import Labelled
from common.methods.xkd.media import Sounds


class _Pictures:
    """Cuts clips with --input_size pixels on the short side. The index, `videos`, is optional."""

    def __init__(self, paths: PathList, videos: Videos | None, args: Namespace) -> None:
        self.paths = paths
        self.frames = Shapes(args).frames
        changes = {"crop_size": args.input_size, "transcode": args.transcode and bool(videos)}
        self.args = Namespace(**vars(args) | changes)
        self.reader = self._reader_of(videos) if videos else None

    def _reader_of(self, videos: Videos) -> ClipReader:
        return ClipReader(videos, self.frames, samples=0, args=self.args, sound=False)

    def read(self, index: int, places: Sequence[float]) -> np.ndarray:
        """uint8 [places, T, H, W, 3]"""
        reader = self.reader
        if reader is None:
            reader, index = self._reader_of(open_videos([self.paths[index]], need_sound=False)), 0
            reader.kept = None  # it is read only once
        return np.stack([reader.read(index, place)[0] for place in places])


def _reader(paths: PathList, videos: Videos | None, args: Namespace) -> _Pictures | Sounds:
    if args.modality == "video":
        return _Pictures(paths, videos, args)
    return Sounds(paths, Shapes(args).samples, args.audio_fps)


class TrainClips:
    """A clip from a random time. A worker crops frames, and draws the numbers for the rest."""

    def __init__(self, files: Labelled, args: Namespace) -> None:
        self._labels = files.labels
        self._args = args
        self._reader = _reader(files.paths, files.videos, args)
        self._spectrogram = Shapes(args).global_view["audio"]
        chances = args.global_p_flip, args.global_p_gray, args.global_p_blur
        self.augment = augment.ClipAugment(
            args.input_size, args.global_crop_scale, args.global_color, *chances
        )

    def __len__(self) -> int:
        return len(self._labels) * self._args.clips_per_video

    def load(self, index: int, rng: np.random.Generator) -> dict[str, Any]:
        args = self._args
        index %= len(self._labels)
        (clip,) = self._reader.read(index, [rng.random()])
        sample = {"label": self._labels[index]}
        if args.modality == "video":
            sample["clip"] = self.augment.crop(clip, rng)  # uint8 [3, T, H, W]
            sample["colour"] = self.augment.draw(rng)
        else:
            sample["clip"] = clip * rng.uniform(1 - args.global_vol, 1 + args.global_vol)
            scales = [args.freq_scale, args.time_scale]
            sample["box"] = augment.draw_spectrogram_box(
                rng, self._spectrogram, args.virtual_crop_scale, scales
            )
        return sample


class Views:
    """--test_clips evenly spaced clips of each file and, of video, --test_crops squares of each."""

    def __init__(self, paths: PathList, videos: Videos | None, args: Namespace) -> None:
        self.paths = paths
        self._args = args
        self._reader = _reader(paths, videos, args)
        self.count = args.test_clips * (args.test_crops if args.modality == "video" else 1)

    def __len__(self) -> int:
        return len(self.paths)

    def load(self, index: int, rng: np.random.Generator | None = None) -> dict[str, Any]:
        """Its "views" are uint8 [views, 3, T, H, W], or waveforms [views, samples]."""
        clips = torch.from_numpy(self._reader.read(index, even_places(self._args.test_clips)))
        if self._args.modality == "video":
            clips = _squares(clips.permute(0, 4, 1, 2, 3), self._args.test_crops)
        return {"views": clips}


def _squares(clips: Tensor, count: int) -> Tensor:
    """[clips, 3, T, H, W] -> [clips * count, 3, T, side, side], from end to end of the long side"""
    height, width = clips.shape[3:]
    side = min(height, width)
    squares = []
    for place in even_places(count):
        top, left = int(place * (height - side)), int(place * (width - side))
        squares.append(clips[..., top : top + side, left : left + side])
    return torch.stack(squares, dim=1).flatten(0, 1)
