"""Video augmentation in two halves. A loader worker crops and draws the random numbers; the device
changes the colours of the whole batch. All frames of a clip are treated alike."""

from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from common.augment import random_box
from common.data.images import IMAGENET_MEAN, IMAGENET_STD


def _centre_crop(frames: np.ndarray, size: int) -> Tensor:
    """uint8 [T, H, W, 3] -> uint8 [3, T, size, size]"""
    top, left = (frames.shape[1] - size) // 2, (frames.shape[2] - size) // 2
    return torch.from_numpy(frames[:, top : top + size, left : left + size]).permute(3, 0, 1, 2)


def normalise(clips: Tensor) -> Tensor:
    """[B, 3, T, H, W] from 0 to 1 -> ImageNet's normalisation"""
    channels = zip(clips.unbind(1), IMAGENET_MEAN, IMAGENET_STD, strict=True)
    return torch.stack([(channel - mean) / std for channel, mean, std in channels], dim=1)


def _denormalise(clips: Tensor) -> Tensor:
    channels = zip(clips.unbind(1), IMAGENET_MEAN, IMAGENET_STD, strict=True)
    return torch.stack([channel * std + mean for channel, mean, std in channels], dim=1)


@dataclass
class ClipAugment:
    size: int
    crop_scale: list[float]  # the range of the crop's share of the area
    color: list[float]  # jitter of brightness, contrast, saturation and hue
    p_flip: float
    p_gray: float
    p_blur: float

    def crop(self, frames: np.ndarray, rng: np.random.Generator) -> Tensor:
        """A random resized crop, perhaps mirrored: uint8 [T, H, W, 3] -> [3, T, size, size]."""
        box = random_box((frames.shape[2], frames.shape[1]), self.crop_scale, rng)
        left, top, width, height, _ = box
        cut = torch.from_numpy(frames[:, top : top + height, left : left + width].copy())
        size = (self.size, self.size)
        clip = F.interpolate(cut.permute(0, 3, 1, 2), size, mode="bilinear", antialias=True)
        clip = clip.transpose(0, 1).contiguous()
        return clip.flip(-1) if rng.random() < self.p_flip else clip

    def draw(self, rng: np.random.Generator) -> np.ndarray:
        """For `recolour`: four jitter amounts, their order, grey or not, and a blur's sigma."""
        uniform = rng.random(7)
        amounts = (2 * uniform[:4] - 1) * self.color
        sigma = 0.1 + 1.9 * uniform[6] if uniform[5] < self.p_blur else 0
        return np.array([*amounts, *rng.permutation(4), uniform[4] < self.p_gray, sigma], "f4")

    def recolour(self, clips: Tensor, draws: Tensor) -> Tensor:
        """uint8 [B, 3, T, H, W] and draws [B, 10] -> floats from 0 to 1"""
        x = clips / 255
        if any(self.color):
            x = _jitter(x, draws[:, :4], draws[:, 4:8])
        if self.p_gray:
            x = x.lerp(_grey(x), draws[:, 8].view(-1, 1, 1, 1, 1))
        if self.p_blur:
            x = _blur(x, draws[:, 9], radius=max(1, self.size // 20))
        return x


def _grey(x: Tensor) -> Tensor:
    return (0.2989 * x[:, :1]).add_(x[:, 1:2], alpha=0.587).add_(x[:, 2:], alpha=0.114)


def _jitter(x: Tensor, amounts: Tensor, order: Tensor) -> Tensor:
    """Each clip has its own order. Brightness, contrast and saturation are one formula, a blend
    with black, mean grey or grey, so three blends either side of the hue shift cover all orders."""
    amounts = amounts[..., None, None, None, None]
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
    red, green, blue = x.split(1, dim=1)
    value = x.amax(1, keepdim=True)
    chroma = value - x.amin(1, keepdim=True)
    sixths = torch.where(value == green, blue - red + 2 * chroma, red - green + 4 * chroma)
    sixths = torch.where(value == red, green - blue, sixths) / chroma.clamp(min=1e-8) + 6 * turns
    k = torch.cat([sixths + 5, sixths + 3, sixths + 1], dim=1).remainder_(6)
    return value - chroma * torch.minimum(k, 4 - k).clamp_(0, 1)


def _blur(x: Tensor, sigmas: Tensor, radius: int) -> Tensor:
    """A Gaussian with reflected edges, as one [size, size] matrix a clip. Sigma 0 is no blur."""
    last = x.shape[-1] - 1
    offsets = torch.arange(-radius, radius + 1, device=x.device)
    kernels = (-0.5 * (offsets / sigmas[:, None].clamp(min=1e-3)) ** 2).softmax(1)
    pixels = torch.arange(last + 1, device=x.device)
    sources = last - (last - (pixels[:, None] + offsets).abs()).abs()
    matrices = torch.einsum("bk,iks->bis", kernels, (sources[..., None] == pixels).float())
    return torch.einsum("bih,bcthw,bjw->bctij", matrices, x, matrices)
