"""Dense pretraining of a ViT on unlabelled photos, by contrasting the cells of two crops.

    bash launch.sh train_patch_contrast.py                        # the demo: a minute on a CPU
    bash launch.sh train_patch_contrast.py --data_root photos/    # adapts DINOv2 to a small set
    bash launch.sh train_patch_contrast.py --data_root photos/ --preset paper  # ViT-S from scratch
    bash launch.sh train_patch_contrast.py --mode export --checkpoint RUN --output backbone/
    bash launch.sh train_patch_contrast.py --mode predict --checkpoint RUN --input new --output out

Each crop is cut into square cells at several sizes, called levels. Two cells that show the same
place are a positive pair. The method is Multi-Grained Contrast: Shen, Chen and Wang,
arXiv:2407.02014. The manual is docs/patch_contrast.md.
"""

import copy
import itertools
import math
from argparse import Namespace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from common import backbones, cli, distributed, flags, log, optim, predictor, resume, sync_bn
from common.augment import Box, blur, draw_colours, greyscale_, jitter_, random_box, try_box
from common.data import files, images, splits
from common.errors import refuse_if
from common.flags import boolean, non_negative_float, positive_float, positive_int, share
from common.launch import command_line, launch
from common.loader import Batch, EvalLoader, TrainLoader, as_batch, examples, fitting_batch
from common.methods.patch_contrast import data, probes, published, report, segmentation
from common.methods.patch_contrast.model import ViT, is_foundation, is_own, read_file, read_init
from common.methods.patch_contrast.predict import FeaturePredictor, write_backbone, write_features
from common.run import Run, print_metrics
from common.schedules import cosine, ema_decay

# ---------------------------------------------------------------------------------------- flags

IMAGENET = {"epochs": 200, "warmup_epoch": 30.0, "batch_size": 512, "drop_path_rate": 0.1}
TINY = {
    "arch": "vit-micro",
    "image_size": 32,
    "patch_size": 8,
    "cells": [8, 16, 32],
    "pairs": [6, 4, 1],
    "dim": 32,
    "mlp_dim": 128,
    "head_activation": "gelu",  # ReLU's kink magnifies rounding, so that world sizes drift apart
    "drop_path_rate": 0.0,
    "colour": False,  # the colour steps are too hard for so small a model and so short a run
    "epochs": 10,
    "warmup_epoch": 0.25,
    "batch_size": 16,
    "lr_base": 0.048,
    "momentum_rate": 0.99,
    "log_every": 60,
    "workers": 0,
}
SMALL = {  # adapts a trained model. The architecture and the cells follow --init
    "init": "facebook/dinov2-small",
    "epochs": 3,
    "head_epochs": 1.0,
    "warmup_epoch": 0.25,
    "batch_size": 16,
    "lr_base": 0.016,
    "backbone_lr_scale": 0.1,
    "train_blocks": 4,
    "weight_decay": 0.0,
    "weight_decay_end": 0.0,
    "drop_path_rate": 0.0,
    "momentum_rate": 0.99,
    "temp": 0.5,
    "pairs": [64, 4, 1],
    "skip_cells": False,
    "mlp_dim": 512,
    "projector_depth": 2,
    "head_activation": "gelu",
    "jitter_strength": [0.2, 0.2, 0.1, 0.02],
    "greyscale": 0.0,
    "blur": [0.0, 0.0],
    "solarize": [0.0, 0.0],
}
# The width, depth and attention heads of each --arch.
SIZES = {"vit-micro": (64, 2, 4), "vit-small": (384, 12, 8), "vit-base": (768, 12, 12)}


