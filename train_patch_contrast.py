"""Dense pretraining of a ViT on unlabelled photos, by contrasting the cells of two crops.

    bash launch.sh train_patch_contrast.py                        # the demo: a minute on a CPU
    bash launch.sh train_patch_contrast.py --data_root photos/    # the published ViT-S recipe
    bash launch.sh train_patch_contrast.py --mode export --checkpoint RUN --output backbone/
    bash launch.sh train_patch_contrast.py --mode predict --checkpoint RUN --input new --output out

The method is Multi-Grained Contrast: Shen, Chen and Wang, arXiv:2407.02014. The manual is
docs/patch_contrast.md.
"""

import copy
import functools
import itertools
from argparse import Namespace
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image, ImageFilter, ImageOps
from torch import Tensor, nn

from common import checkpoint, distributed, flags, log
from common.augment import Box, colour_jitter, random_box, try_box
from common.cli import Parser, note_idle
from common.data.arrays import write_rows
from common.data.files import output_file
from common.data.images import read_image, to_tensor
from common.data.tables import write_csv
from common.errors import UserError, refuse_if
from common.launch import command_line, launch
from common.loader import EvalLoader, TrainLoader, examples
from common.methods.patch_contrast import probes
from common.methods.patch_contrast.data import (
    Photos,
    SingleViews,
    add_data_flags,
    knn_bank,
    read_photos,
    read_training_data,
    read_validation_data,
)
from common.methods.patch_contrast.model import ViT, load_backbone, read_weights, save_backbone
from common.methods.patch_contrast.report import draw_pairs, pca_colours
from common.optim import (
    adamw,
    clip_each_,
    count_parameters,
    ema_update_,
    set_lr,
    shard,
    trainable_parameters,
)
from common.precision import evaluating
from common.report import Picture, side_by_side
from common.resume import stored_args
from common.run import Run, print_metrics
from common.schedules import cosine
from common.sync_bn import convert_sync_bn

# ---------------------------------------------------------------------------------------- flags

SIZES = {"vit-micro": (64, 2, 4), "vit-small": (384, 12, 8), "vit-base": (768, 12, 12)}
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
    "colour": False,  # they are too hard for so small a model and so short a run
    "epochs": 10,
    "warmup_epoch": 0.25,
    "batch_size": 16,
    "lr_base": 0.048,
    "momentum_rate": 0.99,
    "log_every": 60,
    "workers": 0,
}


@dataclass(frozen=True)
class Augmentation:
    """The published settings. Each is a flag; the probe always uses these values."""

    min_scale: float = 0.2
    min_iou: float = 0.2
    jitter: float = 0.8
    jitter_strength: Sequence[float] = (0.4, 0.4, 0.2, 0.1)
    greyscale: float = 0.2
    blur: Sequence[float] = (1.0, 0.1)
    solarize: Sequence[float] = (0.0, 0.2)


