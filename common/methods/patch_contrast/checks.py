"""Flag values that cannot work, and flags that have no effect."""

from argparse import Namespace
from collections.abc import Callable

from common.cli import note_idle
from common.errors import refuse_if
from common.methods.patch_contrast.model import architecture


def check_flags(args: Namespace, sizes_of: Callable[..., dict[str, int]] = architecture) -> None:
    """`sizes_of` is the script's `architecture`, which a copy may have changed."""
    refuse_if(args.mode == "predict" and not args.output, "--mode predict needs --output")
    if args.mode == "eval":
        note_idle(args, "output", "with --mode eval, which prints its scores")
    if args.mode != "train":
        return

    cells, pairs = args.cells, args.pairs
    refuse_if(
        any(args.image_size % cell or cell % args.patch_size for cell in cells),
        f"each of --cells {cells} must divide --image_size {args.image_size} "
        f"and be a multiple of --patch_size {args.patch_size}",
    )
    # The order matters, since a level gets its strides by its place in the list.
    in_order = len(cells) == len(pairs) and cells == sorted(set(cells))
    refuse_if(not in_order, f"--cells {cells} must increase, with one of --pairs {pairs} each")

    sizes = sizes_of(args)
    width, heads = sizes["embed_dim"], sizes["num_heads"]
    divides = width % 4 == 0 and width % heads == 0
    refuse_if(not divides, f"--width {width} must be a multiple of 4 and of --heads {heads}")
    refuse_if(args.batch_size * min(pairs) < 2, "--batch_size 1 with --pairs 1 has no negatives")
    refuse_if(args.jitter_strength[3] > 0.5, "--jitter_strength: the last, for hue, is at most 0.5")
    refuse_if(args.min_iou == 1, "--min_iou must be below 1")
    refuse_if(args.drop_path_rate == 1, "--drop_path_rate must be below 1")

    if not args.colour:
        note_idle(args, "jitter* greyscale blur solarize", "without --colour 1")
    if args.save_freq:
        note_idle(args, "save_every", "with --save_freq")
