"""Image backbones: a timm name, a Hugging Face name or folder, or one of our own runs or exports.

Every backbone has timm's interface. Its `spec`, plain values for a checkpoint to store, builds it
again with no network: {"name": timm's, "options": for timm, "mean": [3], "std": [3]}.
A plain ViT, a DINOv2 or open_clip's model becomes timm's, and any other runs in transformers.
"""

import functools
import inspect
import json
import math
import os
import re
from contextlib import ExitStack, nullcontext, suppress
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor, nn

from common import checkpoint, distributed, flags, log, upgrade
from common.data.images import IMAGENET_MEAN, IMAGENET_STD
from common.data.tables import read_json
from common.errors import UserError, refuse_if, require, some

_Spec = dict[str, Any]
_Loaded = tuple[Any, _Spec]  # a model, and its spec
_SIZE_OPTIONS = ("dynamic_img_pad", "dynamic_img_size", "img_size")
_STATS = {"mean": [*IMAGENET_MEAN], "std": [*IMAGENET_STD]}  # unless a file states others
_NAME = r"\w[\w.-]*(/[\w.-]+)?(@[\w./-]+)?"  # owner/model@revision
_FILE_SUFFIXES = (".pt", ".pth", ".bin", ".safetensors")
_TRANSFORMERS = "transformers"  # as the name in a spec
_VIT = "vit_base_patch16_224"  # timm's plain ViT, whose options can change every size
CLIP = "vit_base_patch32_clip_quickgelu_224.openai"  # the same, with CLIP's layers
_OPEN_CLIP = "open_clip_config.json"
_VIT_TYPES = ("vit", "vit_mae", "dinov2", "dinov2_with_registers")
_VIT_NAMES = {  # patterns in the published keys, and timm's spellings
    r"^((vit|dinov2|dinov2_with_registers)\.)?(embeddings\.)?": "",
    r"^patch_embeddings\.projection": "patch_embed.proj",
    r"^position_embeddings": "pos_embed",
    r"^register_tokens": "reg_token",
    r"^(encoder\.layer|layers)": "blocks",
    r"attention\.(?:attention\.)?([qkv])(?:uery|ey|alue|_proj)": r"attn.qkv<\1>",
    r"attention\.(output\.dense|o_proj)": "attn.proj",
    r"intermediate\.dense": "mlp.fc1",
    r"output\.dense": "mlp.fc2",
    r"layer_scale(\d)\.lambda1": r"ls\1.gamma",
    r"layernorm_before": "norm1",
    r"layernorm_after": "norm2",
    r"^layernorm": "norm",
}
_INPUT_FILES = {  # where a folder may describe the model's input: a file, and any key in it
    "preprocessor_config.json": None,
    "processor_config.json": "image_processor",
    _OPEN_CLIP: "preprocess_cfg",
    "config.json": "pretrained_cfg",
}
_NOT_BACKBONE = ("classifier.", "pooler.", "decoder.", "mask_token")


def name_or_path(text: str) -> str:
    """The type of a flag for `load_backbone`. A path is made absolute, and a name stays."""
    if re.match(r"(hf[-_]hub|local-dir):", text):
        return text
    is_name = re.fullmatch(_NAME, text) and not text.endswith(_FILE_SUFFIXES)
    if is_name and os.path.exists(text):
        import timm

        is_name = "/" not in text and timm.is_model(text)  # a run folder may bear the model's name
    return text if is_name else flags.path(text)


def path_or_name(text: str) -> str:
    """The same, but a folder that bears a timm model's name wins over that model."""
    return flags.path(text) if os.path.exists(text) else name_or_path(text)


def is_timm_name(source: str) -> bool:
    """Whether a result of `name_or_path` is neither a path nor a Hugging Face name."""
    return not os.path.isabs(source) and ("/" not in source or ":" in source)


def names_weights(source: str) -> bool:
    """Whether it stands for trained weights. A bare timm name, with no tag, is only a shape."""
    return not is_timm_name(source) or "." in source or ":" in source


def is_hub_folder(path: Path) -> bool:
    """Whether another library wrote it. Our runs and exports may hold a config.json too."""
    is_ours = (path / "checkpoints").is_dir() or (path / "backbone.vit.json").is_file()
    return any((path / name).is_file() for name in ("config.json", _OPEN_CLIP)) and not is_ours


def is_for_timm(path: Path) -> bool:
    """Whether timm or open_clip wrote this folder."""
    config = path / "config.json"
    return "architecture" in read_json(config) if config.is_file() else is_hub_folder(path)