def parse_args(argv: list[str] | None = None) -> Namespace:
    presets: dict[str, dict[str, Any]] = {"tiny": TINY, "imagenet": IMAGENET}
    parser = Parser(__doc__, method="patch_contrast", presets=presets, data_flags=["data_root"])
    parser.set_defaults(epochs=800, batch_size=256, workers=6, log_every=10, save_every=None)
    whole, share, usual = flags.positive_int, flags.share, Augmentation()

    add_data_flags(parser)

    add = parser.group("views", modes=["train", "eval", "predict"])
    add("--image_size", 224, "side of a view", type=whole)
    add = parser.group("views", modes=["train"])
    add("--cells", [16, 32, 112], "cell side of each level, in pixels", type=whole, nargs="+")
    add("--pairs", [10, 10, 2], "pairs of cells an image, for each level", type=whole, nargs="+")
    add("--min_scale", usual.min_scale, "smallest share of the photo in a crop", type=share)
    add("--min_iou", usual.min_iou, "the two crops overlap by more than this", type=share)
    add("--colour", True, "0 turns off all the colour steps below", type=flags.boolean)
    add("--jitter", usual.jitter, "chance of colour jitter", type=share)
    strengths, steps = list(usual.jitter_strength), "brightness, contrast, saturation, hue"
    add("--jitter_strength", strengths, steps, type=share, nargs=4)
    add("--greyscale", usual.greyscale, "chance of greyscale", type=share)
    add("--blur", list(usual.blur), "chance of blur in each view", type=share, nargs=2)
    add("--solarize", list(usual.solarize), "chance in each view", type=share, nargs=2)

    add = parser.group("model", modes=["train"])
    add("--arch", "vit-small", "sets width, depth and heads", choices=list(SIZES))
    add("--width", None, "overrides --arch", type=whole)
    add("--depth", None, "overrides --arch", type=whole)
    parser.group("model")("--heads", None, "overrides --arch, or a file's own", type=whole)
    add("--patch_size", 16, "side of a token, in pixels", type=whole)
    add("--drop_path_rate", 0.05, "stochastic depth of the last block", type=share)
    add("--dim", 128, "output width of projectors and predictors", type=whole)
    add("--mlp_dim", 4096, "their hidden width", type=whole)
    add("--head_activation", "relu", "between their layers", choices=["relu", "gelu"])
    add("--projector_depth", 3, "linear layers", type=whole)
    add("--predictor_depth", 2, "linear layers", type=whole)
    add("--init", None, "start from these weights; published files work", type=flags.path)

    add = parser.group("training", modes=["train"])
    add("--loss", "weighted", "by overlap, or a plain mean", choices=["weighted", "published"])
    add("--temp", 0.1, "temperature of the loss", type=flags.positive_float)
    add("--lr_base", 1e-3, "peak rate for 256 images; it is scaled", type=flags.positive_float)
    add("--min_lr", 1e-6, "rate at the end", type=flags.non_negative_float)
    add("--warmup_epoch", 10.0, "epochs of warm-up", type=flags.non_negative_float)
    add("--weight_decay", 0.05, "at the start", type=flags.non_negative_float)
    add("--weight_decay_end", 0.05, "at the end", type=flags.non_negative_float)
    add("--decay_all", False, "decay biases and norms too, as published", type=flags.boolean)
    add("--momentum_rate", 0.996, "of the momentum branch; it rises to 1", type=share)
    add("--clip_grad", True, "clip each gradient tensor to norm 3", type=flags.boolean)
    flags.add_grad_checkpointing(parser)

    add = parser.group("prediction", kind="action", modes=["eval", "predict", "export"])
    add("--branch", "online", "which backbone", choices=["online", "momentum"])
    add = parser.group("prediction", kind="action", modes=["predict"])
    add("--features", "image", "one vector an image, or a grid", choices=["image", "patch"])

    add = parser.group("published spellings", kind="action", modes=["train"])
    add("--save_freq", None, "--save_every in epochs; 10 if neither is given", type=whole)
    add("--num_workers", None, "--workers over all ranks", type=flags.non_negative_int)
    parser.alias("--nepoch", "--epochs")
    parser.alias("--print_freq", "--log_every")
    for level, name in enumerate(["--divide_size", "--divide_size2"], start=1):
        parser.alias(name, "--cells", functools.partial(with_level, name, "cells", level))
    for level, name in enumerate(["--max_size", "--max_size2", "--max_size3"]):
        parser.alias(name, "--pairs", functools.partial(with_level, name, "pairs", level))
    parser.ignore("--dataset", "any folder works, and --preset imagenet has that set's recipe")
    args = parser.resolve(argv)
    check_flags(args)
    return args


def with_level(flag: str, name: str, level: int, value: list[int], args: Namespace) -> list[int]:
    """The list in `args.name`, with one level's entry replaced."""
    values = getattr(args, name)
    if len(value) != 1 or level >= len(values):
        raise UserError(f"{flag} takes one number, for entry {level + 1} of --{name} {values}")
    return [*values[:level], *value, *values[level + 1 :]]


def architecture(args: Namespace) -> dict[str, int]:
    width, depth, heads = SIZES[args.arch]
    return {
        "img_size": args.image_size,
        "patch_size": args.patch_size,
        "embed_dim": args.width or width,
        "depth": args.depth or depth,
        "num_heads": args.heads or heads,
    }


