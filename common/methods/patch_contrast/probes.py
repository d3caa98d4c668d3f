"""Scores for features that were trained without labels."""

from argparse import Namespace
from collections.abc import Iterable

import numpy as np
import torch
import torch.nn.functional as F
from scipy.special import stdtrit
from torch import Tensor, nn

from common import meters
from common.augment import Box
from common.loader import Batch, EvalLoader, gather
from common.methods.patch_contrast.data import Photos, SingleViews
from common.methods.patch_contrast.model import ViT, tokens_of


def mean_ratio(name: str, parts: Tensor, wholes: Tensor) -> dict[str, float]:
    """Of counts [photos, classes]: each class's total part over its total whole, averaged over the
    classes. Its 95% interval is the jackknife's with Student's t, which holds for few photos."""
    score = (parts.sum(0).double() / wholes.sum(0)).mean().nan_to_num().item()
    without_one = ((parts.sum(0) - parts).double() / (wholes.sum(0) - wholes)).nanmean(1)
    others = len(parts) - 1
    reach = stdtrit(others, 0.975) * others**0.5 * without_one.std(correction=0).item()
    low, high = np.fmax(score - reach, 0), np.fmin(score + reach, 1)  # 0 to 1 for a single photo
    return {name: score, f"{name}_low": low, f"{name}_high": high}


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
    queries = rows.pop("queries")
    rates = {name: int(rows[name].sum()) / max(int(queries.sum()), 1) for name in sorted(rows)}
    rates |= mean_ratio("correspondence", rows["correspondence"][:, None], queries[:, None])
    return rates | {"token_spread": token_spread, "images": images}


def _count_hits(backbone: ViT, batch: Batch, args: Namespace) -> Batch:
    """For each photo, how many tokens find their partner in each way, exactly or nearly."""
    side, grid = args.patch_size, args.image_size // args.patch_size
    views = [*batch["views"].unbind(1), *batch["recoloured"].unbind(1)]
    partners = batch["partners"]  # [B, N]
    tokens = [tokens_of(backbone, view, args) for view in views]  # 4 x [B, N, D]
    pixels = [(view - backbone.mean) / backbone.std for view in views[:2]]
    patches = [F.unfold(each, side, stride=side).mT for each in pixels]  # 2 x [B, N, 3 * side ** 2]
    guesses = {
        "": _nearest(tokens[0], tokens[1]),
        "_colour": _nearest(tokens[2], tokens[3]),
        "_raw_patches": _nearest(*patches),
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
    return (first @ F.normalize(second, dim=2).mT).argmax(2)


def knn(backbone: nn.Module, bank: Photos, scored: Photos, args: Namespace) -> dict[str, float]:
    """How well the images of `bank` vote for the classes of those `scored`. The 20 nearest vote
    with weight exp(cosine / 0.07), as in DINO (Caron et al., arXiv:2104.14294)."""
    from sklearn.neighbors import KNeighborsClassifier

    voters, classes = _mean_tokens(backbone, bank, args)
    queries, truth = _mean_tokens(backbone, scored, args)
    vote = KNeighborsClassifier(
        min(20, len(voters)), metric="cosine", weights=lambda distance: np.exp(-distance / 0.07)
    )
    hits = int((vote.fit(voters, classes).predict(queries) == truth).sum())
    names, counts = np.unique(classes, return_counts=True)
    majority = (names[counts.argmax()] == truth).mean()
    return meters.of_share("knn", hits, len(truth)) | {"knn_majority": majority}


def _mean_tokens(backbone: nn.Module, photos: Photos, args: Namespace) -> tuple[Tensor, np.ndarray]:
    """The mean patch token and the class of each readable image, in order, from all ranks."""
    rows = gather(
        {"index": batch["index"], "mean": tokens_of(backbone, batch["image"], args).mean(1)}
        for batch in EvalLoader(SingleViews(photos.paths, args.image_size, args.white), args)
    )
    return rows["mean"], photos.classes[rows["index"].numpy()]


def spread(features: Tensor) -> Tensor:
    """How much unit-length features [..., d] vary: near 1 if they fill the sphere, 0 if collapsed.

    It is the mean standard deviation of a dimension, times sqrt(d).
    """
    rows = F.normalize(features.detach().float().flatten(0, -2), dim=1)
    return rows.std(0, correction=0).mean() * rows.shape[1] ** 0.5
