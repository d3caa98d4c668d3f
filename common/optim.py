"""The optimiser, per-tensor clipping and weight averaging. Nothing here waits for the device."""

import copy
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from common import distributed
from common.errors import refuse_if, require

_Model = TypeVar("_Model", bound=nn.Module)


def trainable_parameters(model: nn.Module) -> list[nn.Parameter]:
    return [parameter for parameter in model.parameters() if parameter.requires_grad]


def count_parameters(model: nn.Module, trainable: bool = False) -> int:
    parameters = trainable_parameters(model) if trainable else model.parameters()
    return sum(parameter.numel() for parameter in parameters)


def adamw(
    model: nn.Module,
    lr: float,
    weight_decay: float,
    betas: tuple[float, float] = (0.9, 0.999),
    decay_all: bool = False,
    no_decay: Sequence[str] = (),
    lr_scales: Mapping[str, float] | None = None,
    eight_bit: bool = False,
) -> Optimizer:
    """Fused AdamW over the trainable parameters. Unless `decay_all`, one-dimensional tensors
    (biases and norm scales) and those whose names end as in `no_decay` are not decayed.
    `lr_scales` multiplies the rate of the model's children, as in {"backbone": 0.1}."""
    groups: dict[tuple[bool, float], dict[str, Any]] = {}
    for name, parameter in model.named_parameters():
        if parameter.requires_grad:
            decays = decay_all or (parameter.ndim > 1 and not name.endswith(tuple(no_decay)))
            scale = (lr_scales or {}).get(name.partition(".")[0], 1.0)
            new = {"params": [], "lr": lr * scale, "lr_scale": scale, "decays": decays}
            new["weight_decay"] = weight_decay if decays else 0.0
            groups.setdefault((decays, scale), new)["params"].append(parameter)
    if eight_bit:
        bitsandbytes = require("bitsandbytes", "8-bit AdamW")
        # Its step makes weights contiguous, and DDP and ZeRO would go on using the old layout.
        moves = not all(parameter.is_contiguous() for parameter in trainable_parameters(model))
        refuse_if(moves and distributed.world_size() > 1, "8-bit AdamW cannot be channels-last")
        return bitsandbytes.optim.AdamW8bit(list(groups.values()), lr=lr, betas=betas)
    return torch.optim.AdamW(list(groups.values()), lr=lr, betas=betas, fused=True)


def shard(optimizer: Optimizer, enabled: bool) -> Optimizer:
    """A new optimiser of the same kind, with its state split over the ranks."""
    if not enabled or distributed.world_size() == 1:
        return optimizer
    from common.sharded import Sharded  # slow to import

    return Sharded(optimizer.param_groups, type(optimizer))


def set_lr(
    optimizer: Optimizer, lr: float, beta1: float | None = None, weight_decay: float | None = None
) -> None:
    """Set the rate for the next step, and any other scheduled value."""
    for group in optimizer.param_groups:
        group["lr"] = float(lr) * group.get("lr_scale", 1.0)
        if beta1 is not None:
            group["betas"] = (float(beta1), group["betas"][1])
        if weight_decay is not None and group.get("decays", True):
            group["weight_decay"] = float(weight_decay)


@torch.no_grad()
def clip_each_(parameters: Iterable[Tensor], max_norm: float) -> None:
    """Clip every gradient tensor on its own, as DINO does. For one global norm, call
    `torch.nn.utils.clip_grads_with_norm_` with `run.grad_norm`."""
    grads = [parameter.grad for parameter in parameters if parameter.grad is not None]
    norms = torch.stack(torch._foreach_norm(grads))
    factors = (max_norm / (norms + 1e-6)).clamp(max=1)
    torch._foreach_mul_(grads, factors.unbind())


@torch.no_grad()
def ema_update_(averages: Iterable[Tensor], values: Iterable[Tensor], decay: float) -> None:
    """average <- decay * average + (1 - decay) * value, for all pairs in a few kernels."""
    torch._foreach_lerp_(list(averages), list(values), 1 - decay)


class EMA(Generic[_Model]):
    """A moving average of a model, BatchNorm statistics included, in `self.model`.

    Create it once the model is on its device, loaded and wrapped. It follows that model.
    """

    def __init__(self, model: _Model) -> None:
        self.model = copy.deepcopy(model).eval().requires_grad_(False)
        averages = [*self.model.parameters(), *self.model.buffers()]
        both = zip(averages, [*model.parameters(), *model.buffers()], strict=True)
        frozen = {parameter for parameter in model.parameters() if not parameter.requires_grad}
        pairs = [(average, value) for average, value in both if value not in frozen]
        # Walking a module tree takes longer than the arithmetic, so it is done once.
        self._floats = dict(pair for pair in pairs if pair[1].is_floating_point())
        self._counters = dict(pair for pair in pairs if not pair[1].is_floating_point())

    def update(self, decay: float) -> None:
        ema_update_(self._floats.keys(), self._floats.values(), decay)
        if self._counters:
            torch._foreach_copy_(list(self._counters), list(self._counters.values()))