def check_flags(args: Namespace) -> None:
    refuse_if(args.mode == "predict" and not args.output, "--mode predict needs --output")
    if args.mode != "train":
        return
    size, patch, cells, pairs = args.image_size, args.patch_size, args.cells, args.pairs
    width, heads = (architecture(args)[name] for name in ("embed_dim", "num_heads"))
    refuse_if(
        any(size % cell or cell % patch for cell in cells),
        f"each of --cells {cells} must divide --image_size {size} "
        f"and be a multiple of --patch_size {patch}",
    )
    in_order = len(cells) == len(pairs) and cells == sorted(set(cells))  # strides go by position
    refuse_if(not in_order, f"--cells {cells} must increase, with one of --pairs {pairs} each")
    divides = width % 4 == width % heads == 0
    refuse_if(not divides, f"--width {width} must be a multiple of 4 and of --heads {heads}")
    refuse_if(args.batch_size * min(pairs) < 2, "--batch_size 1 with --pairs 1 has no negatives")
    refuse_if(args.jitter_strength[3] > 0.5, "--jitter_strength: the last, for hue, is at most 0.5")
    refuse_if(args.min_iou == 1, "--min_iou must be below 1")
    refuse_if(args.drop_path_rate == 1, "--drop_path_rate must be below 1")
    if not args.colour:
        note_idle(args, "jitter* greyscale blur solarize", "without --colour 1")
    if args.save_freq:
        note_idle(args, "save_every", "with --save_freq")


# -------------------------------------------------------------------------------------- samples

Stride = tuple[int, int, int]  # (m, low, high): m times the crops' IoU, rounded down and clamped


class Level(NamedTuple):
    grid: int  # cells on a side of a view
    pairs: int
    row_stride: Stride = (1, 1, 1)
    column_stride: Stride = (1, 1, 1)


