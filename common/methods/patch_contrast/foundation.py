"""An --init that brings its own architecture: a foundation model, or what was adapted from one."""

from argparse import Namespace
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from common import backbones, checkpoint, flags, log
from common.cli import Parser
from common.errors import refuse_if
from common.methods.patch_contrast.model import (
    SIZES,
    ViT,
    about_file,
    is_foundation,
    read_weights,
    start_from,
)

ADAPT = {  # --preset adapt; the architecture and the cells follow --init
    "epochs": 3,
    "head_epochs": 1.0,
    "warmup_epoch": 0.25,
    "batch_size": 16,
    "lr_base": 0.016,
    "backbone_lr_scale": 0.1,
    "train_blocks": 4,
    "weight_decay": 0.0,
    "weight_decay_end": 0.0,
    "drop_path_rate": 0.0,
    "momentum_rate": 0.99,
    "temp": 0.5,
    "pairs": [64, 4, 1],
    "skip_cells": False,
    "mlp_dim": 512,
    "projector_depth": 2,
    "head_activation": "gelu",
    "jitter_strength": [0.2, 0.2, 0.1, 0.02],
    "greyscale": 0.0,
    "blur": [0.0, 0.0],
    "solarize": [0.0, 0.0],
}
_SIZE_FLAGS = {  # and timm's names for them
    "patch_size": "patch_size",
    "width": "embed_dim",
    "depth": "depth",
    "heads": "num_heads",
}


class Foundation(NamedTuple):
    architecture: dict[str, Any]  # keyword arguments for timm's VisionTransformer
    mean: list[float]
    std: list[float]
    weights: dict[str, Tensor]  # under timm's keys; none if the run resumes


def name_or_path(text: str) -> str:
    """The type of --init. A run folder may bear the name of a timm model."""
    return flags.path(text) if Path(text).exists() else backbones.name_or_path(text)


def read(args: Namespace) -> Foundation | None:
    """The backbone of --init, to which this sets the flags for sizes and cells.

    None if the flags give the architecture. A resumed run does not look at --init.
    """
    if not args.init:
        return None
    if args.resume_from:
        about = checkpoint.load(args.resume_from, verify=False).get("about", {})
        if not is_foundation(about.get("architecture", {})):
            return None
        return Foundation(about["architecture"], about["mean"], about["std"], {})
    if args.preset != "adapt" and _is_sized_by_flags(Path(args.init)):
        return None

    net, spec = backbones.load_backbone(
        args.init, True, "--init", img_size=args.image_size, num_classes=0
    )
    architecture = _architecture_of(net, args.image_size, args.init)
    _take_sizes(args, architecture)
    _take_cells(args)
    log.info(f"--init {args.init}: {architecture}, with --cells {args.cells}")
    # Rounded as a checkpoint stores them, so that a resumed run normalises alike.
    mean = [round(value, 6) for value in spec["mean"]]
    std = [round(value, 6) for value in spec["std"]]
    return Foundation(architecture, mean, std, net.state_dict())


def start(model: Any, source: Foundation, args: Namespace) -> None:
    """Put `source` into both branches of the script's `model`. A checkpoint brings heads too."""
    for backbone in (model.backbone, model.momentum_backbone):
        backbone.set_normalisation(source.mean, source.std)
        if source.weights:
            checkpoint.load_weights(backbone.net, source.weights, args.init)
    if args.resume_from or not _is_file_or_run(Path(args.init)):
        return
    path = checkpoint.find(args.init)
    if "architecture" not in about_file(path):  # another script's
        return
    weights, _ = read_weights(path)
    if _shapes(weights) == _shapes(model.state_dict()):
        start_from(model, path)
        return
    for backbone in (model.backbone, model.momentum_backbone):
        own = backbone.state_dict()
        for name in own:  # the layers that an edited `make_backbone` adds to timm's
            if not name.startswith("net.") and f"backbone.{name}" in weights:
                own[name] = weights[f"backbone.{name}"]
        checkpoint.load_weights(backbone, own, path)
    if any(name.startswith("projectors.") for name in weights):
        log.info(f"{path} has other heads or another --image_size, so only its backbone is used")