def parse_args(argv: list[str] | None = None) -> Namespace:
    presets: dict[str, Any] = {"tiny": TINY, "small": SMALL, "adapt": SMALL, "imagenet": IMAGENET}
    parser = cli.Parser(__doc__, method="patch_contrast", presets=presets, data_flags=["data_root"])
    parser.set_defaults(epochs=800, batch_size=256, log_every=10, save_every=None)
    parser.most_needed = """--data_root --val_root --probe_root --ignore_index --preset --init
        --image_size --epochs --batch_size --out_dir --mode --checkpoint --input --output"""

    add = parser.group("data", modes=["train", "eval"])
    add("--data_root", None, "folder of photos; val/ and test/ in it are held out", type=flags.path)
    add("--val_root", None, "folder of photos to score, never trained on", type=flags.path)
    about = "without --val_root or val/, hold out about a tenth of the photos, or this many"
    add("--val_images", 1000, about, type=flags.non_negative_int)
    about = "most training photos that vote in the kNN probe; 0 turns it off"
    add("--knn_images", 20000, about, type=flags.non_negative_int)
    about = "folder with {train,val}/{images,masks}, to score the features on segmentation"
    add("--probe_root", None, about, type=flags.path)
    about = "the masks' unlabelled value: a number, 0xRRGGBB, or rest for all beyond classes.txt"
    add("--ignore_index", None, about, type=str.lower)
    splits.add_flags(parser)
    flags.add_white(parser)

    add = parser.group("views", kind="fixed", modes=["train", "eval", "predict"])
    add("--image_size", 224, "side in pixels that each crop is resized to", type=positive_int)
    add = parser.group("views", kind="fixed", modes=["train"])
    add("--cells", [16, 32, 112], "each level's cell side, in pixels", type=positive_int, nargs="+")
    add("--pairs", [10, 10, 2], "each level's cell pairs per image", type=positive_int, nargs="+")
    add("--skip_cells", True, "spread few pairs out by skipping cells; 0 uses all", type=boolean)
    add("--min_scale", 0.2, "smallest share of the photo in a crop", type=share)
    add("--min_iou", 0.2, "the IoU of the two crops must exceed this", type=share)
    add("--colour", True, "0 turns off jitter, greyscale, blur and solarize", type=boolean)
    add("--jitter", 0.8, "chance of colour jitter", type=share)
    about = "largest change of brightness, contrast, saturation and hue"
    add("--jitter_strength", [0.4, 0.4, 0.2, 0.1], about, type=share, nargs=4)
    add("--greyscale", 0.2, "chance of greyscale", type=share)
    add("--blur", [1.0, 0.1], "chance of blur in each view", type=share, nargs=2)
    add("--solarize", [0.0, 0.2], "chance to solarize each view", type=share, nargs=2)

    add = parser.group("backbone")  # a run that starts from this one inherits these
    add("--heads", None, "attention heads; overrides --arch", type=positive_int)
    add = parser.group("backbone", modes=["train"])
    add("--arch", "vit-small", "sets the backbone's width, depth and heads", choices=list(SIZES))
    add("--width", None, "width of a token; overrides --arch", type=positive_int)
    add("--depth", None, "number of transformer blocks; overrides --arch", type=positive_int)
    add("--patch_size", 16, "side of a token, in pixels", type=positive_int)

    add = parser.group("heads", kind="fixed", modes=["train"])
    add("--dim", 128, "output width of projectors and predictors", type=positive_int)
    add("--mlp_dim", 4096, "hidden width of projectors and predictors", type=positive_int)
    about = "activation in projectors and predictors"
    add("--head_activation", "relu", about, choices=["relu", "gelu"])
    add("--projector_depth", 3, "linear layers in a projector", type=positive_int)
    add("--predictor_depth", 2, "linear layers in a predictor", type=positive_int)

    add = parser.group("training", kind="fixed", modes=["train"])
    about = "start from a timm or Hugging Face ViT, a run, an export or a published file"
    add("--init", None, about, type=backbones.path_or_name)
    about = "weight each pair by its overlap, or take the published plain mean"
    add("--loss", "weighted", about, choices=["weighted", "published"])
    add("--temp", 0.1, "temperature of the loss", type=positive_float)
    add("--lr_base", 1e-3, "peak learning rate per 256 images in an update", type=positive_float)
    add("--min_lr", 1e-6, "learning rate at the end", type=non_negative_float)
    add("--warmup_epoch", 10.0, "epochs of warm-up", type=non_negative_float)
    add("--head_epochs", 0.0, "epochs at first that train only the heads", type=non_negative_float)
    add("--backbone_lr_scale", 1.0, "the backbone's rate over the heads'", type=positive_float)
    about = "train only so many of the backbone's last blocks; 0 trains all of it"
    add("--train_blocks", 0, about, type=flags.non_negative_int)
    add("--weight_decay", 0.05, "weight decay at the start", type=non_negative_float)
    add("--weight_decay_end", 0.05, "weight decay at the end", type=non_negative_float)
    add("--decay_all", False, "decay biases and norms too, as published", type=boolean)
    add("--momentum_rate", 0.996, "EMA rate of the momentum branch; it rises to 1", type=share)
    add("--drop_path_rate", 0.05, "stochastic depth of the last block", type=share)
    add("--clip_grad", True, "clip each gradient tensor to norm 3", type=boolean)
    flags.add_grad_checkpointing(parser)

    add = parser.group("prediction", kind="action", modes=["eval", "predict", "export"])
    add("--branch", "online", "which branch's backbone to use", choices=["online", "momentum"])
    add = parser.group("prediction", kind="action", modes=["predict"])
    add("--features", "image", "write one vector per image or patch", choices=["image", "patch"])
    published.add_spellings(parser)

    args = parser.resolve(argv)
    views = "min_scale min_iou colour jitter jitter_strength greyscale blur solarize".split()
    args.paper_views = {name: parser.get_default(name) for name in views}  # for `evaluate`
    if args.needs_preset:
        parser.choose_preset(args, *suitable_preset(args))
    refuse_if(args.mode == "predict" and not args.output, "--mode predict needs --output")
    if args.mode == "eval":
        cli.note_idle(args, "output", "with --mode eval, which prints its scores")
        has_other_masks = args.probe_root != parser.stored(args.checkpoint).get("probe_root")
        if has_other_masks and "ignore_index" not in args.given:
            args.ignore_index = None
    if not args.probe_root:
        cli.note_idle(args, "ignore_index", "without --probe_root")
    if not args.colour:
        cli.note_idle(args, "jitter jitter_strength greyscale blur solarize", "without --colour 1")
    if args.save_freq:
        cli.note_idle(args, "save_every", "with --save_freq")

    if args.mode != "train":
        sizes = read_file(args.checkpoint, args.heads).architecture
        if args.mode == "export" or "image_size" not in args.given:
            args.image_size = sizes["img_size"]
        args.patch_size = patch = sizes["patch_size"]
        refuse_if(args.image_size % patch, f"--image_size must be a multiple of {patch}, a patch")
    elif not args.init:
        check_flags(args)  # with --init, `settle` does it
    elif not args.is_stored and is_own(args.init):
        parser.inherit(args, args.init)
    return args


