"""Refusing flags that contradict each other, and noting those that have no effect."""

from argparse import Namespace

from common.cli import note_idle
from common.errors import refuse_if
from common.methods.tagger.model import is_tresnet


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
