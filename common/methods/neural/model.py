"""A frozen image model that gives its embedding and, if asked, pooled maps of inner layers."""

import functools
import math
from argparse import Namespace
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from common import backbones, checkpoint, flags, log
from common.data.fingerprints import digest
from common.errors import UserError, refuse_if, some
from common.methods.neural.published import is_for_clip_reader, read_clip
from common.optim import count_parameters

CLIP = "vit_base_patch32_clip_quickgelu_224.openai"
_FLAG = "--backbone"


def is_local(backbone: str) -> bool:
    """Whether `--backbone` names files, here or on Hugging Face, and not one of timm's models."""
    suffixes = (".pt", ".pth", ".bin", ".safetensors")
    return ":" not in backbone and (
        "/" in backbone or backbone.endswith(suffixes) or Path(backbone).exists()
    )


def name_or_path(text: str) -> str:
    """The type of `--backbone`. A downloaded folder may bear the name of its timm model."""
    is_here = is_local(text) and Path(text).exists()
    return flags.path(text) if is_here else backbones.name_or_path(text)


class Tower(nn.Module):
    """Normalised images [B, 3, S, S] -> float32 features [B, width] of unit length.

    It is built from --backbone, --pretrained, --quick_gelu, --image_size, --layers and --grid.
    An `args.image_size` that was not given becomes the nearest that suits the backbone.
    Given the `spec` of an earlier tower, it reads no weights: the caller loads that tower's.
    """

    mean: Tensor
    std: Tensor

    def __init__(self, args: Namespace, spec: dict[str, Any] | None = None) -> None:
        super().__init__()
        self.net: Any
        if spec:
            self.net = backbones.build_backbone(spec, _FLAG)
        elif is_local(args.backbone):
            self.net, spec = _from_files(args)
        else:
            self.net, spec = _from_timm(args.backbone, args.pretrained, args.image_size)
        if not spec["projects"]:  # its head is a classifier, not CLIP's projection
            self.net.reset_classifier(0)
        self.spec = spec
        self.layers = list(args.layers or [])
        self.grid = args.grid
        config = spec if "mean" in spec else self.net.pretrained_cfg
        self.register_buffer("mean", torch.tensor(config["mean"]).float().view(-1, 1, 1))
        self.register_buffer("std", torch.tensor(config["std"]).float().view(-1, 1, 1))
        self.requires_grad_(False).eval()

        # During a forward pass, a hook on each of the layers leaves its pooled map here.
        self._maps: dict[str, Tensor] = {}
        self._in_transformers = "config" in spec
        modules = {layer: self._find(layer) for layer in self.layers}

        # One blank image shows how many features there are.
        blank = torch.zeros(1, 3, args.image_size, args.image_size)
        try:
            if self._in_transformers:
                self.net(blank)  # it counts its class tokens, which the hooks must leave out
            for layer, module in modules.items():
                module.register_forward_hook(functools.partial(self._pool, layer))
            parts = self.parts(blank)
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
        spec = self.spec.get("as_given", self.spec)
        return digest([spec, self.layers, self.layers and self.grid, *weights])

    def _find(self, layer: str) -> nn.Module:
        if self._in_transformers:
            root = self.net.model
            blocks, names = _numbered_parts(root)
        else:
            root = self.net
            blocks = "blocks"
            names = [info["module"] for info in getattr(root, "feature_info", [])]
        try:
            return root.get_submodule(f"{blocks}.{layer}" if layer.isdigit() else layer)
        except AttributeError as error:
            names = [name.removeprefix(f"{blocks}.") for name in names]
            raise UserError(
                f"--layers: the model has no {layer}. It has {some(names, 40)}"
            ) from error

    def _pool(self, layer: str, module: nn.Module, inputs: Any, output: Any) -> None:
        if self._in_transformers and not isinstance(output, Tensor):
            output = output[0]  # attention weights and the like follow
        problem = f"--layers: the output of {layer} is not a spatial map"
        refuse_if(not isinstance(output, Tensor) or output.ndim not in (3, 4), problem)

        if output.ndim == 3:  # a transformer's tokens
            tokens = output[:, getattr(self.net, "num_prefix_tokens", 0) :]  # [B, patches, C]
            side = math.isqrt(tokens.shape[1])
            refuse_if(side * side != tokens.shape[1], problem)
            output = tokens.transpose(1, 2).unflatten(2, (side, side))  # [B, C, side, side]
        elif self._has_channels_last(output):
            output = output.permute(0, 3, 1, 2)
        self._maps[layer] = F.adaptive_avg_pool2d(output.float(), self.grid).flatten(1)

    def _has_channels_last(self, maps: Tensor) -> bool:
        if self._in_transformers:  # it does not say, but the maps of a square image are square
            return maps.shape[2] != maps.shape[3]
        return getattr(self.net, "output_fmt", "NCHW") == "NHWC"


