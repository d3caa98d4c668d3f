"""The published code's flag spellings."""

import math
from argparse import Namespace
from functools import partial

from common import distributed, flags
from common.cli import Parser
from common.errors import UserError


def add_spellings(parser: Parser) -> None:
    add = parser.group("published spellings", kind="action", modes=["train"])
    add("--save_freq", None, "--save_every in epochs; 10 by default", type=flags.positive_int)
    add("--num_workers", None, "--workers over all ranks", type=flags.non_negative_int)
    parser.alias("--nepoch", "--epochs")
    parser.alias("--print_freq", "--log_every")
    for level, flag in enumerate(["--divide_size", "--divide_size2"], start=1):
        parser.alias(flag, "--cells", partial(with_level, flag, "cells", level))
    for level, flag in enumerate(["--max_size", "--max_size2", "--max_size3"]):
        parser.alias(flag, "--pairs", partial(with_level, flag, "pairs", level))
    parser.ignore("--dataset", "any folder works, and --preset imagenet has that set's recipe")


def with_level(flag: str, name: str, level: int, value: list[int], args: Namespace) -> list[int]:
    """The list in `args.name`, with one level's entry replaced."""
    values = getattr(args, name)
    if len(value) != 1 or level >= len(values):
        raise UserError(f"{flag} takes one number, for entry {level + 1} of --{name} {values}")
    return [*values[:level], *value, *values[level + 1 :]]


def convert_units(args: Namespace, steps_per_epoch: int) -> None:
    """Set --workers and --save_every from their published forms, which needs the ranks and data."""
    if args.num_workers is not None:
        args.workers = math.ceil(args.num_workers / distributed.world_size())
    if args.save_freq or args.save_every is None:
        args.save_every = (args.save_freq or 10) * steps_per_epoch