def keep_taken_flags(parser: Parser, args: Namespace) -> None:
    """When the same command continues a run, restore the flags that `read` set at its start."""
    if args.mode == "train" and args.init:
        parser.inherit(args, None, [*_SIZE_FLAGS, "cells", "pairs"])


def _shapes(weights: dict[str, Tensor]) -> dict[str, torch.Size]:
    return {name: value.shape for name, value in weights.items()}


def _is_file_or_run(path: Path) -> bool:
    """As opposed to a model's name, or a folder that timm or transformers wrote."""
    return path.is_absolute() and not backbones.is_hub_folder(path)


def _is_sized_by_flags(path: Path) -> bool:
    """Published files, bare weights, and what this script has trained from scratch."""
    if not _is_file_or_run(path):
        return False
    about = about_file(checkpoint.find(path))
    return not about or ("architecture" in about and not is_foundation(about["architecture"]))


def _architecture_of(net: Any, image_size: int, source: str) -> dict[str, Any]:
    """Keyword arguments that build `net` again. Equal tokens prove it, since equal keys do not."""
    from timm.models.vision_transformer import Block, VisionTransformer

    refusal = (
        f"--init {source} is not a plain ViT, such as DINO, DINOv2, MAE or timm's "
        "vit_small_patch16_224"
    )
    is_vit = isinstance(net, VisionTransformer) and hasattr(net.patch_embed, "proj")
    refuse_if(not is_vit or not isinstance(net.blocks[0], Block), refusal)
    block = net.blocks[0]
    patch_size = net.patch_embed.patch_size[0]
    refuse_if(
        image_size % patch_size,
        f"--image_size {image_size} must be a multiple of {patch_size}, the patch size of --init",
    )
    architecture = {
        "img_size": image_size,
        "patch_size": patch_size,
        "embed_dim": net.embed_dim,
        "depth": len(net.blocks),
        "num_heads": block.attn.num_heads,
        "mlp_ratio": block.mlp.fc2.in_features / net.embed_dim,
        "qkv_bias": block.attn.qkv.bias is not None,
        "init_values": 1.0 if hasattr(block.ls1, "gamma") else None,  # LayerScale
        "reg_tokens": net.num_reg_tokens,
        "no_embed_class": net.no_embed_class,
    }

    rebuilt = ViT(architecture).net.eval()
    same_tensors = _shapes(rebuilt.state_dict()) == _shapes(net.state_dict())
    refuse_if(not same_tensors, f"{refusal}: it has other layers")
    rebuilt.load_state_dict(net.state_dict())
    pixels = torch.randn(1, 3, image_size, image_size)
    with torch.no_grad():
        ours = rebuilt.forward_features(pixels)
        theirs = net.eval().forward_features(pixels)
    same_tokens = torch.allclose(ours, theirs, rtol=1e-4, atol=1e-4)
    refuse_if(not same_tokens, f"{refusal}: its weights give other tokens in one")
    return architecture


def _take_sizes(args: Namespace, architecture: dict[str, Any]) -> None:
    if "arch" in args.given:
        width, depth, _ = SIZES[args.arch]
        asked = (args.width or width, args.depth or depth)
        found = (architecture["embed_dim"], architecture["depth"])
        refuse_if(
            asked != found,
            f"--arch {args.arch} contradicts --init {args.init}, which has width {found[0]} and "
            f"depth {found[1]}. Leave the flag out.",
        )
    for flag, name in _SIZE_FLAGS.items():
        value = getattr(args, flag)
        refuse_if(
            flag in args.given and value not in (None, architecture[name]),
            f"--{flag} {value} contradicts --init {args.init}, which has {architecture[name]}. "
            "Leave the flag out.",
        )
        setattr(args, flag, architecture[name])


def _take_cells(args: Namespace) -> None:
    """One patch, two patches and half the view, as published. In a small view, two coincide."""
    if "cells" in args.given:
        return
    refuse_if(
        args.image_size % (2 * args.patch_size),
        f"--image_size {args.image_size} is an odd number of {args.patch_size} px patches. "
        f"Choose a multiple of {2 * args.patch_size}, or give --cells and --pairs.",
    )
    args.cells = sorted({args.patch_size, 2 * args.patch_size, args.image_size // 2})
    if "pairs" not in args.given:
        args.pairs = args.pairs[: len(args.cells)]