def load_backbone(
    source: str,
    pretrained: bool,
    flag: str,
    is_older: bool = False,
    has_stats: bool = False,
    **options: Any,
) -> _Loaded:
    """The model that `source` names, and its spec. All ranks call this, and errors name `flag`.

    `options` are timm's. With `img_size`, a ViT's learned positions are resized to suit.
    `is_older` serves a run of an older release, and `has_stats` a caller with its own mean and std.
    """
    source = name_or_path(source)
    if is_timm_name(source):
        net, spec = _from_timm(source, pretrained, flag, options)
    elif not is_hub_folder(path := model_path(source, flag, pretrained)):
        net, spec = _from_ours(path, pretrained, flag, options)
    elif not (path / "config.json").is_file():
        net, spec = _from_open_clip(path, pretrained, flag, options)
    elif is_for_timm(path):
        net, spec = _from_timm(f"local-dir:{path}", pretrained, flag, options)
    else:
        spec = _read_spec(path, flag, options)
        if is_older:
            spec = upgrade.normalisation(_stated_input(path), _STATS) | spec
        else:
            stats = normalisation(path, spec["name"] == _TRANSFORMERS)
            advice = "Copy preprocessor_config.json into it, from the model that it was made from."
            is_unknown = pretrained and not (stats or has_stats)
            refuse_if(is_unknown, f"{flag}: {path} states no normalisation. {advice}")
            spec |= {"pools": True} | _STATS | stats
        net = build_backbone(spec, flag)
        if pretrained and spec["name"] == _VIT:
            _load_vit(net, path, flag)
        elif pretrained:
            loaded = from_transformers(type(net.model), path, flag, config=net.model.config)
            net.model.load_state_dict(loaded.state_dict())
    _check_size(net, options, flag, strictly=not is_timm_name(source))  # timm's take any size
    return net, spec


def nearest_size(source: str, flag: str, side: int) -> int:
    """The image size nearest to `side` that holds a whole number of the model's patches."""
    patch = _patch_size(load_backbone(source, False, flag)[0])
    return patch * max(1, round(side / patch))


def features_and_pooled(net: Any, images: Tensor) -> tuple[Tensor, Tensor]:
    """In one pass, `net.forward_features` and the pooled output [B, width] that a head reads."""
    if isinstance(net, _TransformersModel):
        return net.outputs(images)
    features = net.forward_features(images)
    try:
        return features, net.forward_head(features, pre_logits=True)
    except TypeError:  # MobileNetV5's encoder has no head
        return features, features.mean((2, 3))


def build_backbone(spec: _Spec, flag: str, **options: Any) -> Any:
    """The model of a stored spec, with random weights. `options` override the spec's."""
    if spec["name"] == _TRANSFORMERS:
        net = _TransformersModel(spec, flag)
    else:
        net = create_timm_model(spec["name"], False, flag, **spec["options"] | options)
    if options.get("img_size") != spec["options"].get("img_size"):
        _check_size(net, options, flag, strictly=False)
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
    """The file or folder that `source` names. A Hugging Face model is downloaded into its cache:
    only data files, never code. A tokeniser's come with the weights."""
    source = name_or_path(source)
    if os.path.isabs(source):
        refuse_if(not os.path.exists(source), f"{flag}: {source}: no such file or folder")
        return Path(source)
    from huggingface_hub import snapshot_download, utils

    class Bar(utils.tqdm):
        """Shows only bytes that arrive. The hub's own bars also count the files that are cached."""

        def __init__(self, *items: Any, **options: Any) -> None:
            super().__init__(*items, **options | {"leave": False, "disable": False})
            bars.callback(self.close)  # the hub leaves that to the garbage collector

        def display(self, *text: Any, **place: Any) -> Any:
            return self.unit == "B" and self.n and super().display(*text, **place)

    name, _, revision = source.partition("@")
    fetch = functools.partial(snapshot_download, name, revision=revision or None, tqdm_class=Bar)
    weights = ["*model*.safetensors", "*.model", "merges.txt"] if with_weights else []
    with distributed.main_first(), ExitStack() as bars:  # one download, not one a rank
        try:
            folder = Path(fetch(allow_patterns=["*.json", *weights]))
            if with_weights and not any(folder.glob("*.safetensors")):
                fetch(allow_patterns=["*model*.bin"])
        except Exception as error:  # the hub's client raises many kinds, with no common base
            problem = "is no file or folder here, and cannot be fetched from Hugging Face"
            raise UserError(f"{flag}: {source} {problem}: {error}") from error
    return folder


