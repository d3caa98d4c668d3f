"""The key layout of ML-Danbooru's and ML-Decoder's checkpoints, translated to the tagger's."""

import re
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from common.checkpoint import strip_wrappers

_PARTS = {"0": "conv", "1": "bn", "2": "bn.act"}
_HEAD = {
    r"decoder\.embed_standart": "decoder.embed",
    r"decoder\.query_embed\.weight": "queries",
    r"decoder\.duplicate_pooling_bias": "bias",
    r"decoder\.duplicate_pooling": "weight",
    r"multihead_attn\.proj\.": "multihead_attn.out_proj.",
    r"multihead_attn": "attention",
    r"(?<=^head\.)fc\.": "",
}


def translate(state: Mapping[str, Any]) -> dict[str, Tensor]:
    """Published weights under our names. A bare timm backbone's keys gain their prefix."""
    weights = strip_wrappers({k: v for k, v in state.items() if isinstance(v, Tensor)})
    if any(name.startswith("backbone.net.") for name in weights):
        return weights
    _join_xformers_projections(weights)
    # Without FReLU the published networks use InPlaceABN, whose scale is |weight| + eps.
    inplace_abn = "body.conv1.1.weight" in weights and not any("depthwise" in k for k in weights)
    result = {}
    for name, value in weights.items():
        if name.startswith("head."):
            for pattern, ours in _HEAD.items():
                name = re.sub(pattern, ours, name)
        else:
            name = "backbone.net." + (_body_key(name) if name.startswith("body.") else name)
            if inplace_abn and name.endswith(".bn.weight"):
                value = value.abs() + 1e-5
        result[name] = value
    if "head.queries" in result and "head.bias" in result:
        result["head.slots"] = torch.arange(len(result["head.bias"]))
    return result


def _body_key(name: str) -> str:
    name = re.sub(
        r"(conv\d)\.0(?=\.\d\.)", r"\1", name
    )  # a strided convolution is nested once more
    name = re.sub(r"(conv\d|downsample\.\d)\.([012])\.", lambda m: f"{m[1]}.{_PARTS[m[2]]}.", name)
    name = re.sub(r"depthwise_conv_bn\.([01])\.", lambda m: f"{_PARTS[m[1]]}.", name)
    return name.replace(".relu.", ".act.")


def _join_xformers_projections(weights: dict[str, Tensor]) -> None:
    for name in [name for name in weights if ".in_proj_container.q_proj." in name]:
        prefix, _, kind = name.partition(".in_proj_container.q_proj.")
        keys = [f"{prefix}.in_proj_container.{part}_proj.{kind}" for part in "qkv"]
        if all(key in weights for key in keys):
            weights[f"{prefix}.in_proj_{kind}"] = torch.cat([weights.pop(key) for key in keys])