def suitable_preset(args: Namespace) -> tuple[str, str]:
    """The recipe for a command that names none, and the reason."""
    if args.init and is_own(args.init):
        was_adapted = resume.read_args(args.init).get("preset") in ("small", "adapt")
        return "small" if was_adapted else "paper", "--init's recipe. --preset small adapts a model"
    from_scratch = {"arch", "width", "depth", "heads", "patch_size", "cells", "loss", "decay_all"}
    if not args.init and (named := args.given & from_scratch):
        return "paper", f"--{min(named)} without --init. To adapt DINOv2: --preset small"
    if files.count_files(args.data_root, images.IMAGE_SUFFIXES, "--data_root", 100_000) < 100_000:
        return "small", "under 100,000 images. The published recipe is --preset paper"
    return "paper", "100,000 images or more. To adapt a trained model: --preset small"


def check_flags(args: Namespace) -> None:
    cells, pairs, sizes = args.cells, args.pairs, architecture(args)
    misfits = any(args.image_size % cell or cell % args.patch_size for cell in cells)
    rule = f"divide --image_size {args.image_size} and hold whole patches"
    refuse_if(misfits, f"each of --cells {cells} must {rule} of --patch_size {args.patch_size}")
    # The order matters, since a level gets its strides by its place in the list.
    in_order = len(cells) == len(pairs) and cells == sorted(set(cells))
    refuse_if(not in_order, f"--cells {cells} must increase, with one of --pairs {pairs} each")
    divides = sizes["embed_dim"] % 4 == 0 and sizes["embed_dim"] % sizes["num_heads"] == 0
    refuse_if(not divides, "--width must be a multiple of 4 and of --heads")
    refuse_if(args.batch_size * min(pairs) < 2, "--batch_size 1 with --pairs 1 has no negatives")
    refuse_if(args.jitter_strength[3] > 0.5, "--jitter_strength: the last, for hue, is at most 0.5")
    refuse_if(args.min_iou == 1, "--min_iou must be below 1")
    refuse_if(args.drop_path_rate == 1, "--drop_path_rate must be below 1")
    refuse_if(args.head_epochs >= args.epochs, "--head_epochs must be below --epochs")


def architecture(args: Namespace) -> dict[str, int]:
    """The backbone's sizes that the flags ask for, under timm's names."""
    width, depth, heads = SIZES[args.arch]
    sizes = args.width or width, args.depth or depth, args.heads or heads
    return ViT.sizes(args.image_size, args.patch_size, *sizes)


