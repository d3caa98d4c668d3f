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

_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def chosen(args: Namespace) -> str:
    if args.precision != "auto":
        return args.precision
    if distributed.device().type == "cpu":
        return "fp32"
    return "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp16"


def autocast(args: Namespace) -> torch.autocast:
    """Autocast as `--precision` says. Call `.float()` before a loss that you write yourself."""
    precision = chosen(args)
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
        with torch.no_grad(), autocast(args):
            yield
    finally:
        for module, training in modes:
            module.training = training
