"""Augmentation in two halves. A loader worker crops frames and draws the random numbers. The device
changes colours, alike for all frames of a clip, and crops spectrograms, for the whole batch."""

from argparse import Namespace

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from common.augment import random_box


class ClipAugment:
    """Follows the flags of the "global" `view` or of the "local" one."""

    def __init__(self, args: Namespace, view: str, size: int) -> None:
        self.size = size
        names = ["crop_scale", "color", "p_flip", "p_gray", "p_blur"]
        values = [getattr(args, f"{view}_{name}") for name in names]
        self.crop_scale, self.color, self.p_flip, self.p_gray, self.p_blur = values

    def crop(self, frames: np.ndarray, rng: np.random.Generator) -> Tensor:
        """A random resized crop, perhaps mirrored: uint8 [T, H, W, 3] -> [3, T, size, size]."""
        box = random_box((frames.shape[2], frames.shape[1]), self.crop_scale, rng)
        left, top, width, height, _ = box
        cut = torch.from_numpy(frames[:, top : top + height, left : left + width].copy())
        cut = cut.permute(0, 3, 1, 2)  # [T, 3, height, width]
        clip = F.interpolate(cut, (self.size, self.size), mode="bilinear", antialias=True)
        clip = clip.transpose(0, 1).contiguous()  # [3, T, size, size]
        return clip.flip(-1) if rng.random() < self.p_flip else clip

    def draw(self, rng: np.random.Generator) -> np.ndarray:
        """For `recolour`: four jitter amounts, their order, grey or not, and a blur's sigma."""
        uniform = rng.random(7)
        amounts = (2 * uniform[:4] - 1) * self.color
        order = rng.permutation(4)
        is_grey = uniform[4] < self.p_gray
        sigma = 0.1 + 1.9 * uniform[6] if uniform[5] < self.p_blur else 0
        return np.array([*amounts, *order, is_grey, sigma], "f4")

    def recolour(self, clips: Tensor, draws: Tensor) -> Tensor:
        """uint8 [B, 3, T, H, W] and draws [B, 10] -> floats from 0 to 1"""
        x = clips / 255
        if any(self.color):
            x = _jitter(x, amounts=draws[:, :4], order=draws[:, 4:8])
        if self.p_gray:
            is_grey = draws[:, 8].view(-1, 1, 1, 1, 1)
            x = x.lerp(_grey(x), is_grey)
        if self.p_blur:
            x = _blur(x, sigmas=draws[:, 9], radius=max(1, self.size // 20))
        return x


def _grey(x: Tensor) -> Tensor:
    return (0.2989 * x[:, :1]).add_(x[:, 1:2], alpha=0.587).add_(x[:, 2:], alpha=0.114)


def _jitter(x: Tensor, amounts: Tensor, order: Tensor) -> Tensor:
    """Each clip has its own order. Brightness, contrast and saturation are one formula, a blend
    with black, mean grey or grey, so three blends either side of the hue shift cover all orders."""
    amounts = amounts[..., None, None, None, None]
    # How many steps after the hue shift each jitter comes, from -3 to 3.
    after_hue = (order - order[:, 3:])[..., None, None, None, None]
    for slot in range(-3, 4):
        if slot == 0:
            x = _shift_hue(x, amounts[:, 3])
            continue
        brightness, contrast, saturation, _ = (amounts * (after_hue == slot)).unbind(1)
        grey = _grey(x)
        offset = saturation * grey + contrast * grey.mean((3, 4), keepdim=True)
        x = (x * (1 + brightness + contrast + saturation)).sub_(offset).clamp_(0, 1)
    return x


def _shift_hue(x: Tensor, turns: Tensor) -> Tensor:
    """Turn the hue as HSV defines it. One turn is the full colour circle."""
    red, green, blue = x.split(1, dim=1)
    value = x.amax(1, keepdim=True)
    chroma = value - x.amin(1, keepdim=True)
    hue = torch.where(value == green, blue - red + 2 * chroma, red - green + 4 * chroma)
    hue = torch.where(value == red, green - blue, hue)
    sixths = hue / chroma.clamp(min=1e-8) + 6 * turns  # the new hue, in sixths of a turn
    k = torch.cat([sixths + 5, sixths + 3, sixths + 1], dim=1).remainder_(6)
    return value - chroma * torch.minimum(k, 4 - k).clamp_(0, 1)


def _blur(x: Tensor, sigmas: Tensor, radius: int) -> Tensor:
    """A Gaussian with reflected edges. Sigma 0 is no blur."""
    offsets = torch.arange(-radius, radius + 1, device=x.device)
    kernels = (-0.5 * (offsets / sigmas[:, None].clamp(min=1e-3)) ** 2).softmax(1)  # [B, taps]
    planes = x.flatten(1, 2).transpose(0, 1)  # [3 * T, B, H, W], so each clip is a channel
    planes = F.pad(planes, [radius] * 4, "reflect")
    for shaped in (kernels[:, None, :, None], kernels[:, None, None, :]):
        planes = F.conv2d(planes, shaped, groups=len(x))
    return planes.transpose(0, 1).unflatten(1, (3, -1))


def draw_spectrogram_masks(rng: np.random.Generator, shape: tuple, most: list) -> np.ndarray:
    """bool [1, mel, time]: two stripes of bands and two of steps (Park et al. 2019)."""
    masked = np.zeros(shape, bool)
    for lines, limit in zip((masked, masked.T), most, strict=True):
        for width in rng.integers(min(limit, len(lines)) + 1, size=2):
            lines[rng.integers(len(lines) - width + 1) :][:width] = True
    return masked[None]


def draw_spectrogram_box(rng: np.random.Generator, shape: tuple, args: Namespace) -> np.ndarray:
    """A random box on a zero canvas that has the spectrogram at its centre.

    The result is [[top, height], [left, width]], counted from the spectrogram's own corner.
    """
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
