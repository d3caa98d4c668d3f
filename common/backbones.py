"""Image backbones: a timm name, a Hugging Face name or folder, or one of our own runs or exports.

Every backbone has timm's interface. Its `spec`, plain values for a checkpoint to store, builds it
again with no network: {"name": timm's, "options": for timm, "mean": [3], "std": [3]}.
"""

import math
import os
import re
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from torch import Tensor

from common import checkpoint, distributed, flags, hub, log
from common.data.images import IMAGENET_MEAN, IMAGENET_STD
from common.data.tables import read_json
from common.errors import UserError, refuse_if, some

_SIZE_OPTIONS = ("dynamic_img_pad", "dynamic_img_size", "img_size")
_STATS = {"mean": [*IMAGENET_MEAN], "std": [*IMAGENET_STD]}  # unless a file states others
_FILE_SUFFIXES = (".pt", ".pth", ".bin", ".safetensors")


def name_or_path(text: str) -> str:
    """The type of a flag for `load_backbone`. A path is made absolute, and a name stays."""
    if re.match(r"(hf[-_]hub|local-dir):", text):
        return text
    is_name = re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", text) and not text.endswith(_FILE_SUFFIXES)
    if is_name and os.path.exists(text):
        import timm

        is_name = "/" not in text and timm.is_model(text)  # a run folder may bear the model's name
    return text if is_name else flags.path(text)


def is_timm_name(source: str) -> bool:
    """Whether a result of `name_or_path` is neither a path nor a Hugging Face name."""
    return not os.path.isabs(source) and ("/" not in source or ":" in source)


def is_hub_folder(path: Path) -> bool:
    """Whether timm or transformers wrote it. A user may keep a config.json in a run of ours too."""
    return (path / "config.json").is_file() and not (path / "checkpoints").is_dir()


def load_backbone(
    source: str, pretrained: bool, flag: str, **options: Any
) -> tuple[Any, dict[str, Any]]:
    """The model that `source` names, and its spec. All ranks call this, and errors name `flag`.

    `options` are timm's. With `img_size`, a ViT's learned positions are resized to suit.
    """
    source = name_or_path(source)
    read = _from_timm if is_timm_name(source) else _from_files
    net, spec = read(source, pretrained, flag, options)
    # With a timm name any size is taken, and runs have been trained so.
    _check_size(net, options.get("img_size", 0), flag, strictly=not is_timm_name(source))
    return net, spec


def nearest_size(source: str, flag: str, side: int) -> int:
    """The image size nearest to `side` that holds a whole number of the model's patches."""
    patch = _patch_size(load_backbone(source, False, flag)[0])
    return patch * max(1, round(side / patch))


def build_backbone(spec: dict[str, Any], flag: str, **options: Any) -> Any:
    """The model of a stored spec, with random weights. `options` override the spec's."""
    if spec["name"] == hub.TRANSFORMERS:
        net = hub.TransformersModel(spec["config"], flag)
    else:
        net = create_timm_model(spec["name"], False, flag, **spec["options"] | options)
    if options.get("img_size") != spec["options"].get("img_size"):
        _check_size(net, options.get("img_size", 0), flag, strictly=False)
    return net


def fit_positions(table: Tensor, net: Any, antialias: bool = True) -> Tensor:
    """A ViT's position table [1, prefix + positions, width], resized to the grid of `net`."""
    from timm.layers import resample_abs_pos_embed

    if table.ndim != 3 or table.shape == net.pos_embed.shape:
        return table
    grid = net.patch_embed.grid_size
    prefix = net.pos_embed.shape[1] - math.prod(grid)
    return resample_abs_pos_embed(table, grid, num_prefix_tokens=prefix, antialias=antialias)


def model_path(source: str, flag: str, with_weights: bool = True) -> Path:
    """The file or folder that `source` names. A Hugging Face model is downloaded into its cache."""
    source = name_or_path(source)
    if not os.path.isabs(source):
        with distributed.main_first():  # one download, not one a rank
            return hub.download(source, flag, with_weights)
    refuse_if(not os.path.exists(source), f"{flag}: {source}: no such file or folder")
    return Path(source)


def create_timm_model(name: str, pretrained: bool, flag: str, **options: Any) -> Any:
    """`timm.create_model`, with errors that name `flag`. It never falls back to random weights.

    All ranks call this. Options about the image size reach only the models that take them.
    """
    import timm

    if ":" not in name and not timm.is_model(name):
        similar = some(timm.list_models(f"{name[:6]}*"))
        hint = f"Similar names: {similar}" if similar else "See timm.list_models()"
        raise UserError(f"{flag}: timm has no model called {name}. {hint}")
    with distributed.main_first() if pretrained else nullcontext():
        while True:
            try:
                return timm.create_model(name, pretrained=pretrained, **options)
            except Exception as error:
                refused = [k for k in _SIZE_OPTIONS if f"'{k}'" in str(error)]
                if isinstance(error, TypeError) and refused and refused[0] in options:
                    del options[refused[0]]
                    continue
                # The hub's clients raise many kinds of error, with no common base.
                what = "load the pretrained weights of" if pretrained else "build"
                raise UserError(f"{flag}: cannot {what} {name}: {error}") from error


