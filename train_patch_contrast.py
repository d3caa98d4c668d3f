"""Dense pretraining of a ViT on unlabelled photos, by contrasting the cells of two crops.

    bash launch.sh train_patch_contrast.py                        # the demo: a minute on a CPU
    bash launch.sh train_patch_contrast.py --data_root photos/    # the published ViT-S recipe
    bash launch.sh train_patch_contrast.py --data_root photos/ \\
        --preset adapt --init facebook/dinov2-small               # adapt a foundation model
    bash launch.sh train_patch_contrast.py --mode export --checkpoint RUN --output backbone/
    bash launch.sh train_patch_contrast.py --mode predict --checkpoint RUN --input new --output out

Each crop is cut into square cells at several sizes, called levels. Two cells that show the same
place are a positive pair. The method is Multi-Grained Contrast: Shen, Chen and Wang,
arXiv:2407.02014. The manual is docs/patch_contrast.md.
"""

import copy
import functools
import itertools
import math
from argparse import Namespace
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image, ImageFilter, ImageOps
from torch import Tensor, nn

from common import checkpoint, distributed, flags, log, optim, predictor
from common.augment import Box, random_box, try_box
from common.cli import Parser
from common.data.images import read_image, to_tensor
from common.flags import boolean, non_negative_float, positive_float, positive_int, share
from common.launch import command_line, launch
from common.loader import EvalLoader, TrainLoader
from common.methods.patch_contrast import data, foundation, probes, published, report
from common.methods.patch_contrast.checks import check_flags, check_sizes, check_training
from common.methods.patch_contrast.model import (
    SIZES,
    ViT,
    architecture,
    describe,
    restore_vit,
    start_from,
)
from common.methods.patch_contrast.predict import (
    FeaturePredictor,
    add_output_flags,
    write_backbone,
    write_features,
)
from common.methods.patch_contrast.segmentation import MiouProbe, add_probe_flag
from common.methods.patch_contrast.views import colour_jitter, overlaps, true_partners
from common.report import Picture
from common.run import Run, print_metrics
from common.schedules import cosine
from common.sync_bn import convert_sync_bn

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


@dataclass(frozen=True)
class Augmentation:
    """The published settings. Each has a flag of its name; the probe keeps these values."""

    min_scale: float = 0.2
    min_iou: float = 0.2
    jitter: float = 0.8
    jitter_strength: Sequence[float] = (0.4, 0.4, 0.2, 0.1)
    greyscale: float = 0.2
    blur: Sequence[float] = (1.0, 0.1)
    solarize: Sequence[float] = (0.0, 0.2)

    def least_side(self, view_side: int) -> float | None:
        """The side of a photo whose smallest crop has as many pixels as a view."""
        return view_side / self.min_scale**0.5 if self.min_scale else None


