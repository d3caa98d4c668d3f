"""Adam and its learning-rate schedules, for a run that counts --iters."""

import math
from argparse import Namespace
from typing import Any

import torch
from torch import Tensor, nn

from common import distributed, flags, log
from common.cli import Parser

_SCHEDULES = ["warmuplr", "warmupdecaylr", "steplr", "cosineannealinglr", "reducelronplateau"]
_MIN_LR = 1e-6


def add_optimizer_flags(parser: Parser) -> None:
    add = parser.group("training", modes=["train"])
    add("--optimizer", "adam", "adamw also sets beta2 to 0.95", choices=["adam", "adamw"])
    add("--weight_decay", 0.0, "weight decay on all parameters", type=flags.non_negative_float)
    add("--clip_grad_norm", 1.0, "largest gradient norm; 0 is off", type=flags.non_negative_float)
    add("--lr_scheduler", _SCHEDULES[0], "the schedule; warm-up is logarithmic", choices=_SCHEDULES)
    add("--lr_scheduler_warmup", 5000, "scheduler steps of warm-up", type=flags.non_negative_int)
    period = "scheduler steps until steplr halves the rate, or cosineannealinglr reaches its floor"
    add("--lr_scheduler_step_size", 10_000, period, type=flags.positive_int)
    every = "updates in a scheduler step; by default 1, or 200 with reducelronplateau"
    add("--lr_scheduler_every", None, every, type=flags.positive_int)
    add("--no_lr_decay", False, "keep the learning rate constant", type=flags.boolean)


def new_optimizer(parameters: list[nn.Parameter], args: Namespace) -> torch.optim.Optimizer:
    options = {"lr": args.learning_rate, "weight_decay": args.weight_decay, "fused": True}
    if args.optimizer == "adamw":
        return torch.optim.AdamW(parameters, betas=(0.9, 0.95), **options)
    return torch.optim.Adam(parameters, **options)


class LRSchedule:
    """The five schedules. Only the one that follows the loss changes `state`, which Run saves."""

    def __init__(self, args: Namespace) -> None:
        self.args = args
        self.kind = None if args.no_lr_decay else args.lr_scheduler
        self.every = args.lr_scheduler_every or (200 if self.kind == "reducelronplateau" else 1)
        self.state: dict[str, Any] = {"rate": args.learning_rate, "sum": 0.0, "count": 0}
        self.state |= {"best": math.inf, "worse": 0, "cooldown": 0}
        if "warmup" in str(self.kind) and args.lr_scheduler_warmup * self.every > args.iters:
            log.warn(f"--lr_scheduler_warmup is longer than --iters {args.iters}")

    def at(self, step: int) -> float:
        """The learning rate of update `step`."""
        args = self.args
        k = step // self.every  # scheduler steps so far
        warmup = max(2, args.lr_scheduler_warmup)
        period = args.lr_scheduler_step_size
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
        return _MIN_LR + (args.learning_rate - _MIN_LR) * share

    def observe(self, loss: Tensor) -> None:
        """On a plateau of the mean loss over ranks and `every` updates, halve the rate."""
        state = self.state
        if self.kind != "reducelronplateau":
            return
        state["sum"] = state["sum"] + distributed.all_sum(loss)
        state["count"] += 1
        if state["count"] < self.every:
            return
        mean = float(state["sum"]) / (self.every * distributed.world_size())
        improved = mean < state["best"] * (1 - 1e-4)
        cooling_down = state["cooldown"] > 0
        state.update(sum=0.0, count=0, best=mean if improved else state["best"])
        state["worse"] = 0 if improved or cooling_down else state["worse"] + 1
        state["cooldown"] -= cooling_down
        if state["worse"] > 2:
            state.update(rate=max(state["rate"] / 2, _MIN_LR), worse=0, cooldown=5)
