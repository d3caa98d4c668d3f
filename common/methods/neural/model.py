"""A frozen image model that gives its embedding and, if asked, pooled maps of inner layers."""

import functools
import math
from argparse import Namespace
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from common import checkpoint, flags, log
from common.backbones import create_timm_model
from common.data.files import digest
from common.errors import UserError, some
from common.methods.neural.published import read_clip

CLIP = "vit_base_patch32_clip_quickgelu_224.openai"


def is_local(backbone: str) -> bool:
    """Whether `--backbone` names a file or folder, and not one of timm's models."""
    suffixes = (".pt", ".pth", ".bin", ".safetensors")
    return ":" not in backbone and (
        "/" in backbone or backbone.endswith(suffixes) or Path(backbone).exists()
    )


def name_or_path(text: str) -> str:
    """The type of `--backbone`."""
    return flags.path(text) if is_local(text) else text


class Tower(nn.Module):
    """Normalised images [B, 3, S, S] -> float32 features [B, width] of unit length.

    It is built from --backbone, --pretrained, --quick_gelu, --image_size, --layers and --grid.
    Given the `spec` of an earlier tower, it reads no weights: the caller loads that tower's.
    """

    mean: Tensor
    std: Tensor

    def __init__(self, args: Namespace, spec: dict[str, Any] | None = None) -> None:
        super().__init__()
        self.net: Any
        if spec:
            self.net = create_timm_model(spec["name"], False, "--backbone", **spec["options"])
        elif is_local(args.backbone):
            self.net, spec = _from_file(args.backbone, args.quick_gelu, args.image_size)
        else:
            self.net, spec = _from_timm(args.backbone, args.pretrained, args.image_size)
        if not spec["projects"]:  # its head is a classifier, not CLIP's projection
            self.net.reset_classifier(0)
        self.spec = spec
        self.layers = list(args.layers or [])
        self.grid = args.grid
        config = self.net.pretrained_cfg
        self.register_buffer("mean", torch.tensor(config["mean"]).float().view(-1, 1, 1))
        self.register_buffer("std", torch.tensor(config["std"]).float().view(-1, 1, 1))

        # During a forward pass, a hook on each of the layers leaves its pooled map here.
        self._maps: dict[str, Tensor] = {}
        for layer in self.layers:
            self._find(layer).register_forward_hook(functools.partial(self._pool, layer))
        self.requires_grad_(False).eval()

        # One blank image shows how many features there are.
        try:
            parts = self.parts(torch.zeros(1, 3, args.image_size, args.image_size))
        except (AssertionError, RuntimeError, ValueError) as error:
            raise UserError(
                f"--image_size: {args.backbone} cannot take {args.image_size} pixels ({error})"
            ) from error
        self.embedding_width: int = parts[0].shape[1]
        self.width: int = sum(part.shape[1] for part in parts)

    def train(self, mode: bool = True) -> "Tower":
        return super().train(False)

    def normalise(self, pixels: Tensor) -> Tensor:
        """From values of 0 to 255 to what the model expects."""
        return (pixels / 255 - self.mean) / self.std

    def parts(self, images: Tensor) -> list[Tensor]:
        """The embedding, then each layer's pooled map: all [B, features], and not yet scaled."""
        if images.is_cuda:
            images = images.contiguous(memory_format=torch.channels_last)
        embedding = self.net(images).float()
        if silent := [layer for layer in self.layers if layer not in self._maps]:
            raise UserError(f"--layers: the model never calls {some(silent)}; name a part of it")
        return [embedding, *(self._maps.pop(layer) for layer in self.layers)]

    def join(self, parts: list[Tensor]) -> Tensor:
        """One vector of unit length, in which every part is equally long."""
        unit_parts = [F.normalize(part, dim=1) for part in parts]
        return torch.cat(unit_parts, dim=1) / math.sqrt(len(parts))

    def forward(self, images: Tensor) -> Tensor:
        return self.join(self.parts(images))

    def fingerprint(self) -> str:
        """Changes with anything in the tower that changes its features."""
        weights = [value.cpu().numpy() for value in self.state_dict().values()]
        return digest([self.spec, self.layers, self.layers and self.grid, *weights])

    def _find(self, layer: str) -> nn.Module:
        try:
            return self.net.get_submodule(f"blocks.{layer}" if layer.isdigit() else layer)
        except AttributeError as error:
            names = [info["module"] for info in getattr(self.net, "feature_info", [])]
            names = [name.removeprefix("blocks.") for name in names]
            raise UserError(
                f"--layers: the model has no {layer}. It has {some(names, 40)}"
            ) from error

    def _pool(self, layer: str, module: nn.Module, inputs: Any, output: Any) -> None:
        if isinstance(output, Tensor) and output.ndim == 3:  # a transformer's tokens
            tokens = output[:, getattr(self.net, "num_prefix_tokens", 0) :]  # [B, patches, C]
            side = math.isqrt(tokens.shape[1])
            output = tokens.transpose(1, 2).unflatten(2, (side, side))  # [B, C, side, side]
        elif not isinstance(output, Tensor) or output.ndim != 4:
            raise UserError(f"--layers: the output of {layer} is not a spatial map")
        elif getattr(self.net, "output_fmt", "NCHW") == "NHWC":
            output = output.permute(0, 3, 1, 2)
        self._maps[layer] = F.adaptive_avg_pool2d(output.float(), self.grid).flatten(1)


def _from_timm(backbone: str, pretrained: bool, image_size: int) -> tuple[Any, dict[str, Any]]:
    options = {"img_size": image_size}
    net = create_timm_model(backbone, pretrained, "--backbone", **options)
    name = net.pretrained_cfg["architecture"]
    tag = net.pretrained_cfg.get("tag") or ""
    if tag == "openai" and name.startswith("vit") and "quickgelu" not in name:
        log.warn(f"OpenAI trained with QuickGELU, and {name} has GELU: use its quickgelu variant")
    projects = "clip" in name + tag and "ft_in" not in tag  # then timm's head is CLIP's projection
    return net, {"name": backbone, "options": options, "projects": projects}


def _from_file(path: str, quick_gelu: bool | None, image_size: int) -> tuple[Any, dict[str, Any]]:
    options, weights = read_clip(Path(path), quick_gelu)
    if options["img_size"] != image_size:
        raise UserError(f"{path} needs --image_size {options['img_size']}")
    net = create_timm_model(CLIP, False, "--backbone", **options)
    checkpoint.load_weights(net, weights, path)
    log.info(f"{path}: {options['depth']} blocks with {options['act_layer']}")
    return net, {"name": CLIP, "options": options, "projects": True}
