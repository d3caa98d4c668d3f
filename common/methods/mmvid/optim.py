"""Adam and its learning-rate schedules, for a run that counts --iters."""

import math
from argparse import Namespace
from typing import Any

import torch
from torch import Tensor, nn

from common import distributed, flags, log
from common.cli import Parser

_SCHEDULES = ["warmuplr", "warmupdecaylr", "steplr", "cosineannealinglr", "reducelronplateau"]
_LEAST = 1e-6


def add_optimizer_flags(parser: Parser) -> None:
    whole, count, amount = flags.positive_int, flags.non_negative_int, flags.non_negative_float
    add = parser.group("training", modes=["train"])
    add("--optimizer", "adam", "adamw also has beta2 0.95", choices=["adam", "adamw"])
    add("--weight_decay", 0.0, "on all parameters", type=amount)
    add("--clip_grad_norm", 1.0, "clip the global norm; 0 is off", type=amount)
    add("--lr_scheduler", _SCHEDULES[0], "warm-ups are logarithmic", choices=_SCHEDULES)
    add("--lr_scheduler_warmup", 5000, "scheduler steps", type=count)
    add("--lr_scheduler_step_size", 10_000, "of steplr and cosineannealinglr", type=whole)
    add("--lr_scheduler_every", None, "updates a scheduler step; 1, on plateau 200", type=whole)
    add("--no_lr_decay", False, "a constant rate", type=flags.boolean)


def new_optimizer(parameters: list[nn.Parameter], args: Namespace) -> torch.optim.Optimizer:
    options = {"lr": args.learning_rate, "weight_decay": args.weight_decay, "fused": True}
    if args.optimizer == "adamw":
        return torch.optim.AdamW(parameters, betas=(0.9, 0.95), **options)
    return torch.optim.Adam(parameters, **options)


class Rate:
    """The five schedules. Only the one that follows the loss changes `state`, which Run saves."""

    def __init__(self, args: Namespace) -> None:
        self.args, self.kind = args, None if args.no_lr_decay else args.lr_scheduler
        self.every = args.lr_scheduler_every or (200 if self.kind == "reducelronplateau" else 1)
        self.state: dict[str, Any] = {"rate": args.learning_rate, "sum": 0.0, "count": 0}
        self.state |= {"best": math.inf, "worse": 0, "cooldown": 0}
        if "warmup" in str(self.kind) and args.lr_scheduler_warmup * self.every > args.iters:
            log.warn(f"--lr_scheduler_warmup is longer than --iters {args.iters}")

    def at(self, step: int) -> float:
        args, k = self.args, step // self.every
        warmup, period = max(2, args.lr_scheduler_warmup), args.lr_scheduler_step_size
        if self.kind in (None, "reducelronplateau"):
            return self.state["rate"]
        if self.kind == "steplr":
            return args.learning_rate * 0.5 ** (k // period)
        if self.kind == "cosineannealinglr":
            share = (1 + math.cos(math.pi * k / period)) / 2
        elif self.kind == "warmupdecaylr" and k > warmup:
            share = max(0, (args.iters - k + 1) / (args.iters - warmup))
        else:
            share = min(1, math.log(max(k, 1)) / math.log(warmup))
        return _LEAST + (args.learning_rate - _LEAST) * share

    def observe(self, loss: Tensor) -> None:
        """On a plateau of the mean loss over ranks and `every` updates, halve the rate."""
        state = self.state
        if self.kind != "reducelronplateau":
            return
        state["sum"], state["count"] = state["sum"] + distributed.all_sum(loss), state["count"] + 1
        if state["count"] < self.every:
            return
        mean = float(state["sum"]) / (self.every * distributed.world_size())
        improved, resting = mean < state["best"] * (1 - 1e-4), state["cooldown"] > 0
        state.update(sum=0.0, count=0, best=mean if improved else state["best"])
        state["worse"] = 0 if improved or resting else state["worse"] + 1
        state["cooldown"] -= resting
        if state["worse"] > 2:
            state.update(rate=max(state["rate"] / 2, _LEAST), worse=0, cooldown=5)