def create_timm_model(name: str, pretrained: bool, flag: str, **options: Any) -> Any:
    """`timm.create_model`, with errors that name `flag`. It never falls back to random weights.

    All ranks call this. Options about the image size reach only the models that take them.
    """
    import timm

    if ":" not in name and not timm.is_model(name):
        similar = some(timm.list_models(f"{name[:6]}*")) or "see timm.list_models()"
        raise UserError(f"{flag}: timm has no model called {name}. Similar names: {similar}")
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
                advice = "Name another model, such as resnet18.a1_in1k, or a folder of weights."
                raise UserError(f"{flag}: cannot {what} {name}: {error}\n{advice}") from error


def _from_timm(name: str, pretrained: bool, flag: str, options: dict[str, Any]) -> _Loaded:
    net = create_timm_model(name, pretrained, flag, **options)
    config = net.pretrained_cfg
    if ":" in name:  # its architecture is in a config file, which a checkpoint must do without
        scheme, _, place = name.partition(":")
        folder = Path(place) if scheme == "local-dir" else model_path(place, flag, False)
        stated = read_json(folder / "config.json")
        name = stated["architecture"]
        options = {"num_classes": net.num_classes, **stated.get("model_args", {}), **options}
    return net, {"name": name, "options": options} | {key: [*config[key]] for key in _STATS}


def _from_open_clip(folder: Path, pretrained: bool, flag: str, options: dict[str, Any]) -> _Loaded:
    """Its image tower, whose head is the projection. timm translates the weights."""
    model = read_json(folder / _OPEN_CLIP).get("model_cfg", {})
    tower = model.get("vision_cfg")
    refuse_if(not tower, f"{flag}: {folder / _OPEN_CLIP} describes no image model")
    width = 0 if tower.get("timm_proj") == "none" else model["embed_dim"]
    own = {"img_size": tower.pop("image_size", 224), "num_classes": width}
    if name := tower.get("timm_model_name"):
        own |= tower.get("timm_model_kwargs", {})
        if pool := tower.get("timm_pool", "avg"):
            own["global_pool"] = pool
    else:
        name = CLIP
        own |= {"embed_dim": tower.pop("width"), "depth": tower.pop("layers")}
        own["num_heads"] = own["embed_dim"] // tower.pop("head_width", 64)
        own["act_layer"] = "quick_gelu" if model.get("quick_gelu") else "gelu"
        own |= tower  # timm refuses the settings that it does not share
    config: dict[str, Any] = {"num_classes": width, "tag": "open_clip"}
    if pretrained:
        config["state_dict"] = _weights(folder, flag, prefix="open_clip_")
    net = create_timm_model(name, pretrained, flag, **own | options, pretrained_cfg_overlay=config)
    net.pretrained_cfg.pop("state_dict", None)
    stats = {key: [*net.pretrained_cfg[key]] for key in _STATS} | normalisation(folder)
    return net, {"name": name, "options": own | options} | stats


def _check_size(net: Any, options: dict[str, Any], flag: str, strictly: bool) -> None:
    side, patch, config = options.get("img_size", 0), _patch_size(net), net.pretrained_cfg
    is_trained_size = side == config["input_size"][-1] and config.get("architecture") != _VIT
    if side % patch and not is_trained_size:  # SigLIP has 384 pixels, and patches of 14
        problem = f"--image_size {side} must be a multiple of {patch}, the patch size of {flag}"
        refuse_if(strictly, problem)
        log.warn(f"{problem}, or the last patches are cut off or padded")


def _patch_size(net: Any) -> int:
    """1 for a model that has no patches."""
    size = getattr(getattr(net, "patch_embed", net), "patch_size", 1)
    return size if isinstance(size, int) else size[0]