def make_levels(args: Namespace) -> list[Level]:
    """The first two levels skip cells, so that their few pairs spread over the overlap."""
    strides = {0: [(12, 2, 8), (8, 2, 6)], 1: [(8, 2, 4), (4, 1, 3)]}
    return [
        Level(args.image_size // cell, pairs, *strides.get(number, []))
        for number, (cell, pairs) in enumerate(zip(args.cells, args.pairs, strict=True))
    ]


def two_boxes(size: tuple[int, int], how: Augmentation, rng: np.random.Generator) -> list[Box]:
    """Two crops that overlap, each mirrored or not."""
    first = random_box(size, (how.min_scale, 1), rng)
    for draws in itertools.count():
        second = try_box(size, (how.min_scale, 1), rng)
        if second and first.iou(second) > how.min_iou:
            break
        if not second and draws >= 1000:  # a panorama, which no box fits
            second = Box(0, 0, *size)
            break
    assert second
    return [box._replace(flipped=rng.random() < 0.5) for box in (first, second)]


def recolour(
    view: Image.Image, number: int, how: Augmentation, rng: np.random.Generator
) -> Image.Image:
    """The colour steps of view 0 or 1."""
    if rng.random() < how.jitter:
        view = colour_jitter(view, how.jitter_strength, rng)
    if rng.random() < how.greyscale:
        view = view.convert("L").convert("RGB")
    if rng.random() < how.blur[number]:
        view = view.filter(ImageFilter.GaussianBlur(rng.uniform(0.1, 2) * view.width / 224))
    if rng.random() < how.solarize[number]:
        view = ImageOps.solarize(view, 128)
    return view


def overlaps(
    span1: tuple[int, int], span2: tuple[int, int], grid: int, step: int
) -> list[tuple[int, int, int]]:
    """Along one axis: (cell of view 1, cell of view 2, shared length), for every `step`-th cell of
    view 1 from the first that overlaps. A span is (start, length) in the source image.

    Lengths are in 1/grid of a pixel, which makes them whole numbers and the matching exact.
    """
    (start1, side1), (start2, side2) = span1, span2
    offset, found = grid * (start1 - start2), []
    for i in range(max(-offset // side1, 0), grid, step):
        low, high = offset + i * side1, offset + (i + 1) * side1  # from the start of view 2
        for j in range(max(low // side2, 0), min(-(-high // side2), grid)):
            found.append((i, j, min(high, (j + 1) * side2) - max(low, j * side2)))
    return found


def match_cells(a: Box, b: Box, level: Level) -> list[tuple[int, int, float]]:
    """The level's most overlapping pairs, as (cell of view 1, cell of view 2, weight).

    Two cells share (row overlap) x (column overlap). The weight is that area over the sum of their
    own, so it is 0.5 for equal cells. Missing pairs are padded with (0, 0, 0).
    """
    n, iou = level.grid, a.iou(b)
    strides = (level.row_stride, level.column_stride)
    row_step, column_step = (min(max(int(m * iou), low), high) for m, low, high in strides)
    rows = overlaps((a.top, a.height), (b.top, b.height), n, row_step)
    columns = overlaps((a.left, a.width), (b.left, b.width), n, column_step)
    columns = [
        (n - 1 - i if a.flipped else i, n - 1 - j if b.flipped else j, x) for i, j, x in columns
    ]
    areas = a.area + b.area
    pairs = [
        (r1 * n + c1, r2 * n + c2, y * x / areas) for r1, r2, y in rows for c1, c2, x in columns
    ]
    pairs.sort(key=lambda pair: -pair[2])  # stable, so ties keep the order of the source image
    return (pairs + [(0, 0, 0.0)] * level.pairs)[: level.pairs]


class Samples:
    """views [2, 3, S, S]; cells [K, 2] and weights [K], for the K pairs of all levels in turn."""

    def __init__(self, photos: Photos, args: Namespace) -> None:
        self.paths, self.side, self.colour = photos.paths, args.image_size, args.colour
        self.levels = make_levels(args)
        self.how = Augmentation(*(getattr(args, field.name) for field in fields(Augmentation)))

    def __len__(self) -> int:
        return len(self.paths)

    def load(self, index: int, rng: np.random.Generator) -> dict[str, Any]:
        image = read_image(self.paths[index])
        boxes = two_boxes(image.size, self.how, rng)
        views = [box.view(image, self.side) for box in boxes]
        if self.colour:
            views = [recolour(view, number, self.how, rng) for number, view in enumerate(views)]
        return {"views": torch.stack([to_tensor(view) for view in views]), **self.match(*boxes)}

    def match(self, a: Box, b: Box) -> dict[str, np.ndarray]:
        table = np.array([pair for level in self.levels for pair in match_cells(a, b, level)])
        return {"cells": table[:, :2].astype(np.int64), "weights": table[:, 2].astype(np.float32)}


# ---------------------------------------------------------------------------------------- model


def head(width: int, depth: int, args: Namespace) -> nn.Sequential:
    """A projector or a predictor."""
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
    block = round(tokens.shape[1] ** 0.5) // grid
    if block == 1:
        return tokens
    return tokens.unflatten(1, (grid, block, grid, block)).mean((2, 4)).flatten(1, 2)


class PatchContrast(nn.Module):
    """The online branch predicts, for each cell, the momentum branch's code of its partner."""

    def __init__(self, args: Namespace) -> None:
        super().__init__()
        self.levels = make_levels(args)
        self.backbone = ViT(architecture(args), args.drop_path_rate)
        self.projectors, self.predictors = nn.ModuleList(), nn.ModuleList()
        for _ in self.levels:
            self.projectors.append(head(self.backbone.width, args.projector_depth, args))
            self.predictors.append(head(args.dim, args.predictor_depth, args))
        self.momentum_backbone = ViT(architecture(args)).requires_grad_(False)
        self.momentum_backbone.load_state_dict(self.backbone.state_dict())
        self.momentum_projectors = copy.deepcopy(self.projectors).requires_grad_(False)

    def forward(self, views: Tensor, cells: Tensor) -> tuple[Tensor, Tensor]:
        """Queries and keys, each [B, K, 2 views, dim]."""
        images = views.flatten(0, 1)
        queries = self.encode(self.backbone(images), cells, self.projectors, self.predictors)
        with torch.no_grad():
            keys = self.encode(self.momentum_backbone(images), cells, self.momentum_projectors)
        return queries, keys

    def encode(self, tokens: Tensor, cells: Tensor, *stages: nn.ModuleList) -> Tensor:
        by_level, codes = cells.split([level.pairs for level in self.levels], dim=1), []
        for number, (level, chosen) in enumerate(zip(self.levels, by_level, strict=True)):
            features = pool(tokens, level.grid)
            index = chosen.mT.flatten(0, 1)[:, :, None].expand(-1, -1, features.shape[2])
            features = features.gather(1, index).unflatten(0, (-1, 2))  # [B, 2, K, D]
            # One view at a time, since each has BatchNorm statistics of its own.
            rows = [view.flatten(0, 1) for view in features.unbind(1)]
            for stage in stages:
                rows = [stage[number](view) for view in rows]
            codes.append(torch.stack(rows, dim=1).unflatten(0, (-1, level.pairs)))
        return torch.cat(codes, dim=1)

    @functools.cached_property
    def twins(self) -> tuple[list[nn.Parameter], list[nn.Parameter]]:
        """The momentum branch's parameters, and those that they follow."""
        slow = [*self.momentum_backbone.parameters(), *self.momentum_projectors.parameters()]
        return slow, [*self.backbone.parameters(), *self.projectors.parameters()]

    def update_momentum_branch(self, momentum: float) -> None:
        ema_update_(*self.twins, momentum)


def start_from(model: PatchContrast, path: Path) -> None:
    """Load a whole model, or a lone backbone into both branches."""
    weights, heads = read_weights(path)
    if all(name.startswith("backbone.") for name in weights):
        flat = {name.removeprefix("backbone."): value for name, value in weights.items()}
        for backbone in (model.backbone, model.momentum_backbone):
            checkpoint.load_weights(backbone, flat, path)
    else:
        checkpoint.load_weights(model, weights, path)
    if heads != (own := model.backbone.architecture["num_heads"]):
        log.warn(f"--heads is {own}, but {path} was trained with {heads or 'an unknown number'}")
    log.info(f"starting from the {len(weights)} tensors of {path}")


def restore(args: Namespace) -> ViT:
    """The backbone in --checkpoint. It takes any --image_size that is whole patches."""
    path, heads = checkpoint.find(args.checkpoint), args.heads if "heads" in args.given else None
    backbone = load_backbone(path, args.branch == "momentum", heads)
    if "image_size" not in args.given or args.mode == "export":
        args.image_size = backbone.architecture["img_size"]
    if args.image_size % backbone.patch_size:
        raise UserError(f"--image_size must be a multiple of the patch size, {backbone.patch_size}")
    log.info(f"{path}: {backbone.architecture}")
    return backbone.to(distributed.device()).eval()


# ----------------------------------------------------------------------------------------- loss


def false_negatives(cells: Tensor, weights: Tensor, first: int) -> Tensor:
    """[own rows, all rows]: padding, and rows of the same image that share a cell with this one.

    `cells` [B, K, 2] are this rank's, and begin at row `first` of all ranks' `weights`.
    """
    images, pairs, _ = cells.shape
    shares_cell = (cells[:, :, None] == cells[:, None]).any(3)
    same_image = torch.eye(images, dtype=torch.bool, device=cells.device)
    twins = (same_image[:, None, :, None] & shares_cell[:, :, None]).view(images * pairs, -1)
    hidden = F.pad(twins, (first, len(weights) - first - len(twins))) | (weights == 0)
    hidden.diagonal(first).fill_(False)  # a row's own positive
    return hidden


def info_nce(
    queries: Tensor, keys: Tensor, weights: Tensor, cells: Tensor, temp: float, published: bool
) -> dict[str, Tensor]:
    """One level's loss and signs of health, summed or averaged over the directions.

    Unit-length `queries` [directions, own rows, dim] meet all ranks' `keys`, row for row.
    """
    rows = queries.shape[1]
    first = distributed.rank() * rows
    logits = (queries / temp) @ keys.mT
    if published:  # the published weights cancel, which leaves a plain mean, padding included
        weights, hidden = torch.ones_like(weights), weights.new_zeros(1, len(weights)).bool()
    else:
        hidden = false_negatives(cells, weights, first)
        logits = logits.masked_fill(hidden, -torch.inf)
    # Each row's share of the global loss, times the ranks that DDP will average over.
    shares = weights[first : first + rows] * distributed.world_size() / weights.sum().clamp(1e-9)
    positives = logits.diagonal(first, 1, 2)
    loss = ((logits.logsumexp(2) - positives) * shares).sum()
    with torch.no_grad():
        wins = (logits >= positives[:, :, None]).sum(2) == 1  # a tie does not count
        return {
            "loss": loss,
            "uniform": len(queries) * ((~hidden).sum(1).log() * shares).sum(),  # if all keys tie
            "top1": (wins * shares).sum() / len(queries),
            "cosine": (temp * positives * shares).sum() / len(queries),
            "spread": probes.spread(keys),
        }


def contrastive_loss(
    queries: Tensor, keys: Tensor, batch: dict[str, Tensor], args: Namespace
) -> tuple[Tensor, dict[str, Tensor]]:
    """Both directions of every level, each level counting by its pairs; and values to log."""
    queries = F.normalize(queries.float(), dim=3)
    keys = F.normalize(keys.float(), dim=3).flip(2)  # a view's queries meet the other view's keys
    gathered = distributed.all_cat(torch.cat([keys.flatten(2), batch["weights"][:, :, None]], 2))
    keys, weights = gathered[:, :, :-1].unflatten(2, (2, -1)), gathered[:, :, -1]

    losses: list[Tensor] = []
    logged: dict[str, Tensor] = {}
    by_level = [x.split(args.pairs, dim=1) for x in (queries, keys, weights, batch["cells"])]
    for side, pairs, q, k, w, cells in zip(args.cells, args.pairs, *by_level, strict=True):
        q, k = (x.flatten(0, 1).transpose(0, 1) for x in (q, k))
        values = info_nce(q, k, w.flatten(), cells, args.temp, args.loss == "published")
        losses.append(values["loss"] * pairs / sum(args.pairs))
        logged |= {f"cell{side}/{name}": value for name, value in values.items()}
    return torch.stack(losses).sum(), logged


# ----------------------------------------------------------------------------------- evaluation


def true_partners(a: Box, b: Box, grid: int) -> np.ndarray:
    """For each token of view 1, the token of view 2 that holds its centre, or -1."""
    centres = (np.arange(grid) + 0.5) / grid
    y = (a.top + centres * a.height - b.top) / b.height
    x = (a.left + (centres[::-1] if a.flipped else centres) * a.width - b.left) / b.width
    rows, columns = np.floor(y * grid)[:, None], np.floor(x * grid)
    columns = grid - 1 - columns if b.flipped else columns
    inside = (rows >= 0) & (rows < grid) & (columns >= 0) & (columns < grid)
    return np.where(inside, rows * grid + columns, -1).astype(np.int64).flatten()


class ProbePairs:
    """One fixed pair of views an image, plain and then recoloured. No flag or seed changes it."""

    def __init__(self, photos: Photos, side: int, patch_size: int) -> None:
        self.paths, self.side, self.grid = photos.paths, side, side // patch_size

    def __len__(self) -> int:
        return len(self.paths)

    def load(self, index: int, rng: np.random.Generator) -> dict[str, Any]:
        rng = np.random.default_rng(index)  # the loader's own follows --seed
        image, how = read_image(self.paths[index]), Augmentation()
        a, b = two_boxes(image.size, how, rng)
        views = [a.view(image, self.side), b.view(image, self.side)]
        views += [recolour(view, number, how, rng) for number, view in enumerate(views)]
        return {
            "views": torch.stack([to_tensor(view) for view in views]),
            "partners": true_partners(a, b, self.grid),
        }


def nearest_tokens(first: Tensor, second: Tensor) -> Tensor:
    """For each token of `first` [B, N, D], the most similar token of `second`, by cosine."""
    return (first.float() @ F.normalize(second.float(), dim=2).mT).argmax(2)


def evaluate(backbone: ViT, loader: EvalLoader, args: Namespace) -> dict[str, float]:
    """How often a token's nearest neighbour in the other view is the same place in the photo."""
    patch, grid = backbone.patch_size, args.image_size // backbone.patch_size
    names = ["", "_colour", "_raw_patches", "_same_index"]
    hits = torch.zeros(2 * len(names), dtype=torch.float64, device=distributed.device())
    totals = hits.new_zeros(3)  # queries, spread, images
    for batch in loader:
        views, partners = batch["views"].unbind(1), batch["partners"]
        with evaluating(backbone, args):
            tokens = [backbone(view) for view in views]
        raw = [F.unfold((v - backbone.mean) / backbone.std, patch, stride=patch) for v in views[:2]]
        same = torch.arange(grid * grid, device=partners.device).expand_as(partners)
        found = [nearest_tokens(*pair) for pair in (tokens[:2], tokens[2:], [x.mT for x in raw])]
        guesses, inside = torch.stack([*found, same]), partners >= 0
        rows, columns = guesses // grid - partners // grid, guesses % grid - partners % grid
        distance = torch.maximum(rows.abs(), columns.abs())
        hits += (torch.cat([distance == 0, distance <= 1]) & inside).sum((1, 2))
        totals[0] += inside.sum()
        totals[1] += sum(map(probes.spread, tokens[0]))
        totals[2] += len(partners)
    queries, spread, images = distributed.all_sum(totals).tolist()
    titles = [f"{kind}{name}" for kind in ("correspondence", "within_one") for name in names]
    shares = dict(zip(titles, (distributed.all_sum(hits) / max(queries, 1)).tolist(), strict=True))
    return {**shares, "token_spread": spread / images, "images": int(images)}


def pictures(backbone: ViT, val: Photos, args: Namespace) -> dict[str, list[Picture]]:
    """Training samples made of some validation photos: their pairs, and their tokens in colour."""
    samples, grid = Samples(val.pick(6), args), args.image_size // args.patch_size
    matches, maps = [], []
    for sample in examples(samples, len(samples)):
        path, views, ends = samples.paths[sample["index"]], sample["views"], np.cumsum(args.pairs)
        for side, level, end in zip(args.cells, samples.levels, ends, strict=True):
            own = slice(end - level.pairs, end)
            pairs = sample["cells"][own][sample["weights"][own] > 0].tolist()
            caption = f"{path.name}: {side} px cells, {len(pairs)} of {level.pairs} pairs"
            matches.append(Picture(draw_pairs(views, pairs, level.grid), caption))
        with evaluating(backbone, args):
            tokens = backbone(views.to(distributed.device()))
        colours = pca_colours(tokens.unflatten(1, (grid, grid)))
        maps.append(Picture(side_by_side([*views, *colours]), path.name))
    return {"Matched cells": matches, "Two views, and a PCA of their patch features": maps}


def validate(
    run: Run, backbone: ViT, val: Photos, loader: EvalLoader, knn: probes.KnnProbe
) -> None:
    """No score, so no best.pt: the probes watch a run, but are too crude to choose its result."""
    metrics = evaluate(backbone, loader, run.args) | knn(backbone)
    if distributed.is_main():
        for title, section in pictures(backbone, val, run.args).items():
            run.show(title, section)
    run.log_eval(metrics)


def eval_checkpoint(args: Namespace) -> None:
    val, bank = read_validation_data(args)
    backbone = restore(args)
    torch.manual_seed(args.seed)  # the network that a run without --init begins with
    untrained = ViT(backbone.architecture).to(distributed.device())
    val_loader = EvalLoader(ProbePairs(val, args.image_size, backbone.patch_size), args)
    knn = probes.KnnProbe(bank, val, args)
    metrics, before = (evaluate(net, val_loader, args) | knn(net) for net in (backbone, untrained))
    baselines = {f"{k}_untrained": before[k] for k in ("correspondence", "knn") if k in before}
    print_metrics(metrics | baselines)


# ----------------------------------------------------------------------------------------- loop


def train(args: Namespace) -> None:
    photos, val = read_training_data(args)
    log.info(f"{len(photos)} training images, {len(val)} validation images")
    loader = TrainLoader(Samples(photos, args), args, drop_last=True)
    val_loader = EvalLoader(ProbePairs(val, args.image_size, args.patch_size), args)
    knn = probes.KnnProbe(knn_bank(photos, val, args.knn_images), val, args)
    start = checkpoint.find(args.init) if args.init and not args.resume_from else None
    if args.num_workers is not None:
        args.workers = -(-args.num_workers // distributed.world_size())
    if args.save_freq or args.save_every is None:
        args.save_every = (args.save_freq or 10) * loader.steps_per_epoch
    if args.warmup_epoch > args.epochs:
        log.warn(f"--warmup_epoch {args.warmup_epoch:g} outlasts --epochs {args.epochs}")

    model = PatchContrast(args)
    if start:
        start_from(model, start)
    if args.grad_checkpointing:
        model.backbone.use_checkpointing()
    convert_sync_bn(model)
    net = distributed.wrap(model.to(distributed.device()), args.compile)
    total, warmup = loader.total_steps, round(args.warmup_epoch * loader.steps_per_epoch)
    peak_lr = args.lr_base * args.global_batch * args.gradient_accumulation_steps / 256
    optimizer = adamw(
        model, peak_lr, args.weight_decay, decay_all=args.decay_all, no_decay=["cls_token"]
    )
    optimizer = shard(optimizer, args.shard_optimizer)
    trainable = trainable_parameters(model)
    log.info(
        f"parameters: backbone {count_parameters(model.backbone):,}, "
        f"trainable {count_parameters(model, trainable=True):,}; peak learning rate {peak_lr:.3g}"
    )

    data = photos.describe("training") | val.describe("validation")
    about = {"architecture": model.backbone.architecture}
    with Run(args, data, model=model, optimizer=optimizer, about=about) as run:
        if run.step == 0:
            validate(run, model.backbone, val, val_loader, knn)
        for batch in run.batches(loader):
            with run.forward(net):
                queries, keys = net(batch["views"], batch["cells"])
            loss, signs = contrastive_loss(queries, keys, batch, args)
            if run.backward(loss):
                if args.clip_grad:
                    clip_each_(trainable, 3.0)
                lr = cosine(run.step, total, peak_lr, args.min_lr, warmup)
                decay = cosine(run.step, total, args.weight_decay, args.weight_decay_end)
                set_lr(optimizer, lr, weight_decay=decay)
                optimizer.step()
                momentum = cosine(run.step + 1, total, args.momentum_rate, 1)  # for the next keys
                model.update_momentum_branch(momentum)
                run.log(lr=lr, weight_decay=decay, momentum=momentum, grad_norm=run.grad_norm)
            run.log(loss=loss, **signs)
            if run.eval_due:
                validate(run, model.backbone, val, val_loader, knn)
    output = run.folder / "export"
    command = command_line("--mode", "export", "--checkpoint", run.folder, "--output", output)
    log.info(f"to export the backbone: {command}")


# ------------------------------------------------------------------------ prediction and export


def predict(args: Namespace) -> None:
    """Write features.npy, and features.paths.csv with the image of each row."""
    photos = read_photos(args.input, "--input")
    output = output_file(args.output, "features.npy")
    backbone = restore(args)
    paths: list[list[str]] = []
    by_patch, grid = args.features == "patch", args.image_size // backbone.patch_size

    def batches() -> Iterator[Tensor]:
        for batch in EvalLoader(SingleViews(photos, args.image_size, whole=by_patch), args):
            paths.extend([str(photos.paths[index])] for index in batch["index"].tolist())
            tokens = backbone(batch["image"]).float()
            yield tokens.unflatten(1, (grid, grid)) if by_patch else tokens.mean(1)

    with evaluating(backbone, args):
        shape = write_rows(output, batches())
    write_csv(output.with_suffix(".paths.csv"), ["path"], paths)
    log.info(f"wrote {output}, of shape {shape}, and {output.with_suffix('.paths.csv')}")


def export(args: Namespace) -> None:
    """Write the backbone under timm's keys, and its architecture beside it."""
    output = output_file(args.output, "backbone.safetensors", also=[".pth", ".pt"])
    description = save_backbone(restore(args), output, stored_args(args))
    log.info(f"wrote {output} and {description}")


def main() -> None:
    launch(parse_args, train=train, eval=eval_checkpoint, predict=predict, export=export)


if __name__ == "__main__":
    main()