def _numbered_parts(model: nn.Module) -> tuple[str, list[str]]:
    """Where a model of transformers has its blocks or stages, and their names. They are taken to
    be the list of modules with the most weights."""
    modules = dict(model.named_modules())
    lists = [name for name in modules if isinstance(modules[name], nn.ModuleList)]
    largest = max(lists, key=lambda name: count_parameters(modules[name]), default="")
    return largest, [name for name, _ in modules[largest].named_children()]


# A tower's spec is the core's, and says whether the net "projects". Exports hold a fingerprint of
# it, so the keys that a timm name or a CLIP file gives, and their order, must stay.


def _from_timm(backbone: str, pretrained: bool, image_size: int) -> tuple[Any, dict[str, Any]]:
    net, complete = backbones.load_backbone(backbone, pretrained, _FLAG, img_size=image_size)
    projects = _projects(net)
    spec = {"name": backbone, "options": {"img_size": image_size}, "projects": projects}
    if ":" in backbone:  # building it by that name would need its config file
        spec = complete | {"projects": projects, "as_given": spec}
    return net, spec


def _from_files(args: Namespace) -> tuple[Any, dict[str, Any]]:
    path = backbones.model_path(args.backbone, _FLAG)
    if is_for_clip_reader(path):
        return _from_clip(path, args)
    refuse_if(args.quick_gelu is not None, "--quick_gelu is for a file of CLIP weights")

    nearest = backbones.nearest_size(str(path), _FLAG, args.image_size)
    _settle_size(args, nearest, "a multiple of its patch size")
    net, spec = backbones.load_backbone(str(path), True, _FLAG, img_size=args.image_size)
    if spec.get("config", {}).get("model_type") == "clip_vision_model":
        log.warn(f"{args.backbone} is used without CLIP's projection: no single file holds both")
    return net, spec | {"projects": _projects(net)}


def _from_clip(path: Path, args: Namespace) -> tuple[Any, dict[str, Any]]:
    options, weights = read_clip(path, args.quick_gelu)
    _settle_size(args, options["img_size"], "the size that it was trained at")
    spec = {"name": CLIP, "options": options, "projects": True}
    net = backbones.build_backbone(spec, _FLAG)
    checkpoint.load_weights(net, weights, path)
    log.info(f"{args.backbone}: {options['depth']} blocks with {options['act_layer']}")
    return net, spec


def _settle_size(args: Namespace, size: int, reason: str) -> None:
    """Put `size` in place of a default or a preset's --image_size, but never of the user's."""
    if size != args.image_size:
        need = f"{args.backbone} needs --image_size {size}, {reason}"
        refuse_if("image_size" in args.given, need)
        log.info(f"{need}: using that in place of {args.image_size}")
        args.image_size = size


def _projects(net: Any) -> bool:
    """Whether timm's head is CLIP's projection."""
    config = getattr(net, "pretrained_cfg", {})
    name = config.get("architecture", "")
    tag = config.get("tag") or ""
    if tag == "openai" and name.startswith("vit") and "quickgelu" not in name:
        log.warn(f"OpenAI trained with QuickGELU, and {name} has GELU: use its quickgelu variant")
    return "clip" in name + tag and "ft_in" not in tag