def _from_ours(path: Path, pretrained: bool, flag: str, options: dict[str, Any]) -> _Loaded:
    """The backbone in one of our runs or exports."""
    path = checkpoint.find(path)
    saved = checkpoint.load(path, verify=False)
    beside = path.with_suffix(".vit.json")  # describes an export that has no header
    about = saved.get("about") or (read_json(beside) if beside.is_file() else {})
    model_name = saved.get("args", {}).get("model_name", "") if about else ""
    spec: _Spec
    match about:
        case {"architecture": dict(sizes)}:  # patch contrast
            spec = {"name": _VIT, "options": sizes}
        case {"tower": dict(spec)}:  # the encoder
            about = {name: saved["model"][f"tower.{name}"].flatten().tolist() for name in _STATS}
        case {"backbone": {"name": _}, "tags": _}:
            spec = about["backbone"]
        case {"tags": _} if not model_name.startswith("tresnet"):
            spec = {"name": model_name, "options": {}}
        case _:
            problem = f"{flag}: {path} is no run or export with an image backbone"
            advice = "For a published patch-contrast file, --mode export makes one"
            raise UserError(f"{problem}. {advice}. A TResNet serves --model_path only.")
    spec = _STATS | spec | {name: about[name] for name in _STATS if name in about}
    spec["options"] = spec["options"] | {"num_classes": 0} | options
    net = build_backbone(spec, flag)
    if not pretrained:
        return net, spec

    uses_ema = saved.get("about", {}).get("weights") == "ema" and "ema" in saved
    weights = checkpoint.weights_in(saved["ema"] if uses_ema else saved)
    for prefix in ("backbone.net.", "tower.net."):
        if inside := [name for name in weights if name.startswith(prefix)]:
            weights = {name.removeprefix(prefix): weights[name] for name in inside}
    for name in ("head.weight", "head.bias", "head.fc.weight", "head.fc.bias"):  # CLIP's projection
        weights.pop(name, None)
    if added := [name for name in weights if name.startswith("added.")]:
        log.warn(f"{path}: an edited script added {some(added)}, which are no part of timm's model")
    if "pos_embed" in weights:
        weights["pos_embed"] = fit_positions(weights["pos_embed"], net)
    checkpoint.load_weights(net, {key: x for key, x in weights.items() if key not in added}, path)
    return net, spec


# ------------------------------------------------------------------------------------- Hugging Face


