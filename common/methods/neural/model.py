"""The frozen models: an image model with its inner maps, its stand-in for the user's own features,
and the image-text model that puts --phrases and the bank's images into one space."""

import functools
import math
from argparse import Namespace
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from common import backbones, checkpoint, log, optim, words
from common.data.fingerprints import digest, hashes
from common.errors import UserError, refuse_if, some
from common.methods.neural import matrices, published

_FLAG = "--backbone"
_TOWER_FLAGS = ("backbone", "pretrained", "quick_gelu", "image_size", "layers", "grid")


class Tower(nn.Module):
    """Normalised images [B, 3, S, S] -> float32 features [B, width] of unit length.

    Given the `spec` of an earlier tower, it reads no weights: the caller loads that tower's.
    """

    mean: Tensor
    std: Tensor

    def __init__(self, args: Namespace, spec: dict | None = None, is_older: bool = False) -> None:
        super().__init__()
        net, spec = (backbones.build_backbone(spec, _FLAG), spec) if spec else _load(args, is_older)
        if not spec["projects"]:  # its head is a classifier, not CLIP's projection
            net.reset_classifier(0)
        self.net, self.spec, self.grid = net, spec, args.grid
        config = spec if "mean" in spec else self.net.pretrained_cfg
        self.register_buffer("mean", torch.tensor(config["mean"]).float().view(-1, 1, 1))
        self.register_buffer("std", torch.tensor(config["std"]).float().view(-1, 1, 1))
        self.requires_grad_(False).eval()

        # During a forward pass, a hook on each of the layers leaves its pooled map here, if any.
        self._maps: dict[str, Tensor] = {}
        self._in_transformers = "config" in spec
        modules = self._find(args.layers or [])
        self.layers = list(modules)

        # One blank image shows how many features there are.
        blank = torch.zeros(1, 3, args.image_size, args.image_size)
        try:
            if self._in_transformers:
                self.net(blank)  # it counts its class tokens, which the hooks must leave out
            for layer, module in modules.items():
                module.register_forward_hook(functools.partial(self._pool, layer))
            if args.layers in (["auto"], ["all"]):  # some blocks have no map
                self.net(blank)
                self.layers = [layer for layer in modules if layer in self._maps]
                refuse_if(args.layers == ["all"] and not self.layers, "--layers: none is spatial")
            parts = self.parts(blank)
        except (AssertionError, RuntimeError, ValueError) as error:
            raise UserError(f"{args.backbone} cannot take this --image_size: {error}") from error
        self.widths: list[int] = [part.shape[1] for part in parts]
        self.embedding_width, self.width = self.widths[0], sum(self.widths)

    def train(self, mode: bool = True) -> "Tower":
        return super().train(False)

    def normalise(self, pixels: Tensor) -> Tensor:
        """From values of 0 to 255 to what the model expects."""
        return (pixels / 255 - self.mean) / self.std

    def parts(self, images: Tensor) -> list[Tensor]:
        """The embedding, then each layer's pooled map: all [B, features], and not yet scaled."""
        embedding = self.net(images.contiguous(memory_format=torch.channels_last)).float()
        if silent := [layer for layer in self.layers if layer not in self._maps]:
            raise UserError(f"--layers: no spatial map comes out of {some(silent)}; name another")
        return [embedding, *(self._maps.pop(layer) for layer in self.layers)]

    def join(self, parts: list[Tensor]) -> Tensor:
        """One vector of unit length, in which every part is equally long."""
        return torch.cat([F.normalize(part, dim=1) for part in parts], 1) / math.sqrt(len(parts))

    def forward(self, images: Tensor) -> Tensor:
        return self.join(self.parts(images))

    def fingerprint(self) -> str:
        """Changes with anything in the tower that changes its features."""
        weights = [value.cpu().numpy() for value in self.state_dict().values()]
        spec = self.spec.get("as_given", self.spec)
        return digest([spec, self.layers, self.layers and self.grid, *weights])

    def _find(self, layers: list[str]) -> dict[str, nn.Module]:
        """The modules that --layers names. A block goes by its number too."""
        root = self.net.model if self._in_transformers else self.net
        modules = dict(root.named_modules())
        blocks, names = "blocks", [info["module"] for info in getattr(root, "feature_info", [])]
        if self._in_transformers:  # its blocks or stages are the list with the most weights
            lists = [name for name in modules if isinstance(modules[name], nn.ModuleList)]
            blocks = max(lists, key=lambda name: optim.count_parameters(modules[name]), default="")
            names = [f"{blocks}.{name}" for name, _ in modules[blocks].named_children()]
        names = [name.removeprefix(f"{blocks}.") for name in names if name in modules]
        modules |= {name.removeprefix(f"{blocks}."): x for name, x in modules.items()}
        if layers == ["auto"]:  # the last of each quarter of the model's depth
            layers = [names[math.ceil(len(names) * k / 4) - 1] for k in (1, 2, 3, 4) if names]
        elif layers == ["all"]:
            layers = names
        unknown = some(layer for layer in layers if layer not in modules)
        refuse_if(unknown, f"--layers: the model has no {unknown}. It has {some(names, 40)}")
        return {layer: modules[layer] for layer in layers}

    def _pool(self, layer: str, module: nn.Module, inputs: Any, output: Any) -> None:
        if self._in_transformers and not isinstance(output, Tensor):
            output = output[0]  # attention weights and the like follow
        if not isinstance(output, Tensor) or output.ndim not in (3, 4):
            return
        if output.ndim == 3:  # a transformer's tokens
            tokens = output[:, getattr(self.net, "num_prefix_tokens", 0) :]  # [B, patches, C]
            side = math.isqrt(tokens.shape[1])
            if side * side != tokens.shape[1]:
                return
            output = tokens.transpose(1, 2).unflatten(2, (side, side))  # [B, C, side, side]
        elif getattr(self.net, "output_fmt", "") == "NHWC" or output.shape[2] != output.shape[3]:
            output = output.permute(0, 3, 1, 2)  # transformers does not say, but maps are square
        self._maps[layer] = F.adaptive_avg_pool2d(output.float(), self.grid).flatten(1)


