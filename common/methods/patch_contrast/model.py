"""timm's ViT with a fixed sine-cosine position table, and the files that hold its weights."""

import json
import math
import re
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from common import checkpoint
from common.data.files import write_text
from common.data.images import IMAGENET_MEAN, IMAGENET_STD
from common.data.tables import read_json
from common.errors import UserError

_PUBLISHED_HEADS = {384: 8, 768: 12}  # by width; timm's own ViT-S has 6
_PUBLISHED_PREFIXES = {
    r"base_encoder\.": "backbone.net.",
    r"momentum_encoder\.": "momentum_backbone.net.",
    r"(projector|predictor)_patch\.": r"\1s.0.",
    r"(projector|predictor)_divide_32\.": r"\1s.1.",
    r"(projector|predictor)_divide_112\.": r"\1s.2.",
    r"projector_patch_momentum\.": "momentum_projectors.0.",
    r"projector_divide_momentum_32\.": "momentum_projectors.1.",
    r"projector_divide_momentum_112\.": "momentum_projectors.2.",
}


def _position_table(grid: int, width: int) -> Tensor:
    """[1 + grid * grid, width]: zeros for the class token; then row waves, column waves."""
    frequencies = 10000 ** -(torch.arange(width // 4, dtype=torch.float64) / (width // 4))
    angles = torch.arange(grid)[:, None] * frequencies
    waves = torch.cat([angles.sin(), angles.cos()], dim=1).float()
    table = torch.cat([waves.repeat_interleave(grid, dim=0), waves.repeat(grid, 1)], dim=1)
    return torch.cat([torch.zeros(1, width), table])


class ViT(nn.Module):
    """uint8 images [B, 3, H, W] -> patch tokens [B, rows * columns, width].

    `architecture` holds timm's img_size, patch_size, embed_dim, depth and num_heads.
    """

    mean: Tensor
    std: Tensor

    def __init__(self, architecture: dict[str, int], drop_path_rate: float = 0.0) -> None:
        from timm.models.vision_transformer import VisionTransformer

        super().__init__()
        self.architecture = architecture
        self.width, self.patch_size = architecture["embed_dim"], architecture["patch_size"]
        self.net = VisionTransformer(
            **architecture, num_classes=0, drop_path_rate=drop_path_rate, dynamic_img_size=True
        )
        nn.init.normal_(self.net.cls_token, std=0.02)
        table = _position_table(architecture["img_size"] // self.patch_size, self.width)
        self.net.pos_embed = nn.Parameter(table[None], requires_grad=False)
        for name, values in (("mean", IMAGENET_MEAN), ("std", IMAGENET_STD)):
            self.register_buffer(name, 255 * torch.tensor(values).view(3, 1, 1), persistent=False)

    def forward(self, images: Tensor) -> Tensor:
        return self.net.forward_features((images - self.mean) / self.std)[:, 1:]

    def use_checkpointing(self) -> None:
        self.net.set_grad_checkpointing()


def read_weights(path: Path) -> tuple[dict[str, Tensor], int | None]:
    """The tensors of a checkpoint, an export or a published file, named as in our checkpoints,
    and the number of attention heads if it is known: no tensor's shape shows it."""
    saved = checkpoint.load(path)
    weights = {}
    for name, value in checkpoint.weights_in(saved).items():
        for old, new in _PUBLISHED_PREFIXES.items():
            name = re.sub(f"^{old}", new, name)
        weights[name] = value
    if "cls_token" in weights:
        weights = {f"backbone.net.{name}": value for name, value in weights.items()}
    needed = ["backbone.net.pos_embed", "backbone.net.patch_embed.proj.weight"]
    if not all(name in weights for name in needed):
        raise UserError(f"{path} holds no ViT: it has no pos_embed, or no patch_embed.proj.weight")

    about = saved.get("about")
    if about is None and _description(path).exists():
        about = read_json(_description(path))
    match about:
        case {"architecture": {"num_heads": int(heads)}}:
            return weights, heads
    # Other ViTs, such as DINO's, have these very keys. They differ in having learned their table.
    table = weights["backbone.net.pos_embed"]
    return weights, None if table[0, 0].any() else _PUBLISHED_HEADS.get(table.shape[-1])


def load_backbone(path: Path, momentum: bool = False, heads: int | None = None) -> ViT:
    """The online or the momentum backbone of a file that `read_weights` takes, loaded strictly."""
    weights, known_heads = read_weights(path)
    prefix = "momentum_backbone.net." if momentum else "backbone.net."
    flat = {k.removeprefix(prefix): value for k, value in weights.items() if k.startswith(prefix)}
    if not flat:
        raise UserError(f"--branch momentum: {path} holds one backbone only. Leave the flag out.")
    width, _, patch_size, _ = flat["patch_embed.proj.weight"].shape
    heads = heads or known_heads
    if not heads or width % heads:
        raise UserError(f"{path} needs --heads: the number it was trained with, dividing {width}")
    architecture = {
        "img_size": patch_size * math.isqrt(flat["pos_embed"].shape[1] - 1),
        "patch_size": patch_size,
        "embed_dim": width,
        "depth": sum(name.endswith(".attn.qkv.weight") for name in flat),
        "num_heads": heads,
    }
    backbone = ViT(architecture)
    checkpoint.load_weights(backbone.net, flat, path)
    return backbone


def save_backbone(backbone: ViT, path: Path, args: dict[str, Any]) -> Path:
    """Write timm's keys, flat, as safetensors or a PyTorch file. Return the JSON file beside it
    that gives the architecture and the input normalisation."""
    about = {"architecture": backbone.architecture, "mean": IMAGENET_MEAN, "std": IMAGENET_STD}
    weights = {name: value.cpu() for name, value in backbone.net.state_dict().items()}
    if path.suffix.lower() == ".safetensors":
        checkpoint.save_safetensors(path, weights, args=args, about=about)
    else:
        checkpoint.save(path, weights)
    write_text(_description(path), json.dumps(about, indent=2) + "\n")
    return _description(path)


def _description(path: Path) -> Path:
    return path.with_suffix(".vit.json")
