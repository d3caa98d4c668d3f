"""Comparing pictures by a frozen backbone's features: the VQGAN's perceptual loss, and KID."""

import functools
from argparse import Namespace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from common import distributed
from common.backbones import load_backbone, name_or_path, nearest_size
from common.cli import Parser
from common.errors import refuse_if
from common.precision import full_precision

_KID_SIDE = 224
_FRAMES_A_PASS = 32


def add_kid_flag(parser: Parser) -> None:
    add = parser.group("sampling", kind="free", modes=["train", "eval"])
    backbone = "log val/kid on the features of this backbone, such as facebook/dinov2-small"
    add("--kid_backbone", None, f"{backbone}; none is off", type=_backbone_or_none)


def _backbone_or_none(text: str) -> str:
    return "" if text.lower() in ("", "none") else name_or_path(text)


class FrozenBackbone(nn.Module):
    """Takes images [B, 3, S, S] from 0 to 1, and scales them to about `side`. All ranks make it."""

    net: Any
    mean: Tensor
    std: Tensor

    def __init__(self, source: str, flag: str, side: int) -> None:
        super().__init__()
        with torch.random.fork_rng(devices=[]):  # a run's weights must not depend on this network
            self.side = nearest_size(source, flag, side)
            self.net, spec = load_backbone(source, True, flag, img_size=self.side, num_classes=0)
        self.register_buffer("mean", torch.tensor(spec["mean"])[:, None, None])
        self.register_buffer("std", torch.tensor(spec["std"])[:, None, None])
        self.requires_grad_(False).eval().to(distributed.device())

    def _inputs(self, images: Tensor) -> Tensor:
        if images.shape[-1] != self.side:
            images = F.interpolate(images, self.side, mode="bilinear", antialias=True)
        return (images - self.mean) / self.std

    def forward(self, images: Tensor) -> Tensor:
        """The pooled features [B, width]."""
        return self.net(self._inputs(images))

    def maps(self, images: Tensor) -> list[Tensor]:
        """Each stage's output [B, width, ...]. A model that does not tell them gives its last."""
        inputs = self._inputs(images)
        if hasattr(self.net, "forward_intermediates"):
            return self.net.forward_intermediates(inputs, intermediates_only=True)
        last = self.net.forward_features(inputs)
        return [last.mT if last.ndim == 3 else last]


def perceptual_loss(backbone: FrozenBackbone, reconstructed: Tensor, real: Tensor) -> Tensor:
    """For images from -1 to 1: the squared distance between unit-length features, averaged over
    places and stages: LPIPS (Zhang et al., arXiv:1801.03924) without its learned weights."""
    distances = []
    stages = zip(backbone.maps((reconstructed + 1) / 2), backbone.maps((real + 1) / 2), strict=True)
    for found, wanted in stages:
        difference = F.normalize(found.float(), eps=1e-6) - F.normalize(wanted.float(), eps=1e-6)
        distances.append(difference.square().sum(1).mean())
    return torch.stack(distances).mean()


def check_kid(args: Namespace, clips: int, side: str = "validation") -> None:
    """Fail before a run trains, if that many `clips` cannot be scored."""
    if args.kid_backbone:
        refuse_if(clips < 4, f"--kid_backbone needs 4 or more {side} clips, not {clips}")
        _kid_backbone(args.kid_backbone)


@functools.cache
def _kid_backbone(source: str) -> FrozenBackbone:
    """It is loaded once for all of a run's evaluations."""
    return FrozenBackbone(source, "--kid_backbone", _KID_SIDE)


@torch.no_grad()
def clip_features(backbone: FrozenBackbone, clips: Tensor) -> Tensor:
    """uint8 [B, T, 3, S, S] -> [B, 2 * width]: the mean of the frames' features, for a clip's
    looks, and the sum of their absolute changes from frame to frame, for its motion."""
    with full_precision(clips.device):
        parts = [backbone(part / 255) for part in clips.flatten(0, 1).split(_FRAMES_A_PASS)]
    frames = torch.cat(parts).unflatten(0, clips.shape[:2])  # [B, T, width]
    return torch.cat([frames.mean(1), frames.diff(dim=1).abs().sum(1)], 1)


def kid(real: Tensor, other: Tensor, paired: bool = False) -> float:
    """The kernel distance (Binkowski et al., arXiv:1801.01401) between two sets of features. It is
    unbiased, so it can be negative. If `paired`, row i of both comes from one clip or prefix."""

    def mean_kernel(x: Tensor, y: Tensor, skip_diagonal: bool) -> float:
        kernel = (x.double() @ y.double().T / x.shape[1] + 1) ** 3
        if skip_diagonal:
            kernel = kernel[~torch.eye(len(x), dtype=torch.bool, device=x.device)]
        return float(kernel.mean())

    within = mean_kernel(real, real, True) + mean_kernel(other, other, True)
    return within - 2 * mean_kernel(real, other, paired)


def kid_features(source: str, generated: Tensor, reconstructed: Tensor, real: Tensor) -> Tensor:
    """[B, 3, width], by the backbone `source`."""
    backbone = _kid_backbone(source)
    return torch.stack([clip_features(backbone, x) for x in (generated, reconstructed, real)], 1)


def kid_metrics(features: Tensor) -> dict[str, float]:
    """From those of all clips. `kid_real` sets every other real clip against the rest."""
    generated, reconstructed, real = features.unbind(1)
    return {
        "kid": kid(real, generated, paired=True),
        "kid_reconstructed": kid(real, reconstructed, paired=True),
        "kid_real": kid(real[::2], real[1::2]),
    }
