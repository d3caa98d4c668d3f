"""Flags that cannot work together, and flags that have no effect."""

import argparse
from argparse import Namespace
from collections.abc import Callable, Collection

import numpy as np

from common import flags
from common.cli import note_idle
from common.errors import refuse_if
from common.methods.mmvid.model import head_count
from common.methods.mmvid.vqgan_training import FLAG_NAMES


def numbers(count: int) -> Callable[[str], str]:
    """The type of a flag like 7,1,1,1. The value stays text, which `floats` reads."""

    def convert(text: str) -> str:
        if len([flags.non_negative_float(part) for part in text.split(",")]) != count:
            raise argparse.ArgumentTypeError(f"expected {count} numbers with commas between them")
        return text

    return convert


def floats(text: str) -> np.ndarray:
    return np.array(text.split(","), float)


def check_flags(args: Namespace, terms: Collection[str]) -> None:
    """`terms` names the losses that are switched on."""
    refuse_if(not terms, "--beta_msm or another loss weight must be above 0")
    low, high = floats(args.msm_bernoulli_prob)
    refuse_if(not low <= high <= 1, "--msm_bernoulli_prob needs LOW,HIGH with LOW <= HIGH <= 1")
    refuse_if(not floats(args.msm_strategy_prob).any(), "--msm_strategy_prob cannot be all 0")
    refuse_if(not floats(args.vid_strategy_prob).any(), "--vid_strategy_prob cannot be all 0")
    for name in ("beta_dis", "insert_sep", "use_separate_visual_emb", "debug"):
        refuse_if(args.ar and getattr(args, name), f"--{name} does not apply to --ar")
    if args.preset != "demo":  # which sets it for the masked model
        refuse_if(args.ar and args.pc_prob, "--pc_prob does not apply to --ar")
    refuse_if(args.negvc and "rel" not in terms, "--negvc needs --beta_rel, captions and no --ar")
    if args.mp_B > 1 or args.pnag_dynamic:
        refuse_if(not {"rel", "vid"} & {*terms}, "--mp_B and --pnag_dynamic need REL or VID")
    if args.mode == "train" and args.batch_size == 1:
        refuse_if("rel" in terms and not args.negvc, "--batch_size 1 needs --negvc for REL")
        swaps = "vid" in terms and floats(args.vid_strategy_prob)[0]
        refuse_if(swaps, "--batch_size 1 has no clip to swap: pass --vid_strategy_prob 0,1,1,1")

    refuse_if(args.dim % head_count(args), f"--heads {head_count(args)} must divide --dim")
    if args.fixed_language_model:
        refuse_if(args.bpe_path, "give --bpe_path or --fixed_language_model, not both")
    else:
        refuse_if(args.text_emb_bottleneck, "--text_emb_bottleneck needs --fixed_language_model")
    if args.which_transformer == "scratch":
        refuse_if(args.openai_clip_model_path, "--openai_clip_model_path needs --which_transformer")
    refuse_if(args.start_iter and not args.dalle_path, "--start_iter needs --dalle_path")
    refuse_if(args.start_iter >= args.iters, "--start_iter must be below --iters")
    refuse_if(args.mode == "predict" and not args.output, "--mode predict needs --output")


def note_idle_flags(args: Namespace, terms: Collection[str]) -> None:
    """Warn at start-up of each flag that the user set, and that other flags leave unused."""
    schedule = args.lr_scheduler
    for names, reason, applies in [
        ("beta_* *_prob rel_no_* mp_* mask_predict_*", "with --ar", args.ar),
        ("output", "with --mode eval, which prints its results", args.mode == "eval"),
        ("loss_img_weight", "without --ar", not args.ar),
        ("vid_strategy_prob", "without the VID loss", "vid" not in terms),
        ("dropout_vc", "with --fullvc or without controls", args.fullvc or not args.controls),
        ("mask_sep", "without --insert_sep", not args.insert_sep),
        ("lr_scheduler*", "with --no_lr_decay", args.no_lr_decay),
        ("lr_scheduler_warmup", f"with {schedule}", "warmup" not in schedule),
        ("lr_scheduler_step_size", f"with {schedule}", not schedule.startswith(("step", "cos"))),
        ("disc_start disc_width disc_activation", "with --disc_weight 0", not args.disc_weight),
        ("bpe_merges", "with a given vocabulary", args.bpe_path or args.fixed_language_model),
        (FLAG_NAMES, "with a given VQGAN", args.vae_path or args.dalle_path),
        ("which_tr* openai_clip* bpe_merges", "with --dalle_path", args.dalle_path),
        ("table_std", "with --dalle_path and no controls", args.dalle_path and not args.controls),
        ("perceptual_weight", "without --perceptual", not args.perceptual),
    ]:
        if applies:
            note_idle(args, names, reason)
