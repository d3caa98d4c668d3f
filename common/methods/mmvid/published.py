"""The flag spellings and the dalle.pt files of github.com/snap-research/MMVID."""

import os
import re
from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from torch import Tensor

from common import checkpoint, flags
from common.cli import Parser, note_idle
from common.errors import refuse_if
from common.methods.mmvid.vqgan import count_numbered

_RENAMED = {
    r"^(c?vae)\.model\.": r"\1.",
    r"^transformer\.transformer\.": "transformer.",
    r"^visual_pos_emb\.module_list\.": "visual_pos_emb.",
    r"^image_pos_emb\.": "target_pos_emb.",
}


class MMVIDParser(Parser):
    """Knows the published ways to choose the mode and the run folder, and the demo's preset."""

    def default_mode(self, given: dict[str, Any]) -> str:
        """A published test command has a model and --no_debug or --eval_mode, and never trains."""
        is_test = given.get("no_debug") or given.get("eval_mode")
        if not (is_test and any(given.get(name) for name in self.checkpoint_flags)):
            return "train"
        eval_mode = given.get("eval_mode")
        has_prompt = given.get("description") or given.get("input")
        refuse_if(eval_mode == "long" and not has_prompt, "--eval_mode long needs --description")
        return "predict" if has_prompt and eval_mode != "eval" else "eval"

    def demo_preset(self, given: dict[str, Any]) -> str:
        return "demo"

    def run_folder(self, given: dict[str, Any]) -> str | None:
        return super().run_folder(given) or _named_folder(given.get("log_root"), given.get("name"))

    def inherit(self, args: Namespace, source: str | None, names: Sequence[str]) -> None:
        """If `source` is gone, the run also stands in for what `take_architecture` read there."""
        controls = [] if source and os.path.exists(source) else ["visual", "num_visuals"]
        super().inherit(args, source, [*names, *controls])


def _named_folder(log_root: str | None, name: str | None) -> str | None:
    if not (log_root or name):
        return None
    return flags.path(f"{log_root or 'logs'}/{name or 'mmvid'}")


def add_spellings(parser: Parser) -> None:
    add = parser.group("published spellings", kind="action")
    add("--fp16", False, "sets --precision fp16", type=flags.boolean)
    add("--log_root", None, "with --name, sets --out_dir", type=flags.path)
    add("--name", None, "sets --out_dir to logs/NAME")
    parser.alias("--sample_every", "--eval_every")
    parser.alias("--save_every_n_steps", "--save_every")
    parser.alias("--num_workers", "--workers")
    parser.alias("--description", "--input")
    parser.ignore("--use_html", "report.html is always written")
    parser.ignore("--which_vae", "a VQGAN's sizes come from its weights")
    parser.ignore("--which_tokenizer", "see --bpe_path and --fixed_language_model")
    for name in "world_size rank dist_url dist_backend gpu_ids multiprocessing_distributed".split():
        parser.ignore(f"--{name}", "launch.sh starts the processes; see --nproc")

    # The flags of the published test.py.
    add("--eval_mode", None, "eval sets --mode eval, and long --mode predict --long_mode long")
    add("--no_debug", False, "sets --mode predict with a prompt, or else eval", type=flags.boolean)
    add("--name_suffix", "", "with --name, sets --output to logs/NAME+SUFFIX/clips")
    parser.ignore("--use_cvae", "a saved model has its own VQGAN for the controls, if it needs one")
    parser.ignore("--test_mode", "list other control images in --input")
    parser.ignore("--eval_metric", "there is no FVD, PRD or CLIP score; see --kid_backbone")
    parser.ignore("--save_codebook", "load(RUN).model.vae.encode gives a clip's tokens")
    parser.ignore("--slow", "there is no iPER loader")
    parser.ignore("--truncate_captions", "captions are always cut to --text_seq_len")
    parser.ignore("--amp", "see --precision")
    for name in ("pc_mode", "pnag_argmax", "transformer_path"):
        parser.ignore(f"--{name}", "the published code does not use it either")


def apply_spellings(args: Namespace) -> None:
    if args.fp16:
        args.precision = "fp16"
    if args.mode == "predict" and args.name and not args.output:
        args.output = f"{_named_folder(args.log_root, args.name + args.name_suffix)}/clips"
    else:
        note_idle(args, "name_suffix", "unless --mode predict has --name and no --output")
    if args.mode != ("eval" if args.eval_mode == "eval" else "predict"):
        note_idle(args, "eval_mode", f"with --mode {args.mode}")
    if args.mode not in ("predict", "eval"):
        note_idle(args, "no_debug", f"with --mode {args.mode}")
    if args.mode != "predict":
        args.long_mode = args.source_clip = None  # the parser has said that they have no effect
    elif args.eval_mode == "long":
        args.long_mode = args.long_mode or "long"
    if args.long_mode and "mp_T" in args.given:
        note_idle(args, "mask_predict_steps", "with --mp_T")
    elif args.long_mode and "mask_predict_steps" in args.given:
        args.mp_T = args.mask_predict_steps[0] or args.mp_T


def from_published(weights: dict[str, Tensor]) -> dict[str, Tensor]:
    """Our keys for theirs, without the tensors that the published model never uses."""
    weights = checkpoint.strip_wrappers(weights)
    unused = ["vae.loss.", "cvae.loss."]
    if "to_logits_rel.1.weight" not in weights:  # the autoregressive model
        unused += ["special_emb.", "estimation_pos_emb."]
    for pattern, replacement in _RENAMED.items():
        weights = {re.sub(pattern, replacement, key): value for key, value in weights.items()}
    return {key: value for key, value in weights.items() if not key.startswith(tuple(unused))}


def take_architecture(args: Namespace) -> None:
    """Set the flags that a published model or CLIP's blocks imply, unless they are given."""
    implied: dict[str, Any] = {} if args.which_transformer == "scratch" else {"heads": None}
    if args.which_transformer == "openai_clip_text":
        implied["dim"] = 512
    if source := args.checkpoint or args.dalle_path:
        implied = _architecture(source) if os.path.exists(source) else {}
    if args.mode == "train" and args.visual and implied.get("num_visuals") == 0:
        del implied["num_visuals"]  # a model of text alone gains a control
    vars(args).update({name: implied[name] for name in implied.keys() - args.given})


def _architecture(path: str | Path) -> dict[str, Any]:
    """The flags that rebuild a published model, from its shapes. Any other file gives none."""
    saved = checkpoint.load(checkpoint.find(path), verify=False)
    if "weights" not in saved:
        return {}
    weights = from_published(saved["weights"])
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
        "visual": visuals > 0,
        "num_visuals": visuals,
        "use_separate_visual_emb": "visual_emb.weight" in weights and not ar,
        "insert_sep": bool(stated.get("insert_sep")),
        "mask_sep": True,
    }
    if "text_emb.weight" in weights:
        return found | {"text_seq_len": len(weights["text_pos_emb.weight"]) - ar}
    narrow = weights.get("text_feature_mapping.1.weight")
    return found | {
        "fixed_language_model": stated.get("fixed_language_model") or "roberta-large",
        "text_emb_bottleneck": None if narrow is None else len(narrow),
    }