def _from_timm(
    name: str, pretrained: bool, flag: str, options: dict[str, Any]
) -> tuple[Any, dict[str, Any]]:
    net = create_timm_model(name, pretrained, flag, **options)
    config = net.pretrained_cfg
    if ":" in name:  # its architecture is in a config file, which a checkpoint must do without
        scheme, _, place = name.partition(":")
        folder = Path(place) if scheme == "local-dir" else hub.download(place, flag, False)
        stated = read_json(folder / "config.json")
        name = stated["architecture"]
        options = {"num_classes": net.num_classes, **stated.get("model_args", {}), **options}
    return net, {
        "name": name,
        "options": options,
        "mean": [*config["mean"]],
        "std": [*config["std"]],
    }


def _from_files(
    source: str, pretrained: bool, flag: str, options: dict[str, Any]
) -> tuple[Any, dict[str, Any]]:
    path = model_path(source, flag, pretrained)
    is_ours = not is_hub_folder(path)
    if not is_ours and "architecture" in read_json(path / "config.json"):
        return _from_timm(f"local-dir:{path}", pretrained, flag, options)

    spec = _our_spec(path, flag) if is_ours else hub.read_spec(path, flag)
    spec["options"] = spec["options"] | options
    net = build_backbone(spec, flag)
    if pretrained and spec["name"] == hub.TRANSFORMERS and not is_ours:
        net.load_published(path, flag)
    elif pretrained:
        weights = _our_weights(path) if is_ours else hub.read_vit(path, flag)
        if "pos_embed" in weights:
            antialias = is_ours or "reg_token" in weights  # as timm, or else as transformers
            weights["pos_embed"] = fit_positions(weights["pos_embed"], net, antialias)
        checkpoint.load_weights(net, weights, source)
    return net, spec


def _check_size(net: Any, side: int, flag: str, strictly: bool) -> None:
    patch = _patch_size(net)
    if side % patch:
        problem = f"--image_size {side} must be a multiple of {patch}, the patch size of {flag}"
        refuse_if(strictly, problem)
        log.warn(f"{problem}, or the last patches are cut off or padded")


def _patch_size(net: Any) -> int:
    """1 for a model that has no patches."""
    size = getattr(getattr(net, "patch_embed", net), "patch_size", 1)
    return size if isinstance(size, int) else size[0]


def _our_spec(path: Path, flag: str) -> dict[str, Any]:
    """The spec of the backbone in a run or an export. Those of the first release store less."""
    path = checkpoint.find(path)
    saved = checkpoint.load(path, verify=False)
    beside = path.with_suffix(".vit.json")  # describes an export that has no header
    about = saved.get("about") or (read_json(beside) if beside.is_file() else {})
    model_name = saved.get("args", {}).get("model_name", "") if about else ""
    spec: dict[str, Any]
    match about:
        case {"architecture": dict(sizes)}:  # patch contrast
            spec = {"name": hub.VIT, "options": sizes}
        case {"tower": dict(spec)}:  # the encoder
            about = {name: saved["model"][f"tower.{name}"].flatten().tolist() for name in _STATS}
        case {"backbone": {"name": _}, "tags": _}:
            spec = about["backbone"]
        case {"tags": _} if not model_name.startswith("tresnet"):
            spec = {"name": model_name, "options": {}}
        case _:
            raise UserError(
                f"{flag}: {path} is no run or export with an image backbone. For a published "
                "patch-contrast file, --mode export makes one. A TResNet serves --model_path only."
            )
    spec = spec | {name: about[name] for name in _STATS if name in about}
    return _STATS | spec | {"options": spec["options"] | {"num_classes": 0}}


def _our_weights(path: Path) -> dict[str, Tensor]:
    saved = checkpoint.load(checkpoint.find(path))
    uses_ema = saved.get("about", {}).get("weights") == "ema" and "ema" in saved
    weights = checkpoint.weights_in(saved["ema"] if uses_ema else saved)
    for prefix in ("backbone.net.", "tower.net."):
        if inside := [name for name in weights if name.startswith(prefix)]:
            weights = {name.removeprefix(prefix): weights[name] for name in inside}
    for name in ("head.weight", "head.bias"):  # CLIP's projection, which the encoder keeps
        weights.pop(name, None)
    if added := [name for name in weights if name.startswith("added.")]:
        log.warn(f"{path}: an edited script added {some(added)}, which are no part of timm's model")
    return {name: value for name, value in weights.items() if name not in added}