def settle(args: Namespace, init: dict[str, Any] | None, photos: int) -> None:
    """Set the flags that follow the architecture of --init, the number of photos and the ranks."""
    batches = photos // fitting_batch(photos, args, drop_last=True)
    steps = math.ceil(batches / args.gradient_accumulation_steps)  # in an epoch
    if args.preset == "small":  # in a short run, the backbone and its average must still move
        if (times := math.ceil(20 / steps)) > 1 and "epochs" not in args._flags.settled:
            lengths = ["epochs", "head_epochs", "warmup_epoch", "eval_every"]  # 60 steps at least
            cli.derive(args, {name: times * getattr(args, name) for name in lengths})
        cli.derive(args, {"head_epochs": min(args.head_epochs, args.epochs / 3)})
        cli.derive(args, {"momentum_rate": ema_decay(args.momentum_rate, args.epochs * steps)})
    if init:
        patch = init["patch_size"]
        found = {"width": init["embed_dim"], "depth": init["depth"], "heads": init["num_heads"]}
        if "arch" in args.given:  # then it must agree
            found |= {"width": None, "depth": None}
        cli.derive(args, found | {"patch_size": patch})
        differs = any(init.get(name, size) != size for name, size in architecture(args).items())
        advice = "Leave out --arch, --width, --depth, --heads and --patch_size."
        refuse_if(differs, f"the flags contradict --init, which has {init}. {advice}")
        if "cells" not in args.given and (is_foundation(init) or args.preset in ("small", "adapt")):
            cells = sorted({patch, 2 * patch, args.image_size // 2})  # two may coincide
            cli.derive(args, {"cells": cells, "pairs": args.pairs[: len(cells)]})
        check_flags(args)
    if args.num_workers is not None:
        args.workers = math.ceil(args.num_workers / distributed.world_size())
    if args.save_freq or args.save_every is None:
        args.save_every = (args.save_freq or 10) * steps


# -------------------------------------------------------------------------------------- samples

Stride = tuple[int, int, int]  # (scale, low, high): use every n-th cell, n = scale * IoU, clamped


class Level(NamedTuple):
    grid: int  # cells on a side of a view
    pairs: int  # matched pairs of cells that an image gives
    strides: list[Stride]  # along the rows, and along the columns


def make_levels(args: Namespace) -> list[Level]:
    """The first two levels skip cells, so that their few pairs spread over the overlap."""
    strides = {0: [(12, 2, 8), (8, 2, 6)], 1: [(8, 2, 4), (4, 1, 3)]}  # by level
    strides = strides if args.skip_cells else {}
    return [
        Level(args.image_size // cell, pairs, strides.get(number, [(1, 1, 1)] * 2))
        for number, (cell, pairs) in enumerate(zip(args.cells, args.pairs, strict=True))
    ]


def two_views(path: Path, how: Namespace, rng: np.random.Generator) -> tuple[list[Box], Batch]:
    """Two crops of a photo; their pixels, and the random numbers for `recolour`."""
    # A large JPEG may come smaller, if its smallest crop still has the pixels of a view.
    least_side = how.image_size / how.min_scale**0.5 if how.min_scale else None
    image = images.read_image(path, least_side, how.white)
    boxes, pixels = two_boxes(image.size, how, rng), np.asarray(image)[None]
    views = torch.cat([box.view(pixels, how.image_size) for box in boxes])
    draws = []
    for p_blur, p_solarize in zip(how.blur, how.solarize, strict=True):
        strengths = how.jitter_strength if rng.random() < how.jitter else [0] * 4
        row = draw_colours(rng, strengths, how.greyscale, p_blur)
        draws.append([*row, rng.random() < p_solarize])
    return boxes, {"views": views, "draws": np.array(draws, np.float32)}


def two_boxes(size: tuple[int, int], how: Namespace, rng: np.random.Generator) -> list[Box]:
    """Two crops that overlap, each mirrored or not."""
    first = random_box(size, (how.min_scale, 1), rng)
    for tries in itertools.count():
        second = try_box(size, (how.min_scale, 1), rng)
        if (second and first.iou(second) > how.min_iou) or (not second and tries >= 1000):
            break
    second = second or Box(0, 0, *size)  # a panorama, which no box fits
    return [box._replace(flipped=rng.random() < 0.5) for box in (first, second)]


def recolour(batch: Batch, how: Namespace) -> Tensor:
    """A batch's views after the colour steps, which run on the device. They stay uint8."""
    views, draws = batch["views"], batch["draws"].flatten(0, 1)
    if not how.colour:
        return views
    x = views.flatten(0, 1)[:, :, None] / 255  # [2B, 3, 1 frame, S, S]
    if how.jitter:
        jitter_(x, draws)
    greyscale_(x, draws)
    if any(how.blur):
        scale = views.shape[-1] / 224
        x = blur(x, draws, math.ceil(6 * scale), scale)  # out to three sigmas at least
    x.clamp_(max=2 - draws[:, 10].view(-1, 1, 1, 1, 1) - x)  # if solarized, min(x, 1 - x)
    return x.mul_(255).round_().byte().reshape(views.shape)


def overlaps(
    span1: tuple[int, int], span2: tuple[int, int], grid: int, step: int
) -> list[tuple[int, int, int]]:
    """Along one axis: (cell of view 1, cell of view 2, shared length), for every `step`-th cell of
    view 1 from the first that overlaps. A span is a crop's (start, length) in the photo.

    Lengths are in 1/grid of a pixel, which makes them whole numbers and the matching exact.
    """
    (start1, side1), (start2, side2) = span1, span2  # in these units, a cell is `side` long
    offset = grid * (start1 - start2)
    found = []
    for cell1 in range(max(-offset // side1, 0), grid, step):
        low = offset + cell1 * side1  # the cell's edges, from the start of view 2
        high = low + side1
        for cell2 in range(max(low // side2, 0), min(math.ceil(high / side2), grid)):
            shared = min(high, (cell2 + 1) * side2) - max(low, cell2 * side2)
            found.append((cell1, cell2, shared))
    return found


def match_cells(a: Box, b: Box, level: Level) -> list[tuple[int, int, float]]:
    """The level's most overlapping pairs, as (cell of view 1, cell of view 2, weight).

    The weight is the area that two cells share over the sum of their own, so it is 0.5 for equal
    cells. Missing pairs are padded with (0, 0, 0).
    """
    grid, iou = level.grid, a.iou(b)
    steps = [min(max(int(scale * iou), low), high) for scale, low, high in level.strides]
    # Along each axis: (cell of view 1, cell of view 2, the length that they share).
    rows = overlaps((a.top, a.height), (b.top, b.height), grid, steps[0])
    columns = overlaps((a.left, a.width), (b.left, b.width), grid, steps[1])

    areas = a.area + b.area
    pairs = []
    for (row1, row2, height), (column1, column2, width) in itertools.product(rows, columns):
        cell1 = row1 * grid + (grid - 1 - column1 if a.flipped else column1)
        cell2 = row2 * grid + (grid - 1 - column2 if b.flipped else column2)
        pairs.append((cell1, cell2, height * width / areas))
    pairs.sort(key=lambda pair: -pair[2])  # stable, so ties keep their order in the photo
    padding = [(0, 0, 0.0)] * level.pairs
    return (pairs + padding)[: level.pairs]


class Samples:
    """Two views of a photo, and the K matched pairs of all levels in turn. A batch of B holds:

    views    [B, 2, 3, S, S]  uint8, 0 to 255, of --image_size S; the backbone normalises them
    draws    [B, 2, 11]       the random numbers by which `recolour` changes each view
    cells    [B, K, 2]        a pair's cell in each view, numbered row by row
    weights  [B, K]           how much a pair's cells overlap; 0 marks padding
    """

    def __init__(self, photos: data.Photos, args: Namespace) -> None:
        self.paths = photos.paths
        self.args = args

    def __len__(self) -> int:
        return len(self.paths)

    def load(self, index: int, rng: np.random.Generator) -> dict[str, Any]:
        (a, b), sample = two_views(self.paths[index], self.args, rng)
        table = np.concatenate([match_cells(a, b, level) for level in make_levels(self.args)])
        cells, weights = table[:, :2].astype(np.int64), table[:, 2].astype(np.float32)
        return sample | {"cells": cells, "weights": weights}


# ---------------------------------------------------------------------------------------- model


def make_backbone(sizes: dict[str, Any], drop_path_rate: float = 0.0) -> ViT:
    """Every mode builds its backbones here, so a change also reaches eval, predict and export."""
    return ViT(sizes, drop_path_rate)


def head(width: int, depth: int, args: Namespace) -> nn.Sequential:
    """A projector or a predictor: an MLP of `depth` linear layers, each with BatchNorm."""
    layers: list[nn.Module] = []
    for _ in range(depth - 1):
        layers += [nn.Linear(width, args.mlp_dim, bias=False), nn.BatchNorm1d(args.mlp_dim)]
        layers.append(nn.ReLU(inplace=True) if args.head_activation == "relu" else nn.GELU())
        width = args.mlp_dim
    layers += [nn.Linear(width, args.dim, bias=False), nn.BatchNorm1d(args.dim, affine=False)]
    for layer in layers:
        if isinstance(layer, nn.Linear):
            nn.init.normal_(layer.weight, std=0.02)
    return nn.Sequential(*layers)


def pool(tokens: Tensor, grid: int) -> Tensor:
    """Average a square of tokens [B, N, D] into cells [B, grid * grid, D]."""
    block = math.isqrt(tokens.shape[1]) // grid  # tokens on a side of a cell
    blocks = tokens.unflatten(1, (grid, block, grid, block))  # [B, grid, block, grid, block, D]
    return blocks.mean((2, 4)).flatten(1, 2)


class PatchContrast(nn.Module):
    """The online branch predicts, for each cell, the momentum branch's code of its partner."""

    def __init__(self, args: Namespace, init: dict[str, Any] | None = None) -> None:
        super().__init__()
        sizes = architecture(args) | (init or {})  # the weights of --init may have more options
        self.levels = make_levels(args)
        self.backbone = make_backbone(sizes, args.drop_path_rate)
        self.projectors, self.predictors = nn.ModuleList(), nn.ModuleList()
        for _ in self.levels:
            self.projectors.append(head(self.backbone.width, args.projector_depth, args))
            self.predictors.append(head(args.dim, args.predictor_depth, args))
        self.momentum_backbone = make_backbone(sizes).requires_grad_(False)
        self.momentum_backbone.load_state_dict(self.backbone.state_dict())
        self.momentum_projectors = copy.deepcopy(self.projectors).requires_grad_(False)

    def forward(self, views: Tensor, cells: Tensor) -> tuple[Tensor, Tensor]:
        """Queries and keys, each [B, K, 2 views, dim]."""
        pixels = views.flatten(0, 1)  # [2B, 3, S, S]
        tokens = self.backbone(pixels)  # [2B, N patches, width D]
        queries = self.encode(tokens, cells, self.projectors, self.predictors)
        with torch.no_grad():
            keys = self.encode(self.momentum_backbone(pixels), cells, self.momentum_projectors)
        return queries, keys

    def encode(self, tokens: Tensor, cells: Tensor, *stages: nn.ModuleList) -> Tensor:
        """Pick the matched cells from `tokens` [2B, N, D], and apply their level's heads."""
        level_cells = cells.split([level.pairs for level in self.levels], dim=1)
        codes = []
        for number, level in enumerate(self.levels):
            features = pool(tokens, level.grid)  # [2B, grid * grid, D]
            index = level_cells[number].mT.flatten(0, 1)  # [2B, pairs]
            index = index[:, :, None].expand(-1, -1, features.shape[2])  # [2B, pairs, D]
            features = features.gather(1, index).unflatten(0, (-1, 2))  # [B, 2, pairs, D]
            # One view at a time, since each has BatchNorm statistics of its own.
            views = [view.flatten(0, 1) for view in features.unbind(1)]  # 2 x [B * pairs, D]
            for heads in stages:
                views = [heads[number](view) for view in views]  # 2 x [B * pairs, dim]
            codes.append(torch.stack(views, dim=1).unflatten(0, (-1, level.pairs)))
        return torch.cat(codes, dim=1)  # [B, K, 2, dim]

    def update_momentum_branch(self, rate: float) -> None:
        optim.ema_update_(self.momentum_backbone.parameters(), self.backbone.parameters(), rate)
        optim.ema_update_(self.momentum_projectors.parameters(), self.projectors.parameters(), rate)


def make_model(args: Namespace, photos: int) -> PatchContrast:
    """The model that training begins with."""
    source = None
    if args.init:  # once a run has begun, its own checkpoint stands in
        source = read_init(args.resume_from or args.init, args.image_size, args.heads)
    init = source.architecture if source else None
    settle(args, init, photos)
    model = PatchContrast(args, init)
    if source:
        source.start(model)
    vit = model.backbone.net
    if args.train_blocks:
        if not source:
            log.warn("--train_blocks without --init leaves the other blocks at random weights")
        vit.requires_grad_(False)
        vit.blocks[-args.train_blocks :].requires_grad_(True)
        vit.norm.requires_grad_(True)
    vit.set_grad_checkpointing(args.grad_checkpointing)
    return model


def restore(args: Namespace) -> ViT:
    """The backbone in --checkpoint, on the device."""
    source = read_file(args.checkpoint, args.heads)
    backbone = make_backbone(source.architecture)
    source.restore(backbone, args.branch)
    return backbone.to(distributed.device()).eval()


# ----------------------------------------------------------------------------------------- loss


def false_negatives(cells: Tensor, weights: Tensor, first: int) -> Tensor:
    """The keys to hide from each query: padding, and pairs of its image that share a cell with it.

    A row is a pair. This rank's R = B * pairs rows begin at row `first` of all ranks' `weights`.
    """
    photos, pairs, _ = cells.shape  # [B, pairs, 2]
    rows = photos * pairs
    shares_cell = (cells[:, :, None] == cells[:, None]).any(3)  # [B, pairs, pairs]
    same_image = torch.eye(photos, dtype=torch.bool, device=cells.device)  # [B, B]
    repeats = same_image[:, None, :, None] & shares_cell[:, :, None]  # [B, pairs, B, pairs]
    repeats = F.pad(repeats.view(rows, rows), (first, len(weights) - first - rows))  # [R, all rows]
    hidden = repeats | (weights == 0)
    hidden.diagonal(first).fill_(False)  # a query always sees its positive
    return hidden


def info_nce(
    queries: Tensor, keys: Tensor, weights: Tensor, cells: Tensor, temp: float, published: bool
) -> dict[str, Tensor]:
    """One level's loss, summed over the two directions, and statistics that show a collapse.

    This rank's unit-length `queries` [2, R, dim] meet all ranks' `keys` [2, all rows, dim].
    """
    directions, rows, _ = queries.shape
    first = distributed.rank() * rows  # the positive of query i is key first + i
    logits = (queries / temp) @ keys.mT  # [2, R, all rows]
    if published:  # the published weights cancel, which leaves a plain mean, padding included
        weights = torch.ones_like(weights)
        hidden = weights.new_zeros(1, len(weights), dtype=torch.bool)
    else:
        hidden = false_negatives(cells, weights, first)
        logits = logits.masked_fill(hidden, -torch.inf)

    # Each row's share of the global loss, times the number of ranks, which DDP divides by.
    shares = weights[first : first + rows] * distributed.world_size() / weights.sum().clamp(1e-9)
    positives = logits.diagonal(first, 1, 2)  # [2, R]
    cross_entropy = logits.logsumexp(2) - positives  # [2, R]
    loss = (cross_entropy * shares).sum()
    with torch.no_grad():
        wins = (logits >= positives[:, :, None]).sum(2) == 1  # a tie does not count
        visible_keys = (~hidden).sum(1)
        return {
            "loss": loss,
            "uniform": directions * (visible_keys.log() * shares).sum(),  # the loss if all keys tie
            "top1": (wins * shares).sum() / directions,
            "cosine": (temp * positives * shares).sum() / directions,
            "spread": probes.spread(keys),
        }


def contrastive_loss(
    queries: Tensor, keys: Tensor, batch: dict[str, Tensor], args: Namespace
) -> tuple[Tensor, dict[str, Tensor]]:
    """The mean of the levels' InfoNCE losses, weighted by their --pairs; and values to log."""
    queries = F.normalize(queries.float(), dim=3)  # [B, K, 2, dim]
    keys = F.normalize(keys.float(), dim=3).flip(2)  # a view's queries meet the other view's keys

    # The keys of all ranks serve as negatives. Their weights travel in the same message.
    packed = torch.cat([keys.flatten(2), batch["weights"][:, :, None]], dim=2)
    packed = distributed.all_cat(packed)  # [ranks * B, K, 2 * dim + 1]
    keys = packed[:, :, :-1].unflatten(2, (2, -1))  # [ranks * B, K, 2, dim]
    weights = packed[:, :, -1]  # [ranks * B, K]

    losses: list[Tensor] = []
    logged: dict[str, Tensor] = {}
    plain_mean = args.loss == "published"
    by_level = [each.split(args.pairs, dim=1) for each in (queries, keys, weights, batch["cells"])]
    levels = zip(args.cells, args.pairs, *by_level, strict=True)
    for side, pairs, queries, keys, weights, cells in levels:
        queries = queries.flatten(0, 1).transpose(0, 1)  # [2, B * pairs, dim]
        keys = keys.flatten(0, 1).transpose(0, 1)  # [2, ranks * B * pairs, dim]
        values = info_nce(queries, keys, weights.flatten(), cells, args.temp, plain_mean)
        losses.append(values["loss"] * pairs / sum(args.pairs))
        logged |= {f"cell{side}/{name}": value for name, value in values.items()}
    return torch.stack(losses).sum(), logged


# ----------------------------------------------------------------------------------- evaluation


class ProbePairs(Samples):
    """Two fixed views of each photo, and for each token of the first its partner in the second."""

    def load(self, index: int, rng: np.random.Generator) -> dict[str, Any]:
        rng = np.random.default_rng(index)  # the loader's generator would follow --seed
        (a, b), sample = two_views(self.paths[index], self.args, rng)
        grid = self.args.image_size // self.args.patch_size
        return sample | {"partners": probes.true_partners(a, b, grid)}


def evaluate(backbone: ViT, photos: data.Photos, args: Namespace) -> dict[str, float]:
    """How often a token's nearest neighbour in the other view is the same place in the photo, and
    how often the training photos that are nearest to a photo have its class."""
    if not photos:
        return {}
    how = Namespace(**vars(args) | args.paper_views)  # so that all recipes' scores compare
    pairs = EvalLoader(ProbePairs(photos, how), args)
    batches = (batch | {"recoloured": recolour(batch, how)} for batch in pairs)
    metrics = probes.correspondence(backbone, batches, args)
    return metrics | (probes.knn(backbone, photos.voters, photos, args) if photos.voters else {})


def validate(
    run: Run, backbone: ViT, val: data.Photos, miou: segmentation.MiouProbe | None
) -> dict[str, float]:
    """Log the probes. They are too crude to choose a checkpoint, so there is no best.pt."""
    metrics = evaluate(backbone, val, run.args)
    if miou:
        scores, by_class = miou(backbone)
        metrics = scores | metrics
        run.show_table("IoU by class", by_class)
    if val and distributed.is_main():
        samples = Samples(val.pick(6), run.args)
        if batch := as_batch(examples(samples, len(samples))):
            report.show_samples(run, backbone, samples, batch, recolour(batch, run.args))
    run.log_eval(metrics)
    return metrics


def eval_checkpoint(args: Namespace) -> None:
    val = data.read_validation_data(args)
    has_masks = args.probe_root and ("probe_root" in args.given or Path(args.probe_root).exists())
    miou = segmentation.MiouProbe(args) if has_masks else None
    voters = val.voters.paths if val.voters else []
    args.white = images.find_white(itertools.chain(val.paths, voters), args.white)
    backbone = restore(args)
    metrics = evaluate(backbone, val, args) | (miou(backbone)[0] if miou else {})

    torch.manual_seed(args.seed)  # gives the network that a run without --init begins with
    untrained = make_backbone(backbone.architecture).to(distributed.device())
    for name, value in evaluate(untrained, val, args).items():
        if name in ("correspondence", "knn"):
            metrics[f"{name}_untrained"] = value
    print_metrics(metrics)


# ----------------------------------------------------------------------------------------- loop


def train(args: Namespace) -> None:
    photos, val, test, seen = data.read_sets(args)
    args.white = images.find_white(itertools.chain(photos.paths, val.paths, test.paths), args.white)
    miou = segmentation.MiouProbe(args) if args.probe_root else None
    model = make_model(args, len(photos))
    loader = TrainLoader(Samples(photos, args), args, drop_last=True)
    if args.warmup_epoch > args.epochs:
        log.warn(f"--warmup_epoch {args.warmup_epoch:g} outlasts --epochs {args.epochs}")

    sync_bn.convert_sync_bn(model)
    net = distributed.wrap(model.to(distributed.device()), args.compile)

    steps = loader.total_steps
    warmup_steps = round(args.warmup_epoch * loader.steps_per_epoch)
    head_steps = round(args.head_epochs * loader.steps_per_epoch)
    peak_lr = args.lr_base * loader.batch_size * args.gradient_accumulation_steps / 256
    optimizer = optim.adamw(
        model,
        peak_lr,
        args.weight_decay,
        decay_all=args.decay_all,
        no_decay=["cls_token", "reg_token"],
        lr_scales={"backbone": args.backbone_lr_scale},
    )
    optimizer = optim.shard(optimizer, args.shard_optimizer)
    trainable = optim.trainable_parameters(model)
    log.info(f"peak learning rate {peak_lr:.3g}")

    described = photos.describe("training") | val.describe("validation")
    described |= miou.description if miou else {}
    about = model.backbone.about()
    with Run(args, described, model=model, optimizer=optimizer, about=about, seen=seen) as run:
        report.describe(run, model, photos, val, miou)
        if run.step == 0:  # these scores are stored, since --init may not last
            first = validate(run, model.backbone, val, miou)
            about |= {f"first_{name}": float(value) for name, value in first.items()}
        for batch in run.batches(loader):  # see Samples for what a batch holds
            views = recolour(batch, args)
            with run.forward(net):  # autocast
                queries, keys = net(views, batch["cells"])  # each [B, K, 2, dim]
            loss, level_values = contrastive_loss(queries, keys, batch, args)
            if run.backward(loss):  # true once the gradients of an update are complete
                if run.step < head_steps:
                    model.backbone.zero_grad()  # AdamW skips these, weight decay included
                if args.clip_grad:
                    optim.clip_each_(trainable, 3.0)
                lr = cosine(run.step, steps, peak_lr, args.min_lr, warmup_steps)
                decay = cosine(run.step, steps, args.weight_decay, args.weight_decay_end)
                optim.set_lr(optimizer, lr, weight_decay=decay)
                optimizer.step()  # `run` clears the gradients
                momentum = cosine(run.step + 1, steps, args.momentum_rate, 1)
                model.update_momentum_branch(momentum)  # for the keys of the next step
                run.log(lr=lr, weight_decay=decay, momentum=momentum, grad_norm=run.grad_norm)
            run.log(loss=loss, **level_values)
            if run.eval_due:
                report.judge(run, validate(run, model.backbone, val, miou), about)
            if run.test_due and test:
                run.log_test(evaluate(model.backbone, test, args))

    if run.has_learned:
        words = ["--mode", "export", "--checkpoint", run.folder, "--output", run.folder / "export"]
        log.info(f"to export the backbone: {command_line(*words)}")


# ------------------------------------------------------------------------ prediction and export


def load(path: str | Path, device: str | torch.device | None = None) -> FeaturePredictor:
    """The backbone of a run, a checkpoint, an export or a published file, for your own program:

    tokens = load("RUN").predict(["photo.jpg"], features="patch")[0]  # [rows, columns, width]
    """
    with predictor.on_device(device):
        args = parse_args(predictor.argv(path))
        return FeaturePredictor(restore(args), args)


def predict(args: Namespace) -> None:
    write_features(restore(args), args)


def export(args: Namespace) -> None:
    seen = splits.seen_by(args.checkpoint)
    write_backbone(restore(args), args.output, args=resume.stored_args(args), seen=seen)


def main() -> None:
    launch(parse_args, train=train, eval=eval_checkpoint, predict=predict, export=export)


if __name__ == "__main__":
    main()