def _load(args: Namespace, is_older: bool) -> tuple[Any, dict]:
    """--backbone and its spec, which is the core's and says whether the net "projects". Exports
    hold a fingerprint of the spec, so its keys and their order must stay."""
    source, given = args.backbone, {"img_size": args.image_size}
    if not backbones.is_timm_name(source):
        source = str(path := backbones.model_path(source, _FLAG))
        file = published.clip_file(path)
        if file and (is_older or not backbones.is_for_timm(path)):
            options, weights = published.read_clip(file, args.quick_gelu)
            spec: dict = {"name": backbones.CLIP, "options": options, "projects": True}
            if not is_older:  # a projection has no bias
                spec["projects"] = not weights["head.bias"].any()
                spec |= backbones.normalisation(file.parent)
            net = backbones.build_backbone(spec, _FLAG)
            checkpoint.load_weights(net, weights, file)
            log.info(f"{args.backbone}: {options['depth']} blocks with {options['act_layer']}")
            return net, spec
    refuse_if(args.quick_gelu is not None, "--quick_gelu is for a file of CLIP weights")
    net, spec = backbones.load_backbone(source, args.pretrained, _FLAG, is_older, **given)
    if spec.get("config", {}).get("model_type") == "clip_vision_model":
        log.warn(f"{args.backbone} is used without CLIP's projection: no single file holds both")

    name, tag = (net.pretrained_cfg.get(key) or "" for key in ("architecture", "tag"))
    if tag == "openai" and name.startswith("vit") and "quickgelu" not in name and not is_older:
        given["act_layer"] = "quick_gelu"  # as OpenAI trained it
        net, spec = backbones.load_backbone(source, args.pretrained, _FLAG, **given)
    projects = "clip" in name + tag and "ft_in" not in tag
    if not backbones.is_timm_name(args.backbone):
        return net, spec | {"projects": projects}
    as_given = {"name": source, "options": given, "projects": projects}
    # Building hf-hub:NAME by that name would need its config file.
    return net, spec | {"projects": projects, "as_given": as_given} if ":" in source else as_given