def parse_args(argv: list[str] | None = None) -> Namespace:
    presets: dict[str, Any] = {"tiny": TINY, "imagenet": IMAGENET, "adapt": foundation.ADAPT}
    parser = Parser(__doc__, method="patch_contrast", presets=presets, data_flags=["data_root"])
    parser.set_defaults(epochs=800, batch_size=256, log_every=10, save_every=None)
    parser.parallel_modes.append("predict")
    data.add_data_flags(parser)
    add_probe_flag(parser)

    paper = Augmentation()
    add = parser.group("views", modes=["train", "eval", "predict"])
    add("--image_size", 224, "side of a view, in pixels", type=positive_int)
    add = parser.group("views", modes=["train"])
    add("--cells", [16, 32, 112], "each level's cell side, in pixels", type=positive_int, nargs="+")
    add("--pairs", [10, 10, 2], "each level's cell pairs per image", type=positive_int, nargs="+")
    add("--skip_cells", True, "spread few pairs out by skipping cells; 0 uses all", type=boolean)
    add("--min_scale", paper.min_scale, "smallest share of the photo in a crop", type=share)
    add("--min_iou", paper.min_iou, "the IoU of the two crops must exceed this", type=share)
    add("--colour", True, "0 turns off jitter, greyscale, blur and solarize", type=boolean)
    add("--jitter", paper.jitter, "chance of colour jitter", type=share)
    about = "largest change of brightness, contrast, saturation and hue"
    add("--jitter_strength", list(paper.jitter_strength), about, type=share, nargs=4)
    add("--greyscale", paper.greyscale, "chance of greyscale", type=share)
    add("--blur", list(paper.blur), "chance of blur in each view", type=share, nargs=2)
    add("--solarize", list(paper.solarize), "chance to solarize each view", type=share, nargs=2)

    add = parser.group("model")
    add("--heads", None, "attention heads; overrides --arch or --checkpoint", type=positive_int)
    add = parser.group("model", modes=["train"])
    add("--arch", "vit-small", "sets the backbone's width, depth and heads", choices=list(SIZES))
    add("--width", None, "width of a token; overrides --arch", type=positive_int)
    add("--depth", None, "number of transformer blocks; overrides --arch", type=positive_int)
    add("--patch_size", 16, "side of a token, in pixels", type=positive_int)
    add("--drop_path_rate", 0.05, "stochastic depth of the last block", type=share)
    add("--dim", 128, "output width of projectors and predictors", type=positive_int)
    add("--mlp_dim", 4096, "hidden width of projectors and predictors", type=positive_int)
    about = "activation in projectors and predictors"
    add("--head_activation", "relu", about, choices=["relu", "gelu"])
    add("--projector_depth", 3, "linear layers in a projector", type=positive_int)
    add("--predictor_depth", 2, "linear layers in a predictor", type=positive_int)
    about = "start from a timm or Hugging Face ViT, a run, an export or a published file"
    add("--init", None, about, type=foundation.name_or_path)

    add = parser.group("training", modes=["train"])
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
    add("--clip_grad", True, "clip each gradient tensor to norm 3", type=boolean)
    flags.add_grad_checkpointing(parser)

    add_output_flags(parser)
    published.add_spellings(parser)
    args = parser.resolve(argv)
    foundation.keep_taken_flags(parser, args)
    check_flags(args, architecture(args))
    return args


# -------------------------------------------------------------------------------------- samples

Stride = tuple[int, int, int]  # (scale, low, high): use every n-th cell, n = scale * IoU, clamped


class Level(NamedTuple):
    grid: int  # cells on a side of a view
    pairs: int  # matched pairs of cells that an image gives
    row_stride: Stride = (1, 1, 1)
    column_stride: Stride = (1, 1, 1)


def make_levels(args: Namespace) -> list[Level]:
    """The first two levels skip cells, so that their few pairs spread over the overlap."""
    strides = {0: [(12, 2, 8), (8, 2, 6)], 1: [(8, 2, 4), (4, 1, 3)]}  # level: [rows, columns]
    strides = strides if args.skip_cells else {}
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
    """Apply the colour steps. `number` is 0 for the first view and 1 for the second."""
    if rng.random() < how.jitter:
        view = colour_jitter(view, how.jitter_strength, rng)
    if rng.random() < how.greyscale:
        view = view.convert("L").convert("RGB")
    if rng.random() < how.blur[number]:
        view = view.filter(ImageFilter.GaussianBlur(rng.uniform(0.1, 2) * view.width / 224))
    if rng.random() < how.solarize[number]:
        view = ImageOps.solarize(view, 128)
    return view


