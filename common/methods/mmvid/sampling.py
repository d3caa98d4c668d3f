"""Drawing tokens from logits, and the schedules of mask-predict (arXiv:1904.09324)."""

import math
from argparse import Namespace

import numpy as np
import torch
from torch import Tensor

from common import flags
from common.cli import Parser


def add_sampling_flags(parser: Parser) -> None:
    whole, count, amount = flags.positive_int, flags.non_negative_int, flags.non_negative_float
    add = parser.group("sampling", kind="free")
    add("--temperature", 1.0, "lower is safer and duller", type=flags.positive_float)
    add("--top_k", None, "draw from this many likeliest codes; 1 is greedy", type=whole)
    add("--mp_T", 20, "mask-predict passes", type=whole)
    add("--mp_B", 1, "beams: candidates in each pass, judged by REL and VID", type=whole)
    add("--pnag_dynamic", False, "keep the best pass; stop after 5 worse", type=flags.boolean)
    phases = {
        "n": ("share masked again", flags.share, [10, 10, 30], [0.9, 0.1, 0.125, 0.0625]),
        "t": ("Gumbel noise", amount, [10, 5, 35], [0.0, 0.0, 0.0, 0.0]),
    }
    for letter, (what, kind, lengths, values) in phases.items():
        for phase, length in enumerate(lengths, 1):
            add(f"--mp_T{phase}{letter}", length, f"{what}: passes in phase {phase}", type=count)
        for number, when in enumerate(["starts at", "falls to", "in phase 2", "in phase 3"]):
            add(f"--mp_N{number + 1}{letter}", values[number], f"{what} {when}", type=kind)


def gumbel(like: Tensor, generator: torch.Generator) -> Tensor:
    uniform = torch.rand(like.shape, generator=generator, device=like.device).clamp(min=1e-20)
    return -(-uniform.log()).log()


def draw_tokens(
    logits: Tensor, noise: float, args: Namespace, generator: torch.Generator
) -> tuple[Tensor, Tensor]:
    """A token for each row of logits, and the logarithm of its probability."""
    logits = logits.float() / args.temperature
    if args.top_k and args.top_k < logits.shape[-1]:
        logits = logits.where(logits >= logits.topk(args.top_k).values[..., -1:], -math.inf)
    if noise:
        logits = logits + noise * gumbel(logits, generator)
    tokens = (logits + gumbel(logits, generator)).argmax(-1)
    return tokens, logits.log_softmax(-1).gather(-1, tokens[..., None])[..., 0]


def pass_schedule(args: Namespace, letter: str, passes: int) -> list[float]:
    """The --mp_*n (shares to mask again) or --mp_*t (noise) values. The last phase never ends."""
    lengths = [getattr(args, f"mp_T{phase}{letter}") for phase in (1, 2, 3)]
    start, end, second, third = (getattr(args, f"mp_N{number}{letter}") for number in (1, 2, 3, 4))
    values = np.linspace(start, end, lengths[0]).tolist() + [second] * lengths[1]
    values = values + [third] * lengths[2] or [third]
    return (values + values[-1:] * passes)[:passes]


def remask_counts(slots: int, args: Namespace, passes: int) -> list[int]:
    """How many of the `slots` tokens each pass after the first masks again."""
    shares = enumerate(pass_schedule(args, "n", passes))
    return [max(int(number >= args.mp_T1n), int(slots * share)) for number, share in shares]
