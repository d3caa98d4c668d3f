"""Scores for features that were trained without labels, and whether they show any learning."""

from argparse import Namespace
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from common import distributed, meters
from common.augment import Box
from common.loader import Batch, EvalLoader, gather
from common.methods.patch_contrast.data import Photos, SingleViews
from common.methods.patch_contrast.model import ViT
from common.precision import evaluating
from common.run import Run

_BASELINES = {  # for each curve: the value that is its baseline, and what that value scores
    "correspondence": ("correspondence_same_index", "guessing each token's own position"),
    "knn": ("knn_majority", "naming the largest class"),
    "miou": ("miou_position", "each position's commonest class"),
}


def true_partners(a: Box, b: Box, grid: int) -> np.ndarray:
    """For each token of view 1, the token of view 2 that holds its centre, or -1."""
    centres = (np.arange(grid) + 0.5) / grid
    across = centres[::-1] if a.flipped else centres
    y = (a.top + centres * a.height - b.top) / b.height  # from 0 to 1 inside crop b
    x = (a.left + across * a.width - b.left) / b.width
    rows = np.floor(y * grid)[:, None]  # [grid, 1]
    columns = np.floor(x * grid)  # [grid]
    columns = grid - 1 - columns if b.flipped else columns
    inside = (rows >= 0) & (rows < grid) & (columns >= 0) & (columns < grid)
    return np.where(inside, rows * grid + columns, -1).astype(np.int64).flatten()


def correspondence(backbone: ViT, batches: Iterable[Batch], args: Namespace) -> dict[str, float]:
    """The share of tokens that find their partner, in batches of the script's `ProbePairs`."""
    rows = gather(_count_hits(backbone, batch, args) for batch in batches)
    images = len(rows.pop("index"))
    token_spread = rows.pop("spread").double().mean().item()
    queries = max(int(rows.pop("queries").sum()), 1)
    rates = {name: int(hits.sum()) / queries for name, hits in sorted(rows.items())}
    return rates | {"token_spread": token_spread, "images": images}


