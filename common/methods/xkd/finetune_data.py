"""What fine-tuning trains on: one augmented clip of a file."""

from argparse import Namespace
from typing import Any

import numpy as np

from common.methods.xkd import augment
from common.methods.xkd.data import Shapes
from common.methods.xkd.labels import Labelled
from common.methods.xkd.media import reader_for


class TrainClips:
    """A clip from a random time. A worker crops frames, and draws the numbers for the rest."""

    def __init__(self, files: Labelled, args: Namespace) -> None:
        self._labels = files.labels
        self._args = args
        self._reader = reader_for(files.paths, files.videos, args)
        self._spectrogram = Shapes(args).global_view["audio"]
        self.augment = augment.ClipAugment.from_flags(args, "global", args.input_size)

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
