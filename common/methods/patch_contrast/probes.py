"""Scores for features that were trained without labels."""

from argparse import Namespace
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from common import distributed, intervals
from common.loader import EvalLoader, gather
from common.methods.patch_contrast.data import Photos, SingleViews
from common.methods.patch_contrast.model import ViT, is_foundation
from common.precision import evaluating
from common.run import Run

_RATES = """
    correspondence  correspondence_colour  correspondence_raw_patches  correspondence_same_index
    within_one      within_one_colour      within_one_raw_patches      within_one_same_index
""".split()
_MARGIN = 0.01  # weights that have hardly moved still turn a few near ties into hits
_TOLERATED = {"miou": 0.02, "knn": 0.1}  # falls from step 0; kNN is noisy on a small set
_BASELINES = {  # for each curve: the value that is its baseline, and what that value scores
    "correspondence": ("correspondence_same_index", "guessing each token's own position"),
    "knn": ("knn_majority", "naming the largest class"),
    "miou": ("miou_position", "each position's commonest class"),
}


def correspondence(backbone: ViT, loader: EvalLoader, args: Namespace) -> dict[str, float]:
    """The share of tokens that find their partner, in batches of the script's `ProbePairs`."""
    grid = args.image_size // backbone.patch_size
    hits = torch.zeros(len(_RATES), dtype=torch.float64, device=distributed.device())
    totals = hits.new_zeros(3)  # tokens that have a partner, summed spread, images
    for batch in loader:
        views = batch["views"].unbind(1)  # two plain views, then the same two recoloured
        partners = batch["partners"]  # [B, N]
        with evaluating(backbone, args):
            tokens = [backbone(view) for view in views]  # 4 x [B, N, D]
        plain = nearest_tokens(tokens[0], tokens[1])
        colour = nearest_tokens(tokens[2], tokens[3])
        raw_patches = nearest_tokens(_patches(backbone, views[0]), _patches(backbone, views[1]))
        same_index = torch.arange(grid * grid, device=partners.device).expand_as(partners)
        guesses = torch.stack([plain, colour, raw_patches, same_index])  # [4, B, N]

        rows_off = (guesses // grid - partners // grid).abs()
        columns_off = (guesses % grid - partners % grid).abs()
        distance = torch.maximum(rows_off, columns_off)
        is_hit = torch.cat([distance == 0, distance <= 1]) & (partners >= 0)  # [8, B, N]
        hits += is_hit.sum((1, 2))
        totals[0] += (partners >= 0).sum()
        totals[1] += sum(map(spread, tokens[0]))
        totals[2] += len(partners)

    queries, total_spread, images = distributed.all_sum(totals).tolist()
    if not images:
        return {}
    rates = (distributed.all_sum(hits) / max(queries, 1)).tolist()
    metrics = dict(zip(_RATES, rates, strict=True))
    return metrics | {"token_spread": total_spread / images, "images": int(images)}


def draw_baselines(run: Run, metrics: dict[str, float]) -> None:
    for name, (baseline, source) in _BASELINES.items():
        if name in metrics:
            run.draw_baseline(name, metrics[baseline], source)


def first_values(metrics: dict[str, float]) -> dict[str, float]:
    """What a run stores of step 0, since --init may not last."""
    return {f"first_{name}": float(metrics[name]) for name in _BASELINES if name in metrics}


def judge(run: Run, metrics: dict[str, float], about: dict[str, Any]) -> None:
    """Have the run warn at its end if it has learned nothing, or harmed what it began with.

    `about` holds the architecture and the `first_values`.
    """
    is_adapting = is_foundation(about["architecture"])
    miou_rose = "first_miou" in about and metrics.get("miou", 0) > about["first_miou"]
    if is_adapting and miou_rose and "correspondence" in metrics:  # it need only not collapse
        baseline, source = _BASELINES["correspondence"]
        run.compare("correspondence", metrics["correspondence"], metrics[baseline], source)
    elif "correspondence" in metrics:
        compare_with_start(run, metrics, about.get("first_correspondence"))

    for name in ["miou", "knn"] if is_adapting else ["miou"]:
        if name in metrics and f"first_{name}" in about:
            floor = about[f"first_{name}"] - _TOLERATED[name]
            source = f"its start, less {_TOLERATED[name]} for noise. It has made the features worse"
            run.compare(name, metrics[name], floor, source)
    if "miou" in metrics and metrics["miou"] <= metrics["miou_position"]:
        run.compare("miou", metrics["miou"], metrics["miou_position"], _BASELINES["miou"][1])
    draw_baselines(run, metrics)  # in place of the limits above


def compare_with_start(run: Run, metrics: dict[str, float], first: float | None) -> None:
    """Have the run warn at its end unless correspondence has risen from its `first` value."""
    # Tokens that have collapsed to their position alone may still beat a poor start.
    baseline = metrics["correspondence_same_index"]
    source = "guessing each token's own position"
    if first is not None and first >= baseline:
        baseline = first
        source = "the --init model" if run.args.init else "the untrained model"
    source += f", plus {_MARGIN} for chance"
    run.compare("correspondence", metrics["correspondence"], baseline + _MARGIN, source)


def nearest_tokens(first: Tensor, second: Tensor) -> Tensor:
    """For each token of `first` [B, N, D], the most similar token of `second`, by cosine."""
    return (first.float() @ F.normalize(second.float(), dim=2).mT).argmax(2)


def _patches(backbone: ViT, images: Tensor) -> Tensor:
    """The normalised pixels under each token: [B, N, 3 * patch_size ** 2]."""
    pixels = (images - backbone.mean) / backbone.std
    return F.unfold(pixels, backbone.patch_size, stride=backbone.patch_size).mT


class KnnProbe:
    """How well the images of `bank` vote for the classes of `val`. No bank gives no values.

    Keep one for the whole run, so that its loaders name a bad file once.
    """

    def __init__(self, bank: Photos | None, val: Photos, args: Namespace) -> None:
        self._args = args
        sets = [bank, val] if bank else []
        views = [SingleViews(each.paths, args.image_size) for each in sets]
        self._sets = [
            (each, EvalLoader(view, args)) for each, view in zip(sets, views, strict=True)
        ]

    def __call__(self, backbone: nn.Module) -> dict[str, float]:
        """All ranks call this. `backbone` turns uint8 images into patch tokens."""
        if not self._sets:
            return {}
        bank, bank_classes = self._features(backbone, *self._sets[0])
        queries, truth = self._features(backbone, *self._sets[1])
        names, labels = np.unique(bank_classes, return_inverse=True)
        winners = _knn_predict(queries, bank, torch.tensor(labels, device=bank.device))
        hits = int((names[winners.tolist()] == truth).sum())
        majority = (names[np.bincount(labels).argmax()] == truth).mean()
        return intervals.of_share("knn", hits, len(truth)) | {"knn_majority": majority}

    def _features(
        self, backbone: nn.Module, photos: Photos, loader: EvalLoader
    ) -> tuple[Tensor, np.ndarray]:
        """The mean patch token and the class of each readable image, in order, from all ranks."""
        with evaluating(backbone, self._args):
            rows = gather(
                {"index": batch["index"], "mean": backbone(batch["image"]).float().mean(1)}
                for batch in loader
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
