"""Hugging Face models. A plain ViT or DINOv2 becomes timm's, and any other runs in transformers."""

import inspect
import json
import math
import re
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from common import checkpoint, log
from common.data.images import IMAGENET_MEAN, IMAGENET_STD
from common.data.tables import read_json
from common.errors import UserError, refuse_if, require, some

TRANSFORMERS = "transformers"  # as the name in a spec
VIT = "vit_base_patch16_224"  # timm's plain ViT, whose options can change every size
_VIT_TYPES = ("vit", "vit_mae", "dinov2", "dinov2_with_registers")
_VIT_NAMES = {  # patterns in the published keys, and timm's spellings
    r"^(vit|dinov2|dinov2_with_registers)\.": "",
    r"^embeddings\.": "",
    r"^patch_embeddings\.projection": "patch_embed.proj",
    r"^position_embeddings": "pos_embed",
    r"^register_tokens": "reg_token",
    r"^(encoder\.layer|layers)": "blocks",
    r"attention\.(attention\.query|q_proj)": "attn.query",
    r"attention\.(attention\.key|k_proj)": "attn.key",
    r"attention\.(attention\.value|v_proj)": "attn.value",
    r"attention\.(output\.dense|o_proj)": "attn.proj",
    r"intermediate\.dense": "mlp.fc1",
    r"output\.dense": "mlp.fc2",
    r"layer_scale(\d)\.lambda1": r"ls\1.gamma",
    r"layernorm_before": "norm1",
    r"layernorm_after": "norm2",
    r"^layernorm": "norm",
}
_NOT_BACKBONE = ("classifier.", "pooler.", "decoder.", "mask_token")


def download(name: str, flag: str, with_weights: bool) -> Path:
    """The model's folder in the hub's cache. Only data files are fetched, never code."""
    from huggingface_hub import snapshot_download

    repository, _, revision = name.partition("@")

    def fetch(*patterns: str) -> Path:
        try:
            wanted = ["*.json", *patterns]
            folder = snapshot_download(repository, revision=revision or None, allow_patterns=wanted)
        except Exception as error:  # the hub's client raises many kinds, with no common base
            raise UserError(
                f"{flag}: {name} is no file or folder here, and cannot be fetched from Hugging "
                f"Face: {error}"
            ) from error
        return Path(folder)

    folder = fetch("*model*.safetensors") if with_weights else fetch()
    if with_weights and not any(folder.glob("*.safetensors")):
        folder = fetch("*model*.bin")
    return folder


def read_spec(folder: Path, flag: str) -> dict[str, Any]:
    """The spec of the model in a folder that transformers wrote."""
    config = read_json(folder / "config.json")
    is_known = isinstance(config, dict) and "model_type" in config
    refuse_if(not is_known, f"{flag}: {folder / 'config.json'} names no model_type or architecture")
    spec = _normalisation(folder, flag)
    is_plain = config.get("hidden_act") == "gelu" and not config.get("use_swiglu_ffn")
    is_plain &= config.get("layer_norm_eps", 1) <= 1e-6  # timm's; a smaller one hardly differs
    if config["model_type"] not in _VIT_TYPES or not is_plain:
        masks = config["model_type"] == "vit_mae"  # in transformers, it would hide most patches
        refuse_if(masks, f"{flag}: {folder} holds an MAE whose layers are not timm's")
        return spec | {"name": TRANSFORMERS, "options": {}, "config": _image_config(folder, flag)}

    width = config["hidden_size"]
    options = {
        "img_size": config["image_size"],
        "patch_size": config["patch_size"],
        "embed_dim": width,
        "depth": config["num_hidden_layers"],
        "num_heads": config["num_attention_heads"],
        "mlp_ratio": config.get("mlp_ratio") or config["intermediate_size"] / width,
        "qkv_bias": config.get("qkv_bias", True),
        "num_classes": 0,
    }
    if config["model_type"].startswith("dinov2"):
        options["init_values"] = 1.0  # turns LayerScale on
    if registers := config.get("num_register_tokens"):
        options |= {"reg_tokens": registers, "no_embed_class": True}
    return spec | {"name": VIT, "options": options}


def read_vit(folder: Path, flag: str) -> dict[str, Tensor]:
    """A plain ViT's or a DINOv2's weights, under timm's names."""
    files = sorted(folder.glob("model*.safetensors")) or sorted(folder.glob("pytorch_model*.bin"))
    refuse_if(not files, f"{flag}: {folder} has neither model.safetensors nor pytorch_model.bin")
    weights = {}
    for file in files:
        for name, value in checkpoint.weights_in(checkpoint.load(file)).items():
            for pattern, spelling in _VIT_NAMES.items():
                name = re.sub(pattern, spelling, name)
            if not name.startswith(_NOT_BACKBONE):
                weights[name] = value.float()

    for name in [name for name in weights if ".query." in name]:
        parts = [weights.pop(name.replace("query", part)) for part in ("query", "key", "value")]
        weights[name.replace("query", "qkv")] = torch.cat(parts)
    if "reg_token" in weights:  # then timm's table has no row for the class token
        weights["cls_token"] = weights["cls_token"] + weights["pos_embed"][:, :1]
        weights["pos_embed"] = weights["pos_embed"][:, 1:]
    return weights