def match_cells(a: Box, b: Box, level: Level) -> list[tuple[int, int, float]]:
    """The level's most overlapping pairs, as (cell of view 1, cell of view 2, weight).

    The weight is the area that two cells share over the sum of their own, so it is 0.5 for equal
    cells. Missing pairs are padded with (0, 0, 0).
    """
    grid, iou = level.grid, a.iou(b)
    strides = (level.row_stride, level.column_stride)
    row_step, column_step = (min(max(int(scale * iou), low), high) for scale, low, high in strides)
    # Along each axis: (cell of view 1, cell of view 2, the length that they share).
    rows = overlaps((a.top, a.height), (b.top, b.height), grid, row_step)
    columns = overlaps((a.left, a.width), (b.left, b.width), grid, column_step)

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
    cells    [B, K, 2]        a pair's cell in each view, numbered row by row
    weights  [B, K]           how much a pair's cells overlap; 0 marks padding
    """

    def __init__(self, photos: data.Photos, args: Namespace) -> None:
        self.paths = photos.paths
        self.side = args.image_size
        self.colour = args.colour
        self.levels = make_levels(args)
        self.how = Augmentation(
            min_scale=args.min_scale,
            min_iou=args.min_iou,
            jitter=args.jitter,
            jitter_strength=args.jitter_strength,
            greyscale=args.greyscale,
            blur=args.blur,
            solarize=args.solarize,
        )

    def __len__(self) -> int:
        return len(self.paths)

    def load(self, index: int, rng: np.random.Generator) -> dict[str, Any]:
        image = read_image(self.paths[index], self.how.least_side(self.side))
        boxes = two_boxes(image.size, self.how, rng)
        views = [box.view(image, self.side) for box in boxes]
        if self.colour:
            views = [recolour(view, number, self.how, rng) for number, view in enumerate(views)]
        return {"views": torch.stack([to_tensor(view) for view in views]), **self.match(*boxes)}

    def match(self, a: Box, b: Box) -> dict[str, np.ndarray]:
        table = np.array([pair for level in self.levels for pair in match_cells(a, b, level)])
        return {"cells": table[:, :2].astype(np.int64), "weights": table[:, 2].astype(np.float32)}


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
    if block == 1:
        return tokens
    blocks = tokens.unflatten(1, (grid, block, grid, block))  # [B, grid, block, grid, block, D]
    return blocks.mean((2, 4)).flatten(1, 2)


class PatchContrast(nn.Module):
    """The online branch predicts, for each cell, the momentum branch's code of its partner."""

    def __init__(self, args: Namespace, sizes: dict[str, Any] | None = None) -> None:
        super().__init__()
        sizes = sizes or architecture(args)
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
        images = views.flatten(0, 1)  # [2B, 3, S, S]
        tokens = self.backbone(images)  # [2B, N patches, width D]
        queries = self.encode(tokens, cells, self.projectors, self.predictors)
        with torch.no_grad():
            keys = self.encode(self.momentum_backbone(images), cells, self.momentum_projectors)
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

    @functools.cached_property
    def twins(self) -> tuple[list[nn.Parameter], list[nn.Parameter]]:
        """The momentum branch's parameters, and the online ones that they follow."""
        momentum = [*self.momentum_backbone.parameters(), *self.momentum_projectors.parameters()]
        online = [*self.backbone.parameters(), *self.projectors.parameters()]
        return momentum, online

    def update_momentum_branch(self, momentum: float) -> None:
        optim.ema_update_(*self.twins, momentum)


def make_model(args: Namespace) -> PatchContrast:
    """The model that training begins with. A foundation model as --init also sets some flags."""
    source = foundation.read(args)
    sizes = source.architecture if source else architecture(args)
    check_sizes(args, sizes)
    check_training(args, sizes["depth"])
    model = PatchContrast(args, sizes) if source else PatchContrast(args)
    if source:
        foundation.start(model, source, args)
    elif args.init and not args.resume_from:
        start_from(model, checkpoint.find(args.init))
    if args.train_blocks:
        model.backbone.train_only_last(args.train_blocks)
    if args.grad_checkpointing:
        model.backbone.use_checkpointing()
    return model


def restore(args: Namespace) -> ViT:
    return restore_vit(args, make_backbone)


