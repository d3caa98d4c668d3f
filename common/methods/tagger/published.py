"""ML-Danbooru's and ML-Decoder's flag spellings, and their weights under our names."""

import math
import re
from argparse import Namespace
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from common import checkpoint
from common.cli import Parser
from common.errors import refuse_if

_PARTS = {"0": "conv", "1": "bn", "2": "bn.act"}  # their numbered layers, by our names
_HEAD = {  # patterns in their keys, and our spellings
    r"decoder\.embed_standart": "decoder.embed",
    r"decoder\.query_embed\.weight": "queries",
    r"decoder\.duplicate_pooling_bias": "bias",
    r"decoder\.duplicate_pooling": "weight",
    r"in_proj_container\.([qkv])_proj\.": r"in_proj_<\1>",  # of xformers
    r"multihead_attn\.proj\.": "multihead_attn.out_proj.",
    r"multihead_attn": "attention",
    r"(?<=^head\.)fc\.": "",
}


def add_spellings(parser: Parser) -> None:
    parser.alias("-j", "--workers")
    parser.alias("--log_step", "--log_every", in_updates)
    parser.alias("--save_step", "--save_every", in_updates)
    parser.ignore("--xformers", "attention always uses PyTorch's fused kernels")
    parser.ignore("--hold_out_by", "images are held out by their content, or by --group_by")


def in_updates(passes: int, args: Namespace) -> int:
    """The published flags count forward passes, whereas a run counts updates."""
    return math.ceil(passes / args.gradient_accumulation_steps)


def translate(state: Mapping[str, Any]) -> dict[str, Tensor]:
    """Published weights under our names. A bare timm backbone's keys gain their prefix."""
    weights = checkpoint.weights_in(state)
    if any(name.startswith("backbone.net.") for name in weights):
        return weights
    is_timm = any(name.startswith("stem.") for name in weights)  # whose CAFormers we can load
    refuse_if(
        not is_timm and any(".token_mixer." in name for name in weights),
        "this checkpoint holds a CAFormer, which this script does not build. Use a TResNet's.",
    )
    weights = checkpoint.renamed(weights, _HEAD)
    # Without FReLU the published networks use InPlaceABN, whose scale is |weight| + eps.
    inplace_abn = "body.conv1.1.weight" in weights and not any("depthwise" in k for k in weights)
    result = {}
    for name, value in weights.items():
        if not name.startswith("head."):
            name = "backbone.net." + (_body_key(name) if name.startswith("body.") else name)
            if inplace_abn and name.endswith(".bn.weight"):
                value = value.abs() + 1e-5
        result[name] = value
    if "head.queries" in result and "head.bias" in result:
        result["head.slots"] = torch.arange(len(result["head.bias"]))
    return result


def _body_key(name: str) -> str:
    # A strided convolution is nested once more.
    name = re.sub(r"(conv\d)\.0(?=\.\d\.)", r"\1", name)
    name = re.sub(r"(conv\d|downsample\.\d)\.([012])\.", lambda m: f"{m[1]}.{_PARTS[m[2]]}.", name)
    name = re.sub(r"depthwise_conv_bn\.([01])\.", lambda m: f"{_PARTS[m[1]]}.", name)
    return name.replace(".relu.", ".act.")