def _read_spec(folder: Path, flag: str, options: dict[str, Any]) -> _Spec:
    """The spec of the model in a folder that transformers wrote."""
    config = read_json(folder / "config.json")
    is_known = isinstance(config, dict) and "model_type" in config
    refuse_if(not is_known, f"{flag}: {folder / 'config.json'} names no model_type or architecture")
    is_plain = config.get("hidden_act") == "gelu" and not config.get("use_swiglu_ffn")
    is_plain &= config.get("layer_norm_eps", 1) <= 1e-6  # timm's; a smaller one hardly differs
    if config["model_type"] not in _VIT_TYPES or not is_plain:
        masks = config["model_type"] == "vit_mae"  # in transformers, it would hide most patches
        refuse_if(masks, f"{flag}: {folder} holds an MAE whose layers are not timm's")
        return {"name": _TRANSFORMERS, "options": options, "config": _image_config(folder, flag)}

    width = config["hidden_size"]
    sizes = {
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
        sizes["init_values"] = 1.0  # turns LayerScale on
    if registers := config.get("num_register_tokens"):
        sizes |= {"reg_tokens": registers, "no_embed_class": True}
    return {"name": _VIT, "options": sizes | options}


def _weights(folder: Path, flag: str, prefix: str = "") -> dict[str, Tensor]:
    """From all shards, in safetensors or else in PyTorch's format."""
    safe, pickled = f"{prefix}model*.safetensors", f"{prefix}pytorch_model*.bin"
    files = sorted(folder.glob(safe)) or sorted(folder.glob(pickled))
    refuse_if(not files, f"{flag}: {folder} has neither {safe} nor {pickled}")
    shards = [checkpoint.weights_in(checkpoint.load(file)) for file in files]
    return {name: value for shard in shards for name, value in shard.items()}


def _load_vit(net: Any, folder: Path, flag: str) -> None:
    """A plain ViT's or a DINOv2's weights, into timm's model."""
    found = checkpoint.renamed(_weights(folder, flag), _VIT_NAMES)
    weights = {name: x.float() for name, x in found.items() if not name.startswith(_NOT_BACKBONE)}
    if "reg_token" in weights:  # then timm's table has no row for the class token
        weights["cls_token"] = weights["cls_token"] + weights["pos_embed"][:, :1]
        weights["pos_embed"] = weights["pos_embed"][:, 1:]
    if "pos_embed" in weights:  # transformers antialiases only the models with registers
        weights["pos_embed"] = fit_positions(weights["pos_embed"], net, "reg_token" in weights)
    checkpoint.load_weights(net, weights, folder)


def _stated_input(folder: Path) -> dict[str, Any]:
    """What the file of transformers, of open_clip or of timm says about the model's input."""
    for name, key in _INPUT_FILES.items():
        stated = read_json(folder / name) if (folder / name).is_file() else {}
        if found := stated.get(key) if key else stated:
            return found
    return {}


def normalisation(folder: Path, in_transformers: bool = False) -> dict[str, Any]:
    """All that the folder's processor does to a colour, as a mean and std of pixels from 0 to 1.
    It is empty if the folder does not say."""
    if (stated := _stated_input(folder)) and in_transformers:  # its class fills in the rest
        read = require("transformers", str(folder)).AutoImageProcessor.from_pretrained
        with suppress(ValueError):  # it has no class for this model, so the file is all there is
            stated = {"do_normalize": False} | read(folder, trust_remote_code=False).to_dict()
    stated = {key.removeprefix("image_"): value for key, value in stated.items()}
    normalises = stated.get("do_normalize", True)
    if not stated or (normalises and "mean" not in stated):
        return {}
    # The processor computes (scale * pixel - offset - mean) / std.
    mean, std = (np.ravel(stated[key]) for key in _STATS) if normalises else np.array([[0], [1]])
    scale = 255 * (stated.get("rescale_factor", 1 / 255) if stated.get("do_rescale", True) else 1)
    offset = 1 if stated.get("rescale_offset") else 0
    if stated.get("include_top"):  # EfficientNet divides twice
        std = std * np.ravel(stated["std"])
    is_bgr = {"is_bgr": True} if stated.get("do_flip_channel_order") else {}
    return {"mean": ((mean + offset) / scale).tolist(), "std": (std / scale).tolist(), **is_bgr}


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
    unwanted = {"id2label", "label2id", "_name_or_path", "transformers_version"}
    unwanted |= {"dtype", "torch_dtype"}  # we compute in our own
    return {name: value for name, value in settings.items() if name not in unwanted}


def from_transformers(kind: Any, source: str | Path, flag: str, **options: Any) -> Any:
    """`kind.from_pretrained`, which by itself would fill missing weights with random ones."""
    # No "Loading weights" bar. The public switch would also hide the progress of downloads.
    require("transformers.utils.logging", flag)._tqdm_active = False  # type: ignore[attr-defined]
    try:
        model, report = kind.from_pretrained(source, output_loading_info=True, **options)
    except Exception as error:  # one kind for each format of weights
        raise UserError(f"{flag}: cannot load the weights in {source}: {error}") from error
    missing = [name for name in report["missing_keys"] if "pooler" not in name]
    refuse_if(missing, f"{flag}: {source} lacks the weights {some(missing)}")
    return model


class _TransformersModel(nn.Module):
    """An image model of transformers, with the part of timm's interface that the scripts use."""

    def __init__(self, spec: _Spec, flag: str) -> None:
        super().__init__()
        settings, self.is_bgr = spec["config"], spec.get("is_bgr")
        self.pretrained_cfg = {"input_size": np.ravel(settings.get("image_size"))}
        transformers = require("transformers", f"{flag}, a {settings['model_type']},")
        config = transformers.AutoConfig.for_model(**settings)
        self.model = transformers.AutoModel.from_config(config)
        patch = settings.get("patch_size")
        self.patch_size = patch if isinstance(patch, int) else 1
        self.num_prefix_tokens = 0  # a forward pass finds them
        # ViT's kind of pooler is a dense layer that its classifier skips, so it is seldom trained.
        is_dense = any("pooler" in name and x.ndim > 1 for name, x in self.named_parameters())
        self.pools = spec.get("pools") and not is_dense
        inputs = inspect.signature(self.model.forward).parameters
        is_packed = "spatial_shapes" in inputs
        refuse_if(is_packed, f"{flag}: a {config.model_type} takes no plain images")
        self.options = dict.fromkeys(inputs.keys() & {"interpolate_pos_encoding"}, True)

    def outputs(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """Tokens [B, prefix + positions, width] or a map [B, width, h, w], and the model's own
        pooling of them [B, width]. If it has none, that is the class token, or else the mean."""
        found = self.model(pixel_values=images.flip(1) if self.is_bgr else images, **self.options)
        features = found.last_hidden_state
        if features.ndim == 3:
            patches = (images.shape[2] // self.patch_size) * (images.shape[3] // self.patch_size)
            self.num_prefix_tokens = max(0, int(features.shape[1] - patches))
        if self.pools and "pooler_output" in found:
            return features, found.pooler_output.flatten(1)
        if features.ndim == 4:
            return features, features.mean((2, 3))
        return features, features[:, 0] if self.num_prefix_tokens else features.mean(1)

    def forward_features(self, images: Tensor) -> Tensor:
        return self.outputs(images)[0]

    def forward(self, images: Tensor) -> Tensor:
        return self.outputs(images)[1]

    def reset_classifier(self, num_classes: int) -> None:
        """It has none."""

    def set_grad_checkpointing(self) -> None:
        assert self.model.supports_gradient_checkpointing  # as timm refuses
        self.model.gradient_checkpointing_enable({"use_reentrant": False})
