"""Settling the flags that depend on others, and refusing those that contradict each other."""

import os
from argparse import Namespace
from pathlib import Path

from common import backbones, checkpoint, log
from common.backbones import is_timm_name
from common.cli import Parser, note_idle
from common.errors import refuse_if
from common.methods.tagger.model import is_tresnet


def settle_backbone(parser: Parser, args: Namespace) -> None:
    """What a --model_name that is a path or a Hugging Face name implies for other flags."""
    if args.mode != "train" or args.resume or "model_name" not in args.given:
        return
    continues = args.out_dir and any(Path(args.out_dir).glob("checkpoints/step_*.pt"))
    if continues:  # a relative path to a folder that is gone reads like a name
        saved = checkpoint.load(checkpoint.find(args.out_dir), verify=False)
        if saved["args"].get("model_name") == os.path.abspath(args.model_name):
            args.model_name = os.path.abspath(args.model_name)
    name = args.model_name
    if is_timm_name(name):
        return

    if os.path.isabs(name) and "pretrained" not in args.given:
        args.pretrained = True
    if continues:
        parser.inherit(args, args.out_dir, ["image_size"])  # the source may be gone
    elif not ("image_size" in args.given or args.ckpt or args.model_path):
        args.image_size = backbones.nearest_size(name, "--model_name", args.image_size)


def warn_of_random_weights(args: Namespace) -> None:
    """For a run that starts from no checkpoint. A timm name often stands for a bare network."""
    if not (args.pretrained or "pretrained" in args.given or is_timm_name(args.model_name)):
        log.warn(f"{args.model_name} starts from random weights. For its own, give --pretrained.")


def check_flags(args: Namespace) -> None:
    width = args.decoder_embedding
    refuse_if(width >= 0 and (width < 8 or width % 8), "--decoder_embedding must be 8, 16, 24, ...")
    refuse_if(args.num_of_groups == 0, "--num_of_groups cannot be 0")
    refuse_if(args.zsl != bool(args.word_vectors), "--zsl 1 and --word_vectors need each other")
    if args.zsl:
        refuse_if(not args.use_ml_decoder, "--zsl needs --use_ml_decoder 1")
        refuse_if(args.learn_query, "--zsl has no queries for --learn_query")
    starts_later = args.start_epoch or args.start_step
    refuse_if(starts_later and not args.ckpt, "--start_epoch and --start_step need --ckpt")
    if args.mode == "train":
        refuse_if(args.ckpt and args.model_path, "give --ckpt or --model_path, not both")
    for values in (args.mean, args.std):
        refuse_if(values and len(values) not in (1, 3), "--mean and --std take 1 or 3 numbers")

    if args.frelu and not is_tresnet(args.model_name):
        note_idle(args, "frelu", "on other models than the TResNets")
    if not args.use_ml_decoder:
        names = "num_of_groups decoder_embedding num_layers_decoder learn_query"
        note_idle(args, names, "with --use_ml_decoder 0")
    else:
        note_idle(args, "peak_weight", "without --use_ml_decoder 0")
