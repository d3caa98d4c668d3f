"""The flags and the dalle.pt files of github.com/snap-research/MMVID, and CLIP's weights."""

import re
from argparse import Namespace
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from common import backbones, checkpoint, cli, flags
from common.errors import UserError, refuse_if
from common.methods.mmvid.vqgan import count_numbered

ATTR_MODES: dict[str, dict[str, Any]] = {  # the published face recipes, as flags
    "object": {},
    "text": {},
    "mask+text_dropout": {"controls": ["mask"], "caption_dropout": 0.1},
    "draw+text_dropout": {"controls": ["draw/style1"], "caption_dropout": 0.1},
    "image+text_dropout": {"controls": ["either:frame"], "caption_dropout": 0.1},
    "image+mask2": {"controls": ["sibling:frame", "mask"], "video_only": True},
    "draw+mask2": {"controls": ["sibling:draw/style1", "mask"], "video_only": True},
    "image+video33": {"controls": ["frame", "clip:0", "clip:3", "clip:6"], "video_only": True},
}
_DALLE_KEYS = {
    r"^(c?vae)\.model\.": r"\1.",
    r"^transformer\.transformer\.": "transformer.",
    r"^visual_pos_emb\.module_list\.": "visual_pos_emb.",
    r"^image_pos_emb\.": "target_pos_emb.",
}
_CLIP = "vit_base_patch32_clip_224.openai"
_TOWERS = {  # what precedes a block's number in OpenAI's, Hugging Face's and timm's files
    "visual": r"(?:visual\.transformer\.resblocks|(?:vision_model\.|^)encoder\.layers|^blocks)",
    "text": r"(?:^transformer\.resblocks|(?:text_model\.|^)encoder\.layers)",
}
_CLIP_KEYS = {
    r"\.(?:layer_)?norm([12])": r".ln_\1",
    r"mlp\.fc1": "mlp.c_fc",
    r"mlp\.fc2": "mlp.c_proj",
    r"self_attn\.out_proj|attn\.proj": "attn.out_proj",
    r"attn\.qkv\.": "attn.in_proj_",
    r"self_attn\.([qkv])_proj\.": r"attn.in_proj_<\1>",
}


def add_spellings(parser: cli.Parser) -> None:
    add = parser.group(cli.PUBLISHED, kind="action")
    add("--fp16", False, "sets --precision fp16", type=flags.boolean)
    add("--log_root", None, "with --name, sets --out_dir", type=flags.path)
    add("--name", None, "sets --out_dir to logs/NAME")
    add = parser.group(cli.PUBLISHED, kind="action", modes=["eval", "predict"])
    add("--eval_mode", None, "eval sets --mode eval, and long --mode predict --long_mode long")
    add("--no_debug", False, "sets --mode predict with a prompt, or else eval", type=flags.boolean)
    add("--name_suffix", "", "with --name, sets --output to logs/NAME+SUFFIX/clips")
    add("--mask_predict_steps", [0], "sets --mp_T", type=flags.non_negative_int, nargs="+")
    parser.alias("--sample_every", "--eval_every")
    parser.alias("--save_every_n_steps", "--save_every")
    parser.alias("--num_workers", "--workers")
    parser.alias("--description", "--input")
    parser.ignore("--dataset --dataset_cache --slow", "one loader reads and indexes all formats")
    parser.ignore("--use_html", "report.html is always written")
    parser.ignore("--which_vae --use_cvae", "a model's weights tell its VQGANs")
    parser.ignore("--which_tokenizer --truncate_captions", "see --bpe_path and --text_seq_len")
    parser.ignore("--world_size --rank --dist_url --dist_backend", "launch.sh starts the ranks")
    parser.ignore("--gpu_ids --multiprocessing_distributed", "see --nproc")
    parser.ignore("--test_mode", "list other control images in --input")
    parser.ignore("--eval_metric", "there is no FVD, PRD or CLIP score; see --kid_backbone")
    parser.ignore("--save_codebook", "load(RUN).model.vae.encode gives a clip's tokens")
    parser.ignore("--debug --mask_predict_steps1", "the report shows clips after all --mp_T passes")
    parser.ignore("--amp", "see --precision")
    parser.ignore("--pc_mode --pnag_argmax --transformer_path", "the published code ignores it too")


