"""timm's ViT with a fixed position table, and the files that hold its weights."""

import json
import math
import re
from argparse import Namespace
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from common import checkpoint, distributed, log
from common.data.files import write_text
from common.data.fingerprints import digest, of_weights
from common.data.images import IMAGENET_MEAN, IMAGENET_STD
from common.data.tables import read_json
from common.errors import UserError

# The width, depth and attention heads of each --arch.
SIZES = {"vit-micro": (64, 2, 4), "vit-small": (384, 12, 8), "vit-base": (768, 12, 12)}
_ADDED = "added."  # in an export, marks the tensors that an edited backbone has beside timm's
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


def architecture(args: Namespace) -> dict[str, int]:
    """The backbone's sizes that the flags ask for, under timm's names."""
    width, depth, heads = SIZES[args.arch]
    return {
        "img_size": args.image_size,
        "patch_size": args.patch_size,
        "embed_dim": args.width or width,
        "depth": args.depth or depth,
        "num_heads": args.heads or heads,
    }


def is_foundation(architecture: dict[str, Any]) -> bool:
    """Whether it was taken from the weights of --init. Flags give only the sizes above."""
    return "no_embed_class" in architecture


def _position_table(grid: int, width: int) -> Tensor:
    """[1 + grid * grid, width]: zeros for the class token; then row waves, column waves."""
    frequencies = 10000 ** -(torch.arange(width // 4, dtype=torch.float64) / (width // 4))
    angles = torch.arange(grid)[:, None] * frequencies
    waves = torch.cat([angles.sin(), angles.cos()], dim=1).float()
    table = torch.cat([waves.repeat_interleave(grid, dim=0), waves.repeat(grid, 1)], dim=1)
    return torch.cat([torch.zeros(1, width), table])


def _resized_as_published(table: Tensor, rows: int, columns: int) -> Tensor:
    """A position table [1, 1 + grid * grid, D] -> [1, 1 + rows * columns, D].

    Unlike timm, the published code does not antialias, and adds 0.1 to each side of the new grid.
    """
    grid = math.isqrt(table.shape[1] - 1)
    if rows == columns == grid:
        return table
    square = table[:, 1:].mT.unflatten(2, (grid, grid))  # [1, D, grid, grid]
    scales = ((rows + 0.1) / grid, (columns + 0.1) / grid)
    resized = F.interpolate(square, scale_factor=scales, mode="bicubic")  # [1, D, rows, columns]
    return torch.cat([table[:, :1], resized.flatten(2).mT], dim=1)


class ViT(nn.Module):
    """uint8 images [B, 3, H, W] -> patch tokens [B, rows * columns, width].

    `architecture` holds timm's img_size, patch_size, embed_dim, depth and num_heads. Positions are
    then sine-cosine waves. A foundation model's has further options, and its weights bring a table.
    """

    mean: Tensor
    std: Tensor
    _is_published = False

    def __init__(self, architecture: dict[str, Any], drop_path_rate: float = 0.0) -> None:
        from timm.models.vision_transformer import VisionTransformer

        super().__init__()
        self.architecture = architecture
        self.width = architecture["embed_dim"]
        self.patch_size = architecture["patch_size"]
        self.net = VisionTransformer(
            **architecture, num_classes=0, drop_path_rate=drop_path_rate, dynamic_img_size=True
        )
        nn.init.normal_(self.net.cls_token, std=0.02)
        if not is_foundation(architecture):
            table = _position_table(architecture["img_size"] // self.patch_size, self.width)
            self.net.pos_embed = nn.Parameter(table[None])
        self.net.get_parameter("pos_embed").requires_grad_(False)
        self.set_normalisation(IMAGENET_MEAN, IMAGENET_STD)

    def forward(self, images: Tensor) -> Tensor:
        encode = self._encode_as_published if self._is_published else self.net.forward_features
        tokens = encode((images - self.mean) / self.std)
        return tokens[:, self.net.num_prefix_tokens :]  # without the class token and registers

    def _encode_as_published(self, pixels: Tensor) -> Tensor:
        net: Any = self.net
        patches = net.patch_embed(pixels)  # [B, rows, columns, width]
        batch, rows, columns, _ = patches.shape
        tokens = torch.cat([net.cls_token.expand(batch, -1, -1), patches.flatten(1, 2)], dim=1)
        tokens = tokens + _resized_as_published(net.pos_embed, rows, columns)
        return net.norm(net.blocks(tokens))

    def follow_published_code(self) -> None:
        """At other image sizes, resize the position table as the published code does."""
        self._is_published = True

    def set_normalisation(self, mean: Sequence[float], std: Sequence[float]) -> None:
        """For pixels from 0 to 1: a value for each colour, or one for all."""
        for name, values in (("mean", mean), ("std", std)):
            scaled = 255 * torch.tensor(values).expand(3)
            self.register_buffer(name, scaled.view(3, 1, 1), persistent=False)

    def train_only_last(self, blocks: int) -> None:
        """Freeze all that comes before the last `blocks` blocks."""
        self.net.requires_grad_(False)
        self.net.blocks[-blocks:].requires_grad_(True)
        self.net.norm.requires_grad_(True)

    def use_checkpointing(self) -> None:
        self.net.set_grad_checkpointing()

    def fingerprint(self) -> str:
        """Equal weights give other tokens with other heads, or another resize of the positions."""
        return digest([of_weights(self), describe(self), self._is_published])


def describe(backbone: ViT) -> dict[str, Any]:
    """What a run or an export stores beside the weights."""
    mean = [round(value / 255, 6) for value in backbone.mean.flatten().tolist()]
    std = [round(value / 255, 6) for value in backbone.std.flatten().tolist()]
    return {"architecture": backbone.architecture, "mean": mean, "std": std}


def read_weights(path: Path) -> tuple[dict[str, Tensor], int | None]:
    """The tensors of a checkpoint, an export or a published file, named as in our checkpoints,
    and the number of attention heads if it is known: no tensor's shape shows it."""
    weights, heads, _ = _read_file(path)
    return weights, heads


def about_file(path: Path) -> dict[str, Any]:
    """What one of our files says about its model. A published file says nothing."""
    about = checkpoint.load(path, verify=False).get("about")
    if about is None and description_path(path).exists():
        about = read_json(description_path(path))
    return about if isinstance(about, dict) else {}


def _read_file(path: Path) -> tuple[dict[str, Tensor], int | None, bool]:
    """What `read_weights` returns, and whether the file is a published one."""
    saved = checkpoint.load(path)
    weights = checkpoint.weights_in(saved)
    for theirs, ours in _PUBLISHED_PREFIXES.items():
        weights = {re.sub(f"^{theirs}", ours, name): value for name, value in weights.items()}
    if "cls_token" in weights:  # a lone backbone, under timm's keys
        weights = {f"backbone.{_name_in_backbone(name)}": value for name, value in weights.items()}
    needed = ["backbone.net.pos_embed", "backbone.net.patch_embed.proj.weight"]
    if not all(name in weights for name in needed):
        raise UserError(f"{path} holds no ViT: it has no pos_embed, or no patch_embed.proj.weight")

    match about_file(path):
        case {"architecture": {"num_heads": int(heads)}}:
            return weights, heads, False
    # Other ViTs, such as DINO's, have the same keys, but their class token's position is not zero.
    table = weights["backbone.net.pos_embed"]
    if table[0, 0].any():
        return weights, None, False
    return weights, _PUBLISHED_HEADS.get(table.shape[-1]), True


def load_backbone(
    path: Path, momentum: bool = False, heads: int | None = None, build: Callable[..., ViT] = ViT
) -> ViT:
    """The online or momentum backbone of a file that `read_weights` takes, made by `build`."""
    weights, known_heads, is_published = _read_file(path)
    weights = _below(weights, "momentum_backbone." if momentum else "backbone.")
    if not weights:
        raise UserError(f"--branch momentum: {path} holds one backbone only. Leave the flag out.")

    width, _, patch_size, _ = weights["net.patch_embed.proj.weight"].shape
    heads = heads or known_heads
    if not heads or width % heads:
        raise UserError(f"{path} needs --heads: the number it was trained with, dividing {width}")
    sizes = {
        "img_size": patch_size * math.isqrt(weights["net.pos_embed"].shape[1] - 1),
        "patch_size": patch_size,
        "embed_dim": width,
        "depth": sum(name.endswith(".attn.qkv.weight") for name in _below(weights, "net.")),
        "num_heads": heads,
    }
    about = about_file(path)
    if is_foundation(about.get("architecture", {})):
        backbone = build(about["architecture"] | {"num_heads": heads})
        backbone.set_normalisation(about["mean"], about["std"])
    else:
        backbone = build(sizes)
    if is_published:
        backbone.follow_published_code()

    own = backbone.state_dict()
    for name in [name for name in weights if name not in own and not name.startswith("net.")]:
        log.warn(f"{path}: leaving out {name}, which this script's backbone does not have")
        del weights[name]
    checkpoint.load_weights(backbone, weights, path)
    return backbone


def restore_vit(args: Namespace, build: Callable[..., ViT]) -> ViT:
    """The backbone in --checkpoint, on the device. Its size is the default of --image_size."""
    path = checkpoint.find(args.checkpoint)
    heads = args.heads if "heads" in args.given else None
    backbone = load_backbone(path, args.branch == "momentum", heads, build)
    if "image_size" not in args.given or args.mode == "export":
        args.image_size = backbone.architecture["img_size"]
    if args.image_size % backbone.patch_size:
        raise UserError(f"--image_size must be a multiple of the patch size, {backbone.patch_size}")
    log.info(f"{path}: {backbone.architecture}")
    return backbone.to(distributed.device()).eval()


def start_from(model: Any, path: Path) -> None:
    """Load a whole model into the script's `model`, or a lone backbone into both its branches."""
    weights, heads = read_weights(path)
    if all(name.startswith("backbone.") for name in weights):
        for backbone in (model.backbone, model.momentum_backbone):
            checkpoint.load_weights(backbone, _below(weights, "backbone."), path)
    else:
        checkpoint.load_weights(model, weights, path)
    own = model.backbone.architecture["num_heads"]
    if heads != own:
        log.warn(f"--heads is {own}, but {path} was trained with {heads or 'an unknown number'}")
    log.info(f"starting from the {len(weights)} tensors of {path}")


def save_backbone(backbone: ViT, path: Path, **fields: Any) -> Path:
    """Write timm's keys, flat, as safetensors with these `fields` or as a PyTorch file. Return the
    JSON file beside it that gives the architecture and the input normalisation."""
    about = describe(backbone)
    weights = {_name_in_export(name): value.cpu() for name, value in backbone.state_dict().items()}
    if path.suffix.lower() == ".safetensors":
        checkpoint.save_safetensors(path, weights, about=about, **fields)
    else:
        checkpoint.save(path, weights)
    write_text(description_path(path), json.dumps(about, indent=2) + "\n")
    return description_path(path)


def _name_in_export(name: str) -> str:
    return name.removeprefix("net.") if name.startswith("net.") else _ADDED + name


def _name_in_backbone(name: str) -> str:
    return name.removeprefix(_ADDED) if name.startswith(_ADDED) else f"net.{name}"


def _below(weights: dict[str, Tensor], prefix: str) -> dict[str, Tensor]:
    return {name.removeprefix(prefix): weights[name] for name in weights if name.startswith(prefix)}


def description_path(path: Path) -> Path:
    """The JSON file that belongs beside the export at `path`."""
    return path.with_suffix(".vit.json")