def _count_hits(backbone: ViT, batch: Batch, args: Namespace) -> Batch:
    """For each photo, how many tokens find their partner in each way, exactly or nearly."""
    grid = args.image_size // backbone.patch_size
    views = [*batch["views"].unbind(1), *batch["recoloured"].unbind(1)]
    partners = batch["partners"]  # [B, N]
    with evaluating(backbone, args):
        tokens = [backbone(view) for view in views]  # 4 x [B, N, D]
    guesses = {
        "": _nearest(tokens[0], tokens[1]),
        "_colour": _nearest(tokens[2], tokens[3]),
        "_raw_patches": _nearest(_patches(backbone, views[0]), _patches(backbone, views[1])),
        "_same_index": torch.arange(grid * grid, device=partners.device),
    }
    has_partner = partners >= 0
    counts = {"index": batch["index"], "queries": has_partner.sum(1)}
    counts["spread"] = torch.stack([spread(image) for image in tokens[0]])
    for way, guess in guesses.items():
        rows_off = (guess // grid - partners // grid).abs()
        columns_off = (guess % grid - partners % grid).abs()
        distance = torch.maximum(rows_off, columns_off)
        counts[f"correspondence{way}"] = (has_partner & (distance == 0)).sum(1)
        counts[f"within_one{way}"] = (has_partner & (distance <= 1)).sum(1)
    return counts


def _nearest(first: Tensor, second: Tensor) -> Tensor:
    """For each token of `first` [B, N, D], the most similar token of `second`, by cosine."""
    return (first.float() @ F.normalize(second.float(), dim=2).mT).argmax(2)


def _patches(backbone: ViT, images: Tensor) -> Tensor:
    """The normalised pixels under each token: [B, N, 3 * patch_size ** 2]."""
    pixels = (images - backbone.mean) / backbone.std
    return F.unfold(pixels, backbone.patch_size, stride=backbone.patch_size).mT


def knn(backbone: nn.Module, bank: Photos, scored: Photos, args: Namespace) -> dict[str, float]:
    """How well the images of `bank` vote for the classes of those `scored`."""
    voters, classes = _mean_tokens(backbone, bank, args)
    queries, truth = _mean_tokens(backbone, scored, args)
    names, labels = np.unique(classes, return_inverse=True)
    winners = _knn_predict(queries, voters, torch.tensor(labels, device=voters.device))
    hits = int((names[winners.tolist()] == truth).sum())
    majority = (names[np.bincount(labels).argmax()] == truth).mean()
    return meters.of_share("knn", hits, len(truth)) | {"knn_majority": majority}


def _mean_tokens(backbone: nn.Module, photos: Photos, args: Namespace) -> tuple[Tensor, np.ndarray]:
    """The mean patch token and the class of each readable image, in order, from all ranks."""
    with evaluating(backbone, args):
        rows = gather(
            {"index": batch["index"], "mean": backbone(batch["image"]).float().mean(1)}
            for batch in EvalLoader(SingleViews(photos.paths, args.image_size, args.white), args)
        )
    return rows["mean"].to(distributed.device()), photos.classes[rows["index"].numpy()]


def _knn_predict(
    queries: Tensor, bank: Tensor, labels: Tensor, k: int = 20, temperature: float = 0.07
) -> Tensor:
    """Each query's class: its k nearest rows of `bank` vote with weight exp(cosine / temperature).

    This is the protocol of DINO (Caron et al., arXiv:2104.14294).
    """
    bank = F.normalize(bank, dim=1)
    classes = int(labels.max()) + 1
    winners = []
    for chunk in F.normalize(queries, dim=1).split(1024):
        cosines, nearest = (chunk @ bank.T).topk(min(k, len(bank)))
        votes = chunk.new_zeros(len(chunk), classes)
        votes.scatter_add_(1, labels[nearest], (cosines / temperature).exp())
        winners.append(votes.argmax(1))
    return torch.cat(winners)


def spread(features: Tensor) -> Tensor:
    """How much unit-length features [..., d] vary: near 1 if they fill the sphere, 0 if collapsed.

    It is the mean standard deviation of a dimension, times sqrt(d).
    """
    rows = F.normalize(features.detach().float().flatten(0, -2), dim=1)
    deviations = (rows - rows.mean(0)).square().mean(0).sqrt()  # [d]
    return deviations.mean() * rows.shape[1] ** 0.5


def first_values(metrics: dict[str, float]) -> dict[str, float]:
    """What a run stores of step 0, since --init may not last."""
    return {f"first_{name}": float(metrics[name]) for name in _BASELINES if name in metrics}


def judge(run: Run, metrics: dict[str, float], first: dict[str, Any]) -> None:
    """Have the run warn at its end if it has gained nothing on its `first_values`, or lost."""
    if "correspondence" in metrics:
        # A model from --init whose mIoU rises need only not collapse to its positions.
        miou_rose = run.args.init and metrics.get("miou", 0) > first.get("first_miou", 1)
        start = 0 if miou_rose else first.get("first_correspondence", 0)
        floor = max(start, metrics["correspondence_same_index"]) + 0.01
        source = "step 0 or of each token's own position, plus 0.01 for chance"
        run.compare("correspondence", metrics["correspondence"], floor, source)
    if "miou" in metrics:
        floor = max(first.get("first_miou", 0) - 0.02, metrics["miou_position"])
        source = "step 0, less 0.02 for noise, or of each position's commonest class"
        run.compare("miou", metrics["miou"], floor, source)
    if "knn" in metrics and run.args.init:
        floor = first.get("first_knn", 0) - 0.1
        run.compare("knn", metrics["knn"], floor, "step 0, less 0.1 for noise")

    for name, (baseline, source) in _BASELINES.items():  # on the curves, in place of those floors
        if name in metrics:
            run.draw_baseline(name, metrics[baseline], source)
