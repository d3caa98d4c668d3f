"""BrainSCUBA's flag spellings and .chkpt files, and local weights of CLIP (arXiv:2103.00020)."""

import math
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from common import checkpoint, cli, flags
from common.data.tables import read_json
from common.errors import UserError, refuse_if
from common.methods.neural.layouts import subject_name

_FILE_NAMES = ["model.safetensors", "open_clip_model.safetensors"]
_FILE_NAMES += ["pytorch_model.bin", "open_clip_pytorch_model.bin"]
_MARKS = [  # the tensors that tell CLIP in OpenAI's, transformers' and timm's layout
    {"visual.conv1.weight"},
    {"vision_model.embeddings.class_embedding", "visual_projection.weight"},
    {"cls_token", "norm_pre.weight", "head.weight"},
]
_HEADS = {1280: 16, 1408: 16, 1664: 16}  # by width; the other models have a head for 64 channels
_CLIP_NAMES = {  # patterns in OpenAI's and in transformers' keys, and timm's spellings
    r"^(visual|vision_model)\.(embeddings\.)?": "",
    r"^(conv1|patch_embedding)": "patch_embed.proj",
    r"^class_embedding": "cls_token",
    r"^position(al)?_embedding.*": "pos_embed",
    r"^(transformer\.resblocks|encoder\.layers)": "blocks",
    r"^(ln_pre|pre_layrnorm)": "norm_pre",
    r"ln_(post)?|post_layernorm|layer_norm": "norm",
    r"self_attn": "attn",
    r"in_proj_": "qkv.",
    r"([qkv])_proj": r"qkv<\1>",
    r"out_proj": "proj",
    r"c_fc": "fc1",
    r"c_proj": "fc2",
    r"^visual_projection": "head",
}


def add_spellings(parser: cli.Parser) -> None:
    add = parser.group(cli.PUBLISHED, kind="action", modes=["train"])
    add("--save_loc", None, "the run folder is SAVE_LOC/EXP_NAME", type=flags.path)
    add("--exp_name", None, "the run folder's name in --save_loc; {} becomes the subject")
    parser.alias("--gpus", "--nproc")


def translate(given: dict[str, Any]) -> dict[str, Any]:
    """The given flags, with lists such as "1,2" split, and the run folder as --out_dir."""
    for name in {"layers", "subject_id"} & given.keys():
        items = " ".join(map(str, given[name] or [])).replace(",", " ").split()
        given[name] = [item for item in dict.fromkeys(items) if item != "none"] or None
    if numbers := given.get("subject_id"):
        are_valid = all(number.isdecimal() and int(number) > 0 for number in numbers)
        refuse_if(not are_valid, f"--subject_id: expected numbers from 1, not {numbers}")
        given["subject_id"] = [int(number) for number in numbers]
    if given.get("mode", "train") == "train" and (given.get("save_loc") or given.get("exp_name")):
        refuse_if(given.get("out_dir"), "give --out_dir, or --save_loc and --exp_name, not both")
        name = (given.get("exp_name") or "subject_{}_ICLR").replace("{}", "_".join(numbers or "1"))
        given["out_dir"] = flags.path(str(Path(given.get("save_loc") or "results", name)))
    return given


def read_chkpt(saved: dict, path: Path, subject_id: list | None) -> tuple[Tensor, Tensor, dict]:
    """A loaded .chkpt's weight and bias, and its subject's facts by name. Only our exports store
    those: a published file is taken to be of the first of `subject_id`, or of subject 1."""
    network = checkpoint.strip_wrappers(saved.get("network", {}))
    if set(network) != {"linear.weight", "linear.bias"}:
        raise UserError(f"{path} is neither a checkpoint of this script nor a published .chkpt")
    weight, bias = network["linear.weight"], network["linear.bias"]
    name = subject_name(subject_id[0] if subject_id else 1)
    return weight, bias, saved.get("subjects", {name: {"voxels": len(bias), "regions": {}}})


def clip_file(path: Path) -> Path | None:
    """The weights of a folder with CLIP and its projection, or any file that we did not write."""
    if not path.is_dir():
        is_described = path.with_suffix(".vit.json").is_file()  # an export without a header
        return None if is_described or "about" in checkpoint.load(path, verify=False) else path
    files = [path / name for name in _FILE_NAMES if (path / name).is_file()]
    names = checkpoint.weights_in(checkpoint.load(files[0], verify=False)) if files else {}
    return files[0] if any(names.keys() >= marks for marks in _MARKS) else None


def read_clip(path: Path, quick_gelu: bool | None) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """The options for timm's CLIP ViT and its weights. Those do not show their activation: it is
    `quick_gelu`, else what a config file beside them says, else OpenAI's QuickGELU."""
    state = checkpoint.weights_in(checkpoint.load(path))
    if "cls_token" not in state:  # the file has a text tower too
        state = {k: v for k, v in state.items() if k.startswith("vis") and "position_ids" not in k}
    weights = checkpoint.renamed(state, _CLIP_NAMES)
    try:
        if "proj" in weights:
            weights["head.weight"] = weights.pop("proj").T
        weights.setdefault("head.bias", torch.zeros(len(weights["head.weight"])))
        width, _, patch, _ = weights["patch_embed.proj.weight"].shape
        weights |= {x: weights[x].reshape(1, -1, width) for x in ("cls_token", "pos_embed")}
        heads, stated_quick_gelu = _read_config(path.parent)
        quick_gelu = stated_quick_gelu if quick_gelu is None else quick_gelu
        mlp_width = len(weights["blocks.0.mlp.fc1.weight"])
        options = {
            "img_size": patch * math.isqrt(weights["pos_embed"].shape[1] - 1),
            "patch_size": patch,
            "embed_dim": width,
            "depth": sum(name.endswith(".norm1.weight") for name in weights),
            "num_heads": heads or _HEADS.get(width, max(1, width // 64)),
            "mlp_ratio": (mlp_width + 0.5) / width,  # timm rounds width * mlp_ratio down
            "num_classes": len(weights["head.weight"]),
            "act_layer": "quick_gelu" if quick_gelu else "gelu",
        }
    except KeyError as error:
        advice = "For another model, give its folder or its name."
        raise UserError(f"{path} does not hold a CLIP ViT (no {error}). {advice}") from error
    return options, weights


def _read_config(folder: Path) -> tuple[int | None, bool]:
    """The number of heads if it is stated, and whether the activation is QuickGELU."""
    if (folder / "open_clip_config.json").is_file():
        return None, read_json(folder / "open_clip_config.json")["model_cfg"].get("quick_gelu", 0)
    config = read_json(folder / "config.json") if (folder / "config.json").is_file() else {}
    if "architecture" in config:  # timm's file; it lists OpenAI's weights under GELU names too
        tag = config.get("pretrained_cfg", {}).get("tag")
        return None, "quickgelu" in config["architecture"] or tag == "openai"
    config = config.get("vision_config", config)
    return config.get("num_attention_heads"), config.get("hidden_act", "quick_gelu") == "quick_gelu"
