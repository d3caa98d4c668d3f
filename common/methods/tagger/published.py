"""ML-Danbooru's and ML-Decoder's flag spellings, and reading their weight files or ours."""

import math
import re
from argparse import Namespace
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from common import checkpoint, log
from common.cli import Parser
from common.errors import UserError
from common.methods.tagger.labels import read_vocabulary

_PARTS = {"0": "conv", "1": "bn", "2": "bn.act"}  # their numbered layers, by our names
_HEAD = {  # patterns in their keys, and our spellings
    r"decoder\.embed_standart": "decoder.embed",
    r"decoder\.query_embed\.weight": "queries",
    r"decoder\.duplicate_pooling_bias": "bias",
    r"decoder\.duplicate_pooling": "weight",
    r"multihead_attn\.proj\.": "multihead_attn.out_proj.",
    r"multihead_attn": "attention",
    r"(?<=^head\.)fc\.": "",
}


def add_published_spellings(parser: Parser) -> None:
    parser.alias("-j", "--workers")
    parser.alias("--log_step", "--log_every", in_updates)
    parser.alias("--save_step", "--save_every", in_updates)
    parser.ignore("--xformers", "attention always uses PyTorch's fused kernels")


def in_updates(passes: int, args: Namespace) -> int:
    """The published flags count forward passes, whereas a run counts updates."""
    return math.ceil(passes / args.gradient_accumulation_steps)


def _translate(state: Mapping[str, Any]) -> dict[str, Tensor]:
    """Published weights under our names. A bare timm backbone's keys gain their prefix."""
    weights = checkpoint.weights_in(state)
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


def _is_published_caformer(weights: Mapping[str, Tensor]) -> bool:
    """timm's backbones have token mixers too, but begin with a stem, and those we can load."""
    is_timm = any(name.startswith("backbone.net.stem.") for name in weights)
    return not is_timm and any(".token_mixer." in name for name in weights)


def _body_key(name: str) -> str:
    # A strided convolution is nested once more.
    name = re.sub(r"(conv\d)\.0(?=\.\d\.)", r"\1", name)
    name = re.sub(r"(conv\d|downsample\.\d)\.([012])\.", lambda m: f"{m[1]}.{_PARTS[m[2]]}.", name)
    name = re.sub(r"depthwise_conv_bn\.([01])\.", lambda m: f"{_PARTS[m[1]]}.", name)
    return name.replace(".relu.", ".act.")


def _join_xformers_projections(weights: dict[str, Tensor]) -> None:
    for name in [name for name in weights if ".in_proj_container.q_proj." in name]:
        prefix, _, kind = name.partition(".in_proj_container.q_proj.")
        keys = [f"{prefix}.in_proj_container.{part}_proj.{kind}" for part in "qkv"]
        if all(key in weights for key in keys):
            weights[f"{prefix}.in_proj_{kind}"] = torch.cat([weights.pop(key) for key in keys])


class TaggerFile:
    """The weights in one of our checkpoints or exports, or in a published file, under our names.

    `about` is what our files say of their model: tags, normalisation and thresholds.
    """

    def __init__(self, path: str | Path) -> None:
        self.path = checkpoint.find(path)
        saved = checkpoint.load(self.path)
        self.about: dict[str, Any] = saved.get("about", {})
        self.settings: dict[str, Any] = saved["args"] if self.about else {}  # the run's flags
        self.model_name: str | None = self.settings.get("model_name")
        read = checkpoint.weights_in if self.about else _translate  # ours may have any backbone
        self.live = read(saved)
        if not self.about and _is_published_caformer(self.live):
            raise UserError(
                f"{self.path} holds a CAFormer, such as ML-Danbooru's caformer_m36. That is "
                "another model, which this script does not build. Use a TResNet checkpoint."
            )
        self.ema = read(saved["ema"]) if saved.get("ema") else self.live
        if not self.about and self.ema is not self.live:  # a published EMA skips BatchNorm
            self.ema |= {name: value for name, value in self.live.items() if ".running_" in name}
        self.choice: str = self.about.get("weights", "live")  # what its threshold belongs to
        self.chosen = self.ema if self.choice == "ema" else self.live
        self.shape = (1, 1)  # groups, and tags a group
        if self.about and "head.slots" in self.live:
            groups, _, per_group = self.live["head.weight"].shape
            self.shape = (groups, per_group)

    def has_backbone_of(self, args: Namespace) -> bool:
        """Only fine-tuning can change the backbone. Elsewhere, another path is a moved source."""
        starts_anew = args.mode == "train" and not args.resume_from
        if starts_anew and args.model_path:
            return self.model_name == args.model_name
        if self.about.get("backbone") and self.model_name != args.model_name:
            log.warn(f"--model_name has no effect: {self.path} holds its own backbone")
        return self.model_name is not None

    def outputs_among(self, all_tags: list[str]) -> list[str]:
        """Those of the result of `all_tags` that the run did not exclude."""
        if not self.about.get("all_tags"):
            return all_tags
        names = dict(zip(self.about["all_tags"], all_tags, strict=True))
        return [names[tag] for tag in self.about["tags"]]

    def all_tags(self, class_map: str | None) -> list[str]:
        """The names of the outputs and of the excluded tags, in the order of the class numbers.

        A class map names outputs that only have numbers.
        """
        stored = self.about.get("all_tags") or self.about.get("tags")
        count = len(stored or self.live.get("head.bias", [0]))
        numbers = [str(index) for index in range(count)]
        own = stored or numbers
        if not class_map:
            if own == numbers:
                log.warn(f"{self.path} does not name its tags: pass --class_map for names")
            return own
        names = read_vocabulary(class_map)
        if names == self.about.get("tags"):
            return own
        if len(names) != count or own not in (numbers, names):
            raise UserError(
                f"--class_map: {class_map} has {len(names)} tags, which are not the {count} of "
                f"{self.path}, in their order. To change the tags, fine-tune with --model_path."
            )
        return names