def implied_flags(given: Mapping[str, Any]) -> dict[str, Any]:
    """Our flags for the published ways to choose the mode, the folders and the precision."""
    implied: dict[str, Any] = {"precision": "fp16"} if given.get("fp16") else {}
    eval_mode = given.get("eval_mode")
    has_model = given.get("checkpoint") or given.get("dalle_path")
    if has_model and (eval_mode or given.get("no_debug")):  # a test command, which never trains
        has_prompt = given.get("input") or eval_mode == "long"
        implied["mode"] = "predict" if has_prompt and eval_mode != "eval" else "eval"
    mode = given.get("mode") or implied.get("mode", "train")
    if given.get("name") or given.get("log_root"):
        folder = flags.path(f"{given.get('log_root') or 'logs'}/{given.get('name') or 'mmvid'}")
        if mode == "predict":
            implied["output"] = f"{folder}{given.get('name_suffix', '')}/clips"
        elif mode.startswith("train"):
            implied["out_dir"] = folder
    if mode == "predict" and eval_mode == "long":
        implied["long_mode"] = "long"
    passes = given.get("mask_predict_steps", [0])[0]
    if mode in ("predict", "eval") and passes:
        implied["mp_T"] = passes
    return implied


def our_keys(weights: dict[str, Tensor]) -> dict[str, Tensor]:
    """Our keys for theirs, without the tensors that the published model never uses."""
    weights = checkpoint.strip_wrappers(weights)
    unused = ["vae.loss.", "cvae.loss."]
    if "to_logits_rel.1.weight" not in weights:  # the autoregressive model
        unused += ["special_emb.", "estimation_pos_emb."]
    weights = checkpoint.renamed(weights, _DALLE_KEYS)
    return {key: value for key, value in weights.items() if not key.startswith(tuple(unused))}


def architecture(path: str, args: Namespace) -> dict[str, Any]:
    """The flags that rebuild a published model, from its shapes. Any other file gives none."""
    saved = checkpoint.load(checkpoint.find(path), verify=False)
    if "weights" not in saved:
        return {}
    weights = our_keys(saved["weights"])
    stated = saved.get("hparams") or {}
    axes = count_numbered(weights, "target_pos_emb.weights_{}")
    levels = count_numbered(weights, "vae.encoder.down.{}.block.0.conv1.weight")
    refuse_if(not axes or not levels, f"{path} is not an MMVID model with its VQGAN")
    *_, grid, width = weights[f"target_pos_emb.weights_{axes - 1}"].shape
    ar = "to_logits_rel.1.weight" not in weights
    visuals = count_numbered(weights, "visual_pos_emb.{}.weights_0")
    found = {
        "ar": ar,
        "dim": width,
        "heads": None,  # the default, since a preset's wrong count would load without an error
        "depth": count_numbered(weights, "transformer.resblocks.{}.ln_1.weight"),
        "image_size": grid * 2 ** (levels - 1),
        "num_targets": weights["target_pos_emb.weights_0"].shape[1] if axes == 3 else 1,
        "use_separate_visual_emb": "visual_emb.weight" in weights and not ar,
        "insert_sep": bool(stated.get("insert_sep")),
        "mask_sep": True,
    }
    if visuals or args.mode != "train":  # in training, a model of text alone may gain a control
        found |= {"visual": visuals > 0, "num_visuals": visuals}
    if "text_emb.weight" in weights:
        return found | {"text_seq_len": len(weights["text_pos_emb.weight"]) - ar}
    narrow = weights.get("text_feature_mapping.1.weight")
    return found | {
        "fixed_language_model": stated.get("fixed_language_model") or "roberta-large",
        "text_emb_bottleneck": None if narrow is None else len(narrow),
    }


def load_clip_blocks(model: nn.Module, tower: str, path: str | None) -> None:
    """Load the "visual" or "text" tower strictly from a file, or else ViT-B/32 from timm."""
    flag = "--which_transformer"
    if path:
        weights = checkpoint.weights_in(checkpoint.load(path))
    elif tower == "text":
        raise UserError(f"{flag} openai_clip_text needs --openai_clip_model_path")
    else:
        flag = f"without --openai_clip_model_path or {flag} scratch"
        weights = backbones.create_timm_model(_CLIP, True, flag).state_dict()
    found = (re.search(_TOWERS[tower] + r"(\.\d+\..+)", key) for key in weights)
    blocks = {f"resblocks{match[1]}": weights[match.string] for match in found if match}
    source = f"the {tower} tower of {path or 'CLIP'} (see --dim and --depth)"
    checkpoint.load_weights(model, checkpoint.renamed(blocks, _CLIP_KEYS), source)
