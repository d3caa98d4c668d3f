"""A model's forward and backward passes: their precision, loss scaling and recomputation."""

import functools
import itertools
from argparse import Namespace
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer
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


class Backward:
    """Loss scaling, and the check that decides whether an update happens."""

    def __init__(self, args: Namespace, modules: nn.Module, fp16: bool) -> None:
        self.scaler = torch.amp.GradScaler(distributed.device().type, enabled=fp16)
        self.recomputes = getattr(args, "grad_checkpointing", False)
        buffers = list(modules.buffers())
        dtypes = dict.fromkeys(buffer.dtype for buffer in buffers)  # one fused copy for each
        self.buffers = [[buffer for buffer in buffers if buffer.dtype == dtype] for dtype in dtypes]
        self.before_update = [[buffer.clone() for buffer in group] for group in self.buffers]
        self.before_backward = [[buffer.clone() for buffer in group] for group in self.buffers]
        self.losses: list[Tensor] = []
        self.unscaled: list[Any] = []

    def open_update(self, optimizers: Sequence[Optimizer]) -> None:
        for optimizer in optimizers:
            optimizer.zero_grad()
        _copy(self.buffers, to=self.before_update)

    def add(self, loss: Tensor) -> None:
        # Checkpointed layers run again in the backward pass; BatchNorm must not count that twice.
        if self.recomputes:
            _copy(self.buffers, to=self.before_backward)
        self.scaler.scale(loss).backward()
        if self.recomputes:
            _copy(self.before_backward, to=self.buffers)
        self.losses.append(loss.detach().float())

    def close_update(self, optimizers: Sequence[Optimizer]) -> tuple[Tensor, Tensor, bool]:
        """Unscale. Return the loss, the gradient norm, and whether all is finite on all ranks."""
        groups = [group for optimizer in optimizers for group in optimizer.param_groups]
        # GradScaler unscales an optimiser only once a step, so each call gets a fresh stand-in.
        self.unscaled.append(SimpleNamespace(param_groups=groups))
        self.scaler.unscale_(self.unscaled[-1])
        grads = [p.grad for group in groups for p in group["params"] if p.grad is not None]
        norm = nn.utils.get_total_norm(grads, foreach=True)
        loss = torch.stack(self.losses).sum()
        finite = (norm + loss).isfinite()
        self.losses = []
        failures = distributed.all_sum((~finite).cpu().int())  # the update's one read of the device
        if failures:  # the forward pass may have put NaN into BatchNorm
            _copy(self.before_update, to=self.buffers)
        return loss, norm, not failures

    def adjust_scale(self) -> None:
        """Only between steps: within one, another optimiser may still hold scaled gradients."""
        if self.unscaled:
            self.scaler.update()
        self.unscaled = []

    def share_buffers(self) -> None:
        """Give every rank the statistics of rank 0, which are the ones that get saved."""
        if distributed.world_size() > 1:
            for buffer in itertools.chain(*self.buffers):
                shared = buffer.contiguous()
                dist.broadcast(shared, 0)
                buffer.copy_(shared)


def _copy(groups: list[list[Tensor]], to: list[list[Tensor]]) -> None:
    """`.data` keeps autograd from taking a restored buffer for a changed one."""
    for sources, targets in zip(groups, to, strict=True):
        torch._foreach_copy_([target.data for target in targets], sources)
