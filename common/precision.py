"""How a model is run: in mixed precision, with recomputed activations, or for evaluation."""

import functools
from argparse import Namespace
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from common import distributed

_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}
_TINY_WIDTH = 256  # in a tiny model, each layer has fewer inputs or fewer outputs than this


def chosen(args: Namespace) -> str:
    """--precision, where auto is this device's fastest. A resumed run keeps its own if it can."""
    if args.precision != "auto":
        return args.precision
    if distributed.device().type == "cpu":
        usable = ["bf16", "fp32"] if _cpu_has_bf16() else ["fp32"]
    else:
        has_bf16 = torch.cuda.is_bf16_supported(including_emulation=False)
        usable = ["bf16", "fp16"] if has_bf16 else ["fp16"]
    before = getattr(args, "resumed_precision", None)
    return before if before in usable else usable[0]


def chosen_for(model: nn.Module, args: Namespace) -> str:
    """As `chosen`. But on a CPU, auto leaves a model in fp32 if it is tiny, and so faster that
    way, or if its `needs_fp32` is true."""
    precision = chosen(args)
    if args.precision != "auto" or precision == "fp32" or distributed.device().type != "cpu":
        return precision
    widths = (min(weight.shape[:2]) for weight in model.parameters() if weight.ndim > 1)
    is_tiny = max(widths, default=0) < _TINY_WIDTH
    return "fp32" if is_tiny or getattr(model, "needs_fp32", False) else precision


def _cpu_has_bf16() -> bool:
    """It has the instructions, and oneDNN may use them. Emulated, bf16 is far slower than fp32."""
    return torch.cpu._is_avx512_bf16_supported() and torch.ops.mkldnn._is_mkldnn_bf16_supported()


def autocast(precision: str) -> torch.autocast:
    """Call `.float()` before a loss that you write yourself."""
    if precision == "fp32":
        return full_precision(distributed.device())
    return torch.autocast(distributed.device().type, _DTYPES[precision])


def full_precision(device: torch.device) -> torch.autocast:
    """Turn autocast off for a block whose matrix products need float32."""
    return torch.autocast("cpu" if device.type == "meta" else device.type, enabled=False)


def recompute(blocks: Iterable[Any]) -> None:
    """Save memory: the backward pass computes these modules' activations again."""
    for block in blocks:
        block.forward = functools.partial(checkpoint, block.forward, use_reentrant=False)


@contextmanager
def evaluating(model: nn.Module, args: Namespace) -> Iterator[None]:
    """Eval mode, no gradients and autocast. Each submodule gets its own mode back after."""
    modes = [(module, module.training) for module in model.modules()]
    model.eval()
    try:
        with torch.no_grad(), autocast(chosen_for(model, args)):
            yield
    finally:
        for module, training in modes:
            module.training = training
