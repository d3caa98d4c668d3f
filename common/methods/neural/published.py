"""CLIP's image tower (Radford et al., arXiv:2103.00020) from a local file, as a timm ViT."""

import math
import re
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from common import checkpoint
from common.data.tables import read_json
from common.errors import UserError

_FILE_NAMES = [
    "model.safetensors",
    "open_clip_model.safetensors",
    "pytorch_model.bin",
    "open_clip_pytorch_model.bin",
]
_FROM_OPENAI = {
    "conv1": "patch_embed.proj",
    "class_embedding": "cls_token",
    "positional_embedding": "pos_embed",
    "transformer.resblocks": "blocks",
    "ln_pre": "norm_pre",
    "ln_post": "norm",
    "ln_": "norm",
    "in_proj_": "qkv.",
    "out_proj": "proj",
    "c_fc": "fc1",
    "c_proj": "fc2",
}
_FROM_TRANSFORMERS = {
    "embeddings.patch_embedding": "patch_embed.proj",
    "embeddings.class_embedding": "cls_token",
    "embeddings.position_embedding.weight": "pos_embed",
    "encoder.layers": "blocks",
    "pre_layrnorm": "norm_pre",
    "post_layernorm": "norm",
    "layer_norm": "norm",
    "self_attn": "attn",
    "out_proj": "proj",
}


def read_clip(path: Path, quick_gelu: bool | None) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """The options for timm's CLIP ViT and its weights, from a file in OpenAI's, transformers' or
    timm's layout, or from a downloaded model's folder.

    Weights do not show their activation. It is `quick_gelu`, else what the model's config file
    says, else OpenAI's QuickGELU.
    """
    if path.is_dir():
        found = [path / name for name in _FILE_NAMES if (path / name).is_file()]
        if not found:
            raise UserError(f"--backbone: {path} holds none of {', '.join(_FILE_NAMES)}")
        path = found[0]
    state = checkpoint.weights_in(checkpoint.load(path))
    try:
        weights = _timm_layout(state)
        width, _, patch, _ = weights["patch_embed.proj.weight"].shape
        heads, stated_quick_gelu = _read_config(path.parent)
        quick_gelu = stated_quick_gelu if quick_gelu is None else quick_gelu
        options = {
            "img_size": patch * math.isqrt(weights["pos_embed"].shape[1] - 1),
            "patch_size": patch,
            "embed_dim": width,
            "depth": sum(name.endswith(".norm1.weight") for name in weights),
            "num_heads": heads or {1280: 16, 1408: 16, 1664: 16}.get(width, max(1, width // 64)),
            "mlp_ratio": (len(weights["blocks.0.mlp.fc1.weight"]) + 0.5) / width,  # rounded down
            "num_classes": len(weights["head.weight"]),
            "act_layer": "quick_gelu" if quick_gelu else "gelu",
        }
    except KeyError as error:
        raise UserError(
            f"--backbone: {path} does not hold a CLIP ViT with its projection (no {error})"
        ) from error
    return options, weights


def _read_config(folder: Path) -> tuple[int | None, bool]:
    """The number of heads if it is stated, and whether the activation is QuickGELU."""
    if (folder / "open_clip_config.json").is_file():
        return None, read_json(folder / "open_clip_config.json")["model_cfg"].get("quick_gelu", 0)
    config = read_json(folder / "config.json") if (folder / "config.json").is_file() else {}
    if "architecture" in config:  # timm's, which files OpenAI's weights under GELU names too
        tag = config.get("pretrained_cfg", {}).get("tag")
        return None, "quickgelu" in config["architecture"] or tag == "openai"
    config = config.get("vision_config", config)
    return config.get("num_attention_heads"), config.get("hidden_act", "quick_gelu") == "quick_gelu"


def _timm_layout(state: dict[str, Tensor]) -> dict[str, Tensor]:
    if "visual.conv1.weight" in state:
        weights = _renamed(state, "visual.", _FROM_OPENAI)
        weights["head.weight"] = weights.pop("proj").T
    elif "vision_model.embeddings.class_embedding" in state:
        weights = _renamed(state, "vision_model.", _FROM_TRANSFORMERS)
        weights["head.weight"] = state["visual_projection.weight"]
        weights.pop("embeddings.position_ids", None)
        for name in [name for name in weights if "q_proj" in name]:
            parts = [weights.pop(name.replace("q_proj", f"{part}_proj")) for part in "qkv"]
            weights[name.replace("q_proj", "qkv")] = torch.cat(parts)
    else:
        weights = dict(state)
    width = len(weights["norm_pre.weight"])
    for name in ("cls_token", "pos_embed"):
        weights[name] = weights[name].reshape(1, -1, width)
    weights.setdefault("head.bias", torch.zeros(len(weights["head.weight"])))
    return weights


def _renamed(state: dict[str, Tensor], prefix: str, names: dict[str, str]) -> dict[str, Tensor]:
    pattern = re.compile("|".join(map(re.escape, names)))
    return {
        pattern.sub(lambda match: names[match[0]], name.removeprefix(prefix)): value
        for name, value in state.items()
        if name.startswith(prefix)
    }
