"""Flag values that cannot work, and flags that have no effect."""

from argparse import Namespace
from typing import Any

from common import log
from common.cli import note_idle
from common.errors import refuse_if


def check_flags(args: Namespace, sizes: dict[str, int]) -> None:
    """With --init, the script calls `check_sizes` itself, once it has read that."""
    refuse_if(args.mode == "predict" and not args.output, "--mode predict needs --output")
    if args.mode == "eval":
        note_idle(args, "output", "with --mode eval, which prints its scores")
    if args.mode != "train":
        return

    if not args.init:
        check_sizes(args, sizes)
    refuse_if(args.jitter_strength[3] > 0.5, "--jitter_strength: the last, for hue, is at most 0.5")
    refuse_if(args.min_iou == 1, "--min_iou must be below 1")
    refuse_if(args.drop_path_rate == 1, "--drop_path_rate must be below 1")
    refuse_if(
        args.preset == "adapt" and not args.init,
        "--preset adapt needs a model to adapt, as in --init facebook/dinov2-small",
    )

    if not args.colour:
        note_idle(args, "jitter* greyscale blur solarize", "without --colour 1")
    if args.save_freq:
        note_idle(args, "save_every", "with --save_freq")


def check_sizes(args: Namespace, sizes: dict[str, Any]) -> None:
    """The cells must suit the backbone, whose architecture is `sizes`."""
    cells, pairs = args.cells, args.pairs
    refuse_if(
        any(args.image_size % cell or cell % args.patch_size for cell in cells),
        f"each of --cells {cells} must divide --image_size {args.image_size} "
        f"and be a multiple of --patch_size {args.patch_size}",
    )
    # The order matters, since a level gets its strides by its place in the list.
    in_order = len(cells) == len(pairs) and cells == sorted(set(cells))
    refuse_if(not in_order, f"--cells {cells} must increase, with one of --pairs {pairs} each")

    width, heads = sizes["embed_dim"], sizes["num_heads"]
    divides = width % 4 == 0 and width % heads == 0
    refuse_if(not divides, f"--width {width} must be a multiple of 4 and of --heads {heads}")
    refuse_if(args.batch_size * min(pairs) < 2, "--batch_size 1 with --pairs 1 has no negatives")


def check_training(args: Namespace, depth: int) -> None:
    """What trains, and when, in a backbone of `depth` blocks."""
    refuse_if(
        args.head_epochs >= args.epochs,
        f"--head_epochs {args.head_epochs:g} leaves none of --epochs {args.epochs} to the backbone",
    )
    if args.train_blocks > depth and "train_blocks" in args.given:
        log.warn(f"--train_blocks is {args.train_blocks}, but the backbone has only {depth}")
    if args.train_blocks and not args.init:
        log.warn("--train_blocks without --init leaves the earlier layers at their random start")
    if args.warmup_epoch > args.epochs:
        log.warn(f"--warmup_epoch {args.warmup_epoch:g} outlasts --epochs {args.epochs}")
