"""The backward pass: loss scaling, and the check that decides whether an update happens."""

import itertools
from argparse import Namespace
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer

from common import distributed, precision


class Backward:
    def __init__(self, args: Namespace, modules: nn.Module) -> None:
        self.fp16 = precision.chosen(args) == "fp16"
        self.scaler = torch.amp.GradScaler(distributed.device().type, enabled=self.fp16)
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

    def state_dict(self) -> dict[str, Any]:
        return self.scaler.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state:  # empty unless the run used fp16
            self.scaler.load_state_dict(state)


def _copy(groups: list[list[Tensor]], to: list[list[Tensor]]) -> None:
    for sources, targets in zip(groups, to, strict=True):
        torch._foreach_copy_([target.data for target in targets], sources)