# ----------------------------------------------------------------------------------------- loss


def false_negatives(cells: Tensor, weights: Tensor, first: int) -> Tensor:
    """The keys to hide from each query: padding, and pairs of its image that share a cell with it.

    A row is a pair. This rank's R = B * pairs rows begin at row `first` of all ranks' `weights`.
    """
    images, pairs, _ = cells.shape  # [B, pairs, 2]
    rows = images * pairs
    shares_cell = (cells[:, :, None] == cells[:, None]).any(3)  # [B, pairs, pairs]
    same_image = torch.eye(images, dtype=torch.bool, device=cells.device)  # [B, B]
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


class ProbePairs:
    """Two fixed views of each photo, plain and then recoloured. No flag or seed changes them."""

    def __init__(self, photos: data.Photos, side: int, patch_size: int) -> None:
        self.paths = photos.paths
        self.side = side
        self.grid = side // patch_size

    def __len__(self) -> int:
        return len(self.paths)

    def load(self, index: int, rng: np.random.Generator) -> dict[str, Any]:
        rng = np.random.default_rng(index)  # the loader's generator would follow --seed
        image = read_image(self.paths[index], Augmentation().least_side(self.side))
        a, b = two_boxes(image.size, Augmentation(), rng)
        views = [a.view(image, self.side), b.view(image, self.side)]
        views += [recolour(view, number, Augmentation(), rng) for number, view in enumerate(views)]
        return {
            "views": torch.stack([to_tensor(view) for view in views]),  # [4, 3, S, S]
            "partners": true_partners(a, b, self.grid),  # [N], with -1 outside the second view
        }


def evaluate(backbone: ViT, loader: EvalLoader, args: Namespace) -> dict[str, float]:
    """How often a token's nearest neighbour in the other view is the same place in the photo."""
    return probes.correspondence(backbone, loader, args)


def pictures(backbone: ViT, val: data.Photos, args: Namespace) -> dict[str, list[Picture]]:
    return report.draw_samples(backbone, Samples(val.pick(6), args), args)


def validate(
    run: Run,
    backbone: ViT,
    val: data.Photos,
    loader: EvalLoader,
    knn: probes.KnnProbe,
    miou: MiouProbe,
) -> dict[str, float]:
    """Log the probes. They are too crude to choose a checkpoint, so there is no best.pt."""
    metrics = evaluate(backbone, loader, run.args) | knn(backbone) | miou(backbone)
    probes.draw_baselines(run, metrics)
    if val and distributed.is_main():
        for title, section in pictures(backbone, val, run.args).items():
            run.show(title, section)
    run.log_eval(metrics)
    return metrics


def score_test_set(backbone: ViT, sets: data.Sets, args: Namespace) -> dict[str, float]:
    loader = EvalLoader(ProbePairs(sets.test, args.image_size, backbone.patch_size), args)
    knn = probes.KnnProbe(data.knn_bank(sets.train, sets.test, args.knn_images), sets.test, args)
    return evaluate(backbone, loader, args) | knn(backbone)


def eval_checkpoint(args: Namespace) -> None:
    val, bank = data.read_validation_data(args)
    backbone = restore(args)
    torch.manual_seed(args.seed)  # gives the network that a run without --init begins with
    untrained = make_backbone(backbone.architecture).to(distributed.device())
    val_loader = EvalLoader(ProbePairs(val, args.image_size, backbone.patch_size), args)
    knn = probes.KnnProbe(bank, val, args)
    miou = MiouProbe(args)
    miou.check_apart_from(val, "--val_root")

    metrics = evaluate(backbone, val_loader, args) | knn(backbone) | miou(backbone)
    metrics["correspondence_untrained"] = evaluate(untrained, val_loader, args)["correspondence"]
    if bank:
        metrics["knn_untrained"] = knn(untrained)["knn"]
    print_metrics(metrics)


# ----------------------------------------------------------------------------------------- loop


