"""timm's ViT with a fixed position table, and the weights that --init and --checkpoint name."""

import math
from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from common import backbones, checkpoint, log
from common.data.images import IMAGENET_MEAN, IMAGENET_STD
from common.data.tables import read_json
from common.errors import refuse_if
from common.methods.patch_contrast import published
from common.precision import evaluating

ABOUT_SUFFIX = ".vit.json"  # of the file beside an export that holds `ViT.about`
_ADDED = "added."  # in an export, marks the tensors that an edited backbone has beside timm's


def is_foundation(architecture: dict[str, Any]) -> bool:
    """Whether it has more of timm's options than the five sizes that flags give."""
    return "no_embed_class" in architecture


def _position_table(grid: int, width: int) -> Tensor:
    """[1 + grid * grid, width]: zeros for the class token; then row waves, column waves."""
    frequencies = 10000 ** -(torch.arange(width // 4, dtype=torch.float64) / (width // 4))
    angles = torch.arange(grid)[:, None] * frequencies
    waves = torch.cat([angles.sin(), angles.cos()], dim=1).float()
    table = torch.cat([waves.repeat_interleave(grid, dim=0), waves.repeat(grid, 1)], dim=1)
    return torch.cat([torch.zeros(1, width), table])


class ViT(nn.Module):
    """uint8 images [B, 3, H, W] -> patch tokens [B, rows * columns, width].

    `architecture` holds timm's options. Positions are sine-cosine waves, or a foundation model's.
    """

    is_published = False  # then positions are resized as the published code does it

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

    @staticmethod
    def sizes(side: int, patch: int, width: int, depth: int, heads: Any) -> dict[str, Any]:
        """The part of an `architecture` that every ViT has, under timm's names."""
        names = ("img_size", "patch_size", "embed_dim", "depth", "num_heads")
        return dict(zip(names, (side, patch, width, depth, heads), strict=True))

    def forward(self, images: Tensor) -> Tensor:
        pixels = (images - self.mean) / self.std
        if self.is_published:
            tokens = published.forward_features(self.net, pixels)
        else:
            tokens = self.net.forward_features(pixels)
        return tokens[:, self.net.num_prefix_tokens :]  # without the class token and registers

    def set_normalisation(self, mean: Sequence[float], std: Sequence[float]) -> None:
        """For pixels from 0 to 1. They are rounded as in `about`, so that a resume is exact."""
        means, stds = (torch.tensor([round(x, 6) for x in each]).expand(3) for each in (mean, std))
        self.mean = nn.Buffer((255 * means).view(3, 1, 1), persistent=False)
        self.std = nn.Buffer((255 * stds).view(3, 1, 1), persistent=False)

    def about(self) -> dict[str, Any]:
        """What a run or an export stores beside the weights."""
        mean = [round(value / 255, 6) for value in self.mean.flatten().tolist()]
        std = [round(value / 255, 6) for value in self.std.flatten().tolist()]
        return {"architecture": self.architecture, "mean": mean, "std": std}

    def exported(self) -> dict[str, Tensor]:
        """The weights under timm's keys."""
        return {
            name.removeprefix("net.") if name.startswith("net.") else _ADDED + name: value.cpu()
            for name, value in self.state_dict().items()
        }


def tokens_of(backbone: nn.Module, images: Tensor, args: Namespace) -> Tensor:
    """[B, N, D] in float32, as evaluation and prediction see them."""
    with evaluating(backbone, args):
        return backbone(images).float()


class Source(NamedTuple):
    """Weights, named as in our checkpoints, with all that it takes to build their backbone."""

    name: str
    weights: dict[str, Tensor]
    architecture: dict[str, Any]
    about: dict[str, Any]  # "mean" and "std", if the source states them
    is_published: bool = False

    def restore(self, backbone: ViT, branch: str) -> None:
        """Load the "online" or "momentum" backbone, exactly as it is."""
        weights = self._below("backbone." if branch == "online" else "momentum_backbone.")
        refuse_if(not weights, f"--branch momentum: {self.name} holds one backbone only")
        self._load(backbone, weights)
        backbone.is_published = self.is_published

    def start(self, model: Any) -> None:
        """Put the backbone into both branches of the script's `model`, and the rest if it fits."""
        weights = self._below("backbone.")
        table = weights["net.pos_embed"]
        weights["net.pos_embed"] = backbones.fit_positions(table, model.backbone.net)
        own = model.backbone.state_dict()
        added = {name: own[name] for name in own if not name.startswith("net.")}  # by an edit
        self._load(model.backbone, added | weights)
        self._load(model.momentum_backbone, added | weights)

        has_heads = bool(self._below("projectors."))
        shapes = {name: value.shape for name, value in model.state_dict().items()}
        fits = has_heads and all(shapes.get(name) == x.shape for name, x in self.weights.items())
        if fits:
            model.load_state_dict(self.weights, strict=False)  # an edit may have added a head
        log.info(
            f"{self.name} gives the backbone{' and the heads' if fits else '. The heads are new'}"
        )

    def _load(self, backbone: ViT, weights: dict[str, Tensor]) -> None:
        checkpoint.load_weights(backbone, weights, self.name)
        if "mean" in self.about:
            backbone.set_normalisation(self.about["mean"], self.about["std"])

    def _below(self, prefix: str) -> dict[str, Tensor]:
        names = [name for name in self.weights if name.startswith(prefix)]
        return {name.removeprefix(prefix): self.weights[name] for name in names}


def is_own(source: str) -> bool:
    """Whether it is a run or a file of this method, rather than a foundation model."""
    path = Path(source)
    if not path.is_absolute() or backbones.is_hub_folder(path):
        return False
    about = checkpoint.load(checkpoint.find(path), verify=False).get("about")
    return not about or "architecture" in about  # a tagger or an encoder says other things


def read_file(source: str | Path, heads: int | None = None) -> Source:
    """A run, a checkpoint, an export or a published file. `heads` is for one that does not say."""
    path = checkpoint.find(source)
    saved = checkpoint.load(path)
    weights = checkpoint.renamed(checkpoint.weights_in(saved), published.NAMES)
    if "cls_token" in weights:  # a lone backbone, under timm's keys
        weights = {_name_in_run(name): value for name, value in weights.items()}
    beside = path.with_suffix(ABOUT_SUFFIX)
    about = saved.get("about") or (read_json(beside) if beside.exists() else {})
    if "architecture" in about:
        stated = about["architecture"]["num_heads"]
        refuse_if(heads not in (None, stated), f"--heads {heads}: {path} has {stated}")
        return Source(str(path), weights, about["architecture"], about)

    needed = ["backbone.net.pos_embed", "backbone.net.patch_embed.proj.weight"]
    refuse_if(not weights.keys() >= set(needed), f"{path} holds no ViT with timm's keys")
    table, projection = (weights[name] for name in needed)
    width, _, patch_size, _ = projection.shape
    # Other ViTs, such as DINO's, have the same keys, but their class token's position is not zero.
    is_published = not table[0, 0].any()
    heads = heads or (published.HEADS.get(width) if is_published else None)
    refuse_if(not heads or width % heads, f"{path} needs --heads: the number it was trained with")
    blocks = {name.split(".")[3] for name in weights if name.startswith("backbone.net.blocks.")}
    side = patch_size * math.isqrt(table.shape[1] - 1)
    architecture = ViT.sizes(side, patch_size, width, len(blocks), heads)
    return Source(str(path), weights, architecture, {}, is_published)


def read_init(source: str, image_size: int, heads: int | None) -> Source:
    """What --init names, with its architecture set to `image_size`."""
    if is_own(source):
        found = read_file(source, heads)
        return found._replace(architecture=found.architecture | {"img_size": image_size})
    net, spec = backbones.load_backbone(source, True, "--init", img_size=image_size, num_classes=0)
    weights = {_name_in_run(name): value for name, value in net.state_dict().items()}
    return Source(source, weights, _architecture_of(net, image_size, source), spec)


def _architecture_of(net: Any, image_size: int, source: str) -> dict[str, Any]:
    """Keyword arguments that build `net` again. Equal tokens prove it, since equal keys do not."""
    from timm.models.vision_transformer import Block, VisionTransformer

    refusal = f"--init {source} is not a plain ViT, such as DINO, DINOv2 or MAE"
    is_vit = isinstance(net, VisionTransformer) and hasattr(net.patch_embed, "proj")
    refuse_if(not is_vit or not isinstance(net.blocks[0], Block), refusal)
    block = net.blocks[0]
    patch_size = net.patch_embed.patch_size[0]
    refuse_if(image_size % patch_size, f"--image_size must be a multiple of {patch_size} here")
    sizes = ViT.sizes(image_size, patch_size, net.embed_dim, len(net.blocks), block.attn.num_heads)
    architecture = sizes | {
        "mlp_ratio": block.mlp.fc2.in_features / net.embed_dim,
        "qkv_bias": block.attn.qkv.bias is not None,
        "init_values": 1.0 if hasattr(block.ls1, "gamma") else None,  # LayerScale
        "reg_tokens": net.num_reg_tokens,
        "no_embed_class": net.no_embed_class,
    }

    rebuilt = ViT(architecture).net
    checkpoint.load_weights(rebuilt, net.state_dict(), f"{refusal}: it has other layers, and")
    pixels = torch.randn(1, 3, image_size, image_size)
    with torch.no_grad():
        ours, theirs = (each.eval().forward_features(pixels) for each in (rebuilt, net))
    same_tokens = torch.allclose(ours, theirs, rtol=1e-4, atol=1e-4)
    refuse_if(not same_tokens, f"{refusal}: its weights give other tokens in one")
    return architecture


def _name_in_run(exported: str) -> str:
    is_added = exported.startswith(_ADDED)
    return f"backbone.{exported.removeprefix(_ADDED)}" if is_added else f"backbone.net.{exported}"