def _normalisation(folder: Path, flag: str) -> dict[str, Any]:
    path = folder / "preprocessor_config.json"
    stated = read_json(path) if path.is_file() else {}
    if not stated and (folder / "processor_config.json").is_file():  # a model that reads text too
        stated = read_json(folder / "processor_config.json").get("image_processor", {})
    is_usual = math.isclose(255 * stated.get("rescale_factor", 1 / 255), 1, rel_tol=1e-3)
    is_usual &= stated.get("do_rescale", True) and not stated.get("do_flip_channel_order")
    refuse_if(not is_usual, f"{flag}: {folder} expects other input than RGB scaled by 1/255")
    if stated.get("do_normalize") is False:
        return {"mean": [0.0], "std": [1.0]}
    if "image_mean" not in stated:
        log.warn(f"{folder} states no normalisation in {path.name}, so ImageNet's is used")
    mean = torch.tensor(stated.get("image_mean", IMAGENET_MEAN), dtype=torch.float64)
    std = torch.tensor(stated.get("image_std", IMAGENET_STD), dtype=torch.float64)
    return {"mean": mean.flatten().tolist(), "std": std.flatten().tolist()}


def _image_config(folder: Path, flag: str) -> dict[str, Any]:
    """The model's settings, or those of its image tower if it also reads text."""
    transformers = require("transformers", f"{flag} {folder}")
    try:
        config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    except (ValueError, OSError) as error:
        raise UserError(f"{flag}: transformers cannot read {folder}: {error}") from error
    config = getattr(config, "vision_config", config)
    is_backbone = hasattr(config, "num_channels") and not config.is_encoder_decoder
    refuse_if(not is_backbone, f"{flag}: {folder} holds a {config.model_type}, no image backbone")
    settings = json.loads(config.to_json_string(use_diff=False))
    unwanted = (
        "id2label",
        "label2id",
        "_name_or_path",
        "dtype",
        "torch_dtype",
        "transformers_version",
    )
    return {name: value for name, value in settings.items() if name not in unwanted}


class TransformersModel(nn.Module):
    """An image model of transformers, with the part of timm's interface that the scripts use."""

    def __init__(self, settings: dict[str, Any], flag: str) -> None:
        super().__init__()
        transformers = require("transformers", f"{flag}, a {settings['model_type']},")
        config = transformers.AutoConfig.for_model(**settings)
        self.model = transformers.AutoModel.from_config(config)
        patch = settings.get("patch_size")
        self.patch_size = patch if isinstance(patch, int) else 1
        self.num_prefix_tokens = 0  # a forward pass finds them
        self.options = {}
        inputs = inspect.signature(self.model.forward).parameters
        refuse_if(
            "spatial_shapes" in inputs, f"{flag}: a {config.model_type} takes no plain images"
        )
        if "interpolate_pos_encoding" in inputs:
            self.options["interpolate_pos_encoding"] = True

    def load_published(self, folder: Path, flag: str) -> None:
        try:
            loaded, report = type(self.model).from_pretrained(
                folder, config=self.model.config, output_loading_info=True
            )
        except Exception as error:  # one kind for each format of weights
            raise UserError(f"{flag}: cannot load the weights in {folder}: {error}") from error
        missing = [name for name in report["missing_keys"] if "pooler" not in name]  # it is unused
        refuse_if(missing, f"{flag}: {folder} lacks the weights {some(missing)}")
        self.model.load_state_dict(loaded.state_dict())

    def forward_features(self, images: Tensor) -> Tensor:
        """Tokens [B, prefix + positions, width], or a map [B, width, h, w]."""
        features = self.model(pixel_values=images, **self.options).last_hidden_state
        if features.ndim == 3:
            patches = (images.shape[2] // self.patch_size) * (images.shape[3] // self.patch_size)
            self.num_prefix_tokens = max(0, int(features.shape[1] - patches))
        return features

    def forward(self, images: Tensor) -> Tensor:
        """The class token, or else the mean over positions: [B, width]."""
        features = self.forward_features(images)
        if features.ndim == 4:
            return features.mean((2, 3))
        return features[:, 0] if self.num_prefix_tokens else features.mean(1)

    def reset_classifier(self, num_classes: int) -> None:
        """It has none."""

    def set_grad_checkpointing(self) -> None:
        assert self.model.supports_gradient_checkpointing  # as timm refuses
        self.model.gradient_checkpointing_enable({"use_reentrant": False})