def train(args: Namespace) -> None:
    sets = data.read_sets(args)
    photos, val = sets.train, sets.val
    log.info(f"{len(photos)} training images, {len(val) or 'no'} validation images")
    miou = MiouProbe(args)
    miou.check_apart_from(photos)
    miou.check_apart_from(val, "--val_root")
    model = make_model(args)
    loader = TrainLoader(Samples(photos, args), args, drop_last=True)
    val_loader = EvalLoader(ProbePairs(val, args.image_size, args.patch_size), args)
    knn = probes.KnnProbe(data.knn_bank(photos, val, args.knn_images), val, args)
    published.convert_units(args, loader.steps_per_epoch)

    convert_sync_bn(model)
    net = distributed.wrap(model.to(distributed.device()), args.compile)

    total_steps = loader.total_steps
    warmup_steps = round(args.warmup_epoch * loader.steps_per_epoch)
    head_steps = round(args.head_epochs * loader.steps_per_epoch)
    peak_lr = args.lr_base * args.global_batch * args.gradient_accumulation_steps / 256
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
    log.info(
        f"parameters: backbone {optim.count_parameters(model.backbone):,}, trainable "
        f"{optim.count_parameters(model, trainable=True):,}; peak learning rate {peak_lr:.3g}"
    )

    described = photos.describe("training") | val.describe("validation") | miou.describe()
    about = describe(model.backbone)
    with Run(args, described, model=model, optimizer=optimizer, about=about, seen=sets.seen) as run:
        if run.step == 0:
            metrics = validate(run, model.backbone, val, val_loader, knn, miou)
            about |= probes.first_values(metrics)
        for batch in run.batches(loader):  # see Samples for what a batch holds
            with run.forward(net):  # autocast
                queries, keys = net(batch["views"], batch["cells"])  # each [B, K, 2, dim]
            loss, level_values = contrastive_loss(queries, keys, batch, args)
            if run.backward(loss):  # true once the gradients of an update are complete
                if run.step < head_steps:
                    model.backbone.zero_grad()  # AdamW skips these, weight decay included
                if args.clip_grad:
                    optim.clip_each_(trainable, 3.0)
                lr = cosine(run.step, total_steps, peak_lr, args.min_lr, warmup_steps)
                decay = cosine(run.step, total_steps, args.weight_decay, args.weight_decay_end)
                optim.set_lr(optimizer, lr, weight_decay=decay)
                optimizer.step()  # `run` clears the gradients
                momentum = cosine(run.step + 1, total_steps, args.momentum_rate, 1)
                model.update_momentum_branch(momentum)  # for the keys of the next step
                run.log(lr=lr, weight_decay=decay, momentum=momentum, grad_norm=run.grad_norm)
            run.log(loss=loss, **level_values)
            if run.eval_due:
                metrics = validate(run, model.backbone, val, val_loader, knn, miou)
                probes.judge(run, metrics, about)
            if run.test_due and sets.test:
                run.log_test(score_test_set(model.backbone, sets, args))

    output = run.folder / "export"
    command = command_line("--mode", "export", "--checkpoint", run.folder, "--output", output)
    log.info(f"to export the backbone: {command}")


# ------------------------------------------------------------------------ prediction and export


def load(path: str | Path, device: str | torch.device | None = None) -> FeaturePredictor:
    """The backbone of a run, a checkpoint, an export or a published file, for your own program:

    tokens = load("RUN").predict(["photo.jpg"], features="patch")[0]  # [rows, columns, width]
    """
    with predictor.loading(parse_args, path, device) as args:
        return FeaturePredictor(restore(args), args)


def predict(args: Namespace) -> None:
    write_features(args, restore)


def export(args: Namespace) -> None:
    write_backbone(args, restore)


def main() -> None:
    launch(parse_args, train=train, eval=eval_checkpoint, predict=predict, export=export)


if __name__ == "__main__":
    main()
