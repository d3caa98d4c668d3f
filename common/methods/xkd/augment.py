"""Augmentation in two halves. A loader worker crops frames and draws the random numbers. The device
changes colours, alike for all frames of a clip, and crops spectrograms, for the whole batch."""

from argparse import Namespace

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from common.augment import blur, draw_colours, greyscale_, jitter_, random_box


class ClipAugment:
    """Follows the flags of the "global" `view` or of the "local" one."""

    def __init__(self, args: Namespace, view: str, size: int) -> None:
        self.size = size
        names = ["crop_scale", "color", "p_flip", "p_gray", "p_blur"]
        values = [getattr(args, f"{view}_{name}") for name in names]
        self.crop_scale, self.color, self.p_flip, self.p_gray, self.p_blur = values

    def crop(self, frames: np.ndarray, rng: np.random.Generator) -> tuple[Tensor, np.ndarray]:
        """A random resized crop, perhaps mirrored: uint8 [T, H, W, 3] -> [3, T, size, size]. Also
        the random numbers for `recolour`."""
        box = random_box((frames.shape[2], frames.shape[1]), self.crop_scale, rng)
        box = box._replace(flipped=rng.random() < self.p_flip)
        clip = box.view(frames, self.size).transpose(0, 1)  # stacking a batch copies it anyway
        return clip, draw_colours(rng, self.color, self.p_gray, self.p_blur)

    def recolour(self, clips: Tensor, draws: Tensor) -> Tensor:
        """uint8 [B, 3, T, H, W] and draws [B, 10] -> floats from 0 to 1"""
        x = clips / 255
        if any(self.color):
            jitter_(x, draws)
        if self.p_gray:
            greyscale_(x, draws)
        if self.p_blur:
            x = blur(x, draws, radius=max(1, self.size // 20))
        return x


def draw_masks(rng: np.random.Generator, shape: tuple, most: list) -> np.ndarray:
    """bool [1, mel, time]: two stripes of bands and two of steps (Park et al. 2019)."""
    masked = np.zeros(shape, bool)
    for lines, limit in zip((masked, masked.T), most, strict=True):
        for width in rng.integers(min(limit, len(lines)) + 1, size=2):
            lines[rng.integers(len(lines) - width + 1) :][:width] = True
    return masked[None]


def draw_box(rng: np.random.Generator, shape: tuple, args: Namespace) -> np.ndarray:
    """[[top, height], [left, width]] of a random box, counted from the spectrogram's own corner.
    It lies on a zero canvas that has the spectrogram at its centre."""
    box = []
    scales = args.freq_scale, args.time_scale
    for size, stretch, (low, high) in zip(shape, args.virtual_crop_scale, scales, strict=True):
        canvas = int(size * stretch)
        length = min(max(int(size * rng.uniform(low, high)), 1), canvas)
        box.append([rng.integers(canvas - length + 1) - (canvas - size) // 2, length])
    return np.array(box)


def crop_spectrograms(spectrograms: Tensor, boxes: Tensor) -> Tensor:
    """Cut each [1, mel, time] spectrogram to its own box, and resize that to [mel, time]."""
    rows = _bicubic_weights(boxes[:, 0], spectrograms.shape[2])
    columns = _bicubic_weights(boxes[:, 1], spectrograms.shape[3])
    return rows[:, None] @ spectrograms @ columns.mT[:, None]


def _bicubic_weights(spans: Tensor, size: int) -> Tensor:
    """PyTorch's bicubic resize (align_corners=True) of each span, as matrices [B, size, size]."""
    first, last = spans[:, 0, None, None], spans[:, 1, None, None] - 1
    position = torch.linspace(0, 1, size, device=spans.device)[:, None] * last
    taps = position.floor() + torch.arange(-1, 3, device=spans.device)
    d = (position - taps).abs()
    weights = torch.where(d <= 1, (1.25 * d - 2.25) * d * d + 1, -0.75 * (d - 1) * (d - 2) ** 2)
    source = first + torch.minimum(F.relu(taps.long()), last)
    on_canvas = (source < 0) | (source >= size)
    matrices = weights.new_zeros(len(spans), size, size)
    return matrices.scatter_add(2, source.clamp(0, size - 1), weights.masked_fill(on_canvas, 0))