def suitable_size(backbone: str, size: int) -> int:
    """The image size nearest to `size` that a local backbone takes."""
    if file := published.clip_file(backbones.model_path(backbone, _FLAG)):
        return published.read_clip(file, None)[0]["img_size"]
    return backbones.nearest_size(backbone, _FLAG, size)


class FeatureScaler(Tower):
    """The tower of a model without images: given features [B, D] -> [B, D].

    It centres them and divides all by one number, so that rows are about as long as a backbone's,
    which the default penalties and learning rate expect. As built, it changes nothing.
    """

    def __init__(self, width: int) -> None:
        nn.Module.__init__(self)  # there is no backbone to build
        self.width, self.embedding_width, self.layers = width, width, []
        self.spec = {"name": None, "is_given": True, "width": width}
        self.register_buffer("mean", torch.zeros(width))
        self.register_buffer("std", torch.ones(()))

    def fit(self, features: Tensor) -> None:
        variance, self.mean = torch.var_mean(features, dim=0, correction=0)
        refuse_if(not variance.any(), "--features: all training stimuli have the same features")
        self.std = variance.double().sum().sqrt().float()

    def forward(self, images: Any) -> Tensor:
        """Its input is a matrix or a list of rows, under the name that a `Tower` has for it."""
        rows = np.asarray(images.detach().cpu() if isinstance(images, Tensor) else list(images))
        problem = f"the model takes (stimuli, {self.width}) features, and no images or {rows.shape}"
        refuse_if(rows.dtype.kind not in "fiub" or rows.shape[1:] != (self.width,), problem)
        return (torch.from_numpy(rows).float() - self.mean.cpu()) / self.std.cpu()


def rebuild(saved: dict[str, Any], args: Namespace, path: Path) -> Tower:
    """A checkpoint's tower, without its weights. The flags must not ask for another."""
    for name in _TOWER_FLAGS if args.mode != "train" else ():  # a resume has its own check
        problem = f"{path} holds its backbone, fitted with --{name} {saved['args'][name]}"
        refuse_if(getattr(args, name) != saved["args"][name], f"{problem}. Leave that flag out.")
    spec = saved["about"]["tower"]
    return FeatureScaler(spec["width"]) if spec.get("is_given") else Tower(args, spec)


def for_read_out(saved: dict[str, Any], width: int, args: Namespace, path: Path) -> Tower:
    """The tower that the flags give a .chkpt. One that we exported holds its fingerprint."""
    if saved.get("args", {}).get("features"):
        return FeatureScaler(width)  # an export's weights are for unscaled features
    tower = Tower(args, is_older=saved.get("seen", {}).get("is_older", False))
    problem = f"{path} was fitted on other features than --backbone {args.backbone} gives"
    refuse_if("tower" in saved and saved["tower"] != tower.fingerprint(), problem)
    return tower


class Phrases:
    """The `texts`, and their `embeddings` [phrases, width] of length 1, on the CPU."""

    def __init__(self, tower: Tower, args: Namespace) -> None:
        self.texts, source = matrices.read_phrases(args.phrases), args.text_model or args.backbone
        flag = "--text_model" if args.text_model else "--phrases without --text_model"
        self.model = words.ImageText(source, flag)
        self.fingerprint = digest(hashes(sorted(backbones.model_path(source, flag).glob("*.*"))))
        self.meets_read_out = not args.text_model and self._is_image_tower(tower, args.image_size)
        route = "read-out" if self.meets_read_out else f"top {args.top} images in the bank"
        log.info(f"{source} compares {len(self.texts):,} phrases with each voxel's {route}")
        self.embeddings = self.model.texts(self.texts).cpu()

    def _is_image_tower(self, tower: Tower, side: int) -> bool:
        """Whether the run's features are the model's embedding. Names cannot tell: the run may
        have inner layers, another size or pooling, or weights that have been replaced since."""
        pixels = torch.randint(256, (1, 3, side, side), dtype=torch.uint8, device=tower.mean.device)
        ours, theirs = tower(tower.normalise(pixels)), self.model.images(pixels)
        return ours.shape == theirs.shape and float(torch.cosine_similarity(ours, theirs)) > 0.999
