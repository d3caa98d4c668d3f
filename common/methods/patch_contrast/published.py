"""The published code's flag spellings, its names for weights, and its resizing of positions."""

import math
from argparse import Namespace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from common import cli, flags
from common.errors import UserError

HEADS = {384: 8, 768: 12}  # by width; timm's own ViT-S has 6
NAMES = {  # patterns in their keys, and our spellings
    r"^base_encoder\.": "backbone.net.",
    r"^momentum_encoder\.": "momentum_backbone.net.",
    r"^projector_(patch|divide)_momentum": r"momentum_projector_\1",  # then as below
    r"(projector|predictor)_patch\.": r"\1s.0.",
    r"(projector|predictor)_divide_32\.": r"\1s.1.",
    r"(projector|predictor)_divide_112\.": r"\1s.2.",
}


def add_spellings(parser: cli.Parser) -> None:
    add = parser.group(cli.PUBLISHED, kind="action", modes=["train"])
    add("--save_freq", None, "--save_every in epochs; 10 by default", type=flags.positive_int)
    add("--num_workers", None, "--workers over all ranks", type=flags.non_negative_int)
    parser.alias("--nepoch", "--epochs")
    parser.alias("--print_freq", "--log_every")
    for level, flag in enumerate(["--divide_size", "--divide_size2"], start=1):
        parser.alias(flag, "--cells", partial(_with_level, flag, "cells", level))
    for level, flag in enumerate(["--max_size", "--max_size2", "--max_size3"]):
        parser.alias(flag, "--pairs", partial(_with_level, flag, "pairs", level))
    parser.ignore("--dataset", "any folder works, and --preset imagenet has that set's recipe")


def _with_level(flag: str, name: str, level: int, value: list[int], args: Namespace) -> list[int]:
    """The list in `args.name`, with one level's entry replaced."""
    values = getattr(args, name)
    if len(value) != 1 or level >= len(values):
        raise UserError(f"{flag} takes one number, for entry {level + 1} of --{name} {values}")
    return [*values[:level], *value, *values[level + 1 :]]


def forward_features(net: Any, pixels: Tensor) -> Tensor:
    """As timm's, but the position table is resized without antialiasing, to 0.1 more a side."""
    patches = net.patch_embed(pixels)  # [B, rows, columns, D]
    batch, rows, columns, _ = patches.shape
    table = net.pos_embed[:, 1:]  # the class token's position is zero
    grid = math.isqrt(table.shape[1])
    if (rows, columns) != (grid, grid):
        square = table.mT.unflatten(2, (grid, grid))  # [1, D, grid, grid]
        scales = ((rows + 0.1) / grid, (columns + 0.1) / grid)
        table = F.interpolate(square, scale_factor=scales, mode="bicubic").flatten(2).mT
    tokens = torch.cat([net.cls_token.expand(batch, -1, -1), patches.flatten(1, 2) + table], dim=1)
    return net.norm(net.blocks(tokens))
