"""Judging clips: by a frozen backbone's features, as in KID, and by eye in report.html."""

import functools
import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from common import distributed
from common.backbones import load_backbone, name_or_path, nearest_size
from common.precision import full_precision
from common.report import Picture, animation
from common.run import Run

_CHANCES = {"rel": 0.5, "vid": 0.5, "colour": 0.25, "direction": 0.25, "digit": 0.1}
_MSM_BASELINE = "predicting each code's frequency in training"


class FrozenBackbone(nn.Module):
    """Takes images [B, 3, S, S] from 0 to 1, and scales them to about `side`. All ranks make it."""

    is_rebuilt = True  # so checkpoints do not hold it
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


def kid_source(text: str) -> str:
    """The type of --kid_backbone."""
    return "" if text.lower() in ("", "none") else name_or_path(text)


@functools.cache
def kid_backbone(source: str) -> FrozenBackbone:
    """It is loaded once for all of a run's evaluations."""
    return FrozenBackbone(source, "--kid_backbone", 224)


@torch.no_grad()
def clip_features(backbone: FrozenBackbone, clips: Tensor) -> Tensor:
    """uint8 [B, T, 3, S, S] -> [B, 2 * width]: the mean of the frames' features, for a clip's
    looks, and the sum of their absolute changes from frame to frame, for its motion."""
    with full_precision(clips.device):
        parts = [backbone(part / 255) for part in clips.flatten(0, 1).split(32)]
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


def kid_metrics(features: Tensor) -> dict[str, float]:
    """From [clips, 3, width]. `kid_real` sets every other real clip against the rest."""
    generated, reconstructed, real = features.unbind(1)
    return {
        "kid": kid(real, generated, paired=True),
        "kid_reconstructed": kid(real, reconstructed, paired=True),
        "kid_real": kid(real[::2], real[1::2]),
    }


def log_scores(run: Run, metrics: dict[str, float]) -> None:
    """With their baselines. The untrained model has no score, so that it is never best.pt."""
    is_trained = run.eval_due
    run.draw_baseline("msm", metrics["msm_baseline"], _MSM_BASELINE)
    for name, chance in _CHANCES.items():
        if f"{name}_acc" in metrics:
            run.draw_baseline(f"{name}_acc", chance, "chance")
    if "kid" in metrics:
        run.draw_baseline("kid", metrics["kid_real"], "real against real")
    run.log_eval(metrics, score=-metrics["msm"] if is_trained else None)
    if is_trained and (run.args.ar or run.args.beta_msm):
        msm, baseline = metrics["msm"], metrics["msm_baseline"]
        run.compare("msm", msm, baseline, _MSM_BASELINE, lower_is_better=True)


def page_title(run: Run) -> str:
    """A section replaces an earlier one of the same title, so a run keeps at most ten."""
    return f"Samples by {10 * math.ceil(10 * (run.step + 1) / run.args.iters)}% of the run"


def show_clips(run: Run, captions: list[str], columns: dict[str, Tensor]) -> None:
    """`columns` maps a title to uint8 [B, clips side by side, frames, 3, S, S]."""
    pictures = []
    for number, caption in enumerate(captions):
        for title, clips in columns.items():
            text = f"{caption}\n{title}; step {run.step + 1}"
            pictures.append(Picture(animation(clips[number]), text))
    run.show(page_title(run), pictures)


def pass_by_pass(vqgan: Any, history: list[Tensor], frames: int) -> Tensor:
    """A column that plays each frame's passes of mask-predict, with masked tokens in red."""
    states = torch.stack(history, 2).unflatten(3, (frames, -1))  # [2, B, passes, T, n]
    tokens, masked = states.transpose(2, 3)  # each [B, T, passes, n]
    red, others = vqgan.decode(tokens).tensor_split([1], -3)
    marked = masked.bool().unflatten(-1, (1, red.shape[-1] // vqgan.stride, -1))
    marked = marked.repeat_interleave(vqgan.stride, -1).repeat_interleave(vqgan.stride, -2)
    return torch.cat([torch.where(marked, red // 2 + 128, red), others], -3)
