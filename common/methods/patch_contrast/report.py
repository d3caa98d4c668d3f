"""What a run says of itself: its model and data, whether it has learned, and pictures."""

from typing import Any

import torch
from PIL import Image, ImageDraw
from torch import Tensor

from common import log, optim
from common.loader import Batch
from common.methods.patch_contrast.data import Photos
from common.methods.patch_contrast.model import ViT, tokens_of
from common.report import Picture, side_by_side
from common.run import Run

_SCORES = {  # the first of these that a run has is its headline
    "miou": "Mean IoU of a linear layer that segments the photos of --probe_root from their tokens",
    "correspondence": "Share of tokens whose most similar token in another crop is the same place",
    "knn": "Share of photos whose class is named by a vote of the nearest training photos",
}
_BASELINES = {  # what a score is without any model
    "miou_position": "each position's commonest class",
    "correspondence_same_index": "guessing each token's own position",
    "correspondence_raw_patches": "comparing raw pixels",
    "knn_majority": "naming the largest class",
}


def describe(run: Run, model: Any, train: Photos, val: Photos, miou: Any) -> None:
    args = run.args
    network = (
        f"a ViT from {args.init or 'random weights'}, on {args.image_size} px views. Parameters: "
        f"backbone {optim.count_parameters(model.backbone):,}, "
        f"trainable {optim.count_parameters(model, trainable=True):,} with the heads"
    )
    photos = f"{len(train):,} training images, {len(val):,} validation images"
    if miou and (both := miou.val.hashes.intersection(train.hashes.tolist())):
        photos += f". {len(both)} images that the mIoU probe scores are trained on, without masks"
    log.info(f"{photos}\n{network}")
    is_scored = {"miou": args.probe_root, "correspondence": val, "knn": val.voters}
    run.describe(network, photos, {name: _SCORES[name] for name in _SCORES if is_scored[name]})


def judge(run: Run, metrics: dict[str, float], first: dict[str, Any]) -> None:
    """Have the run warn at its end if it has gained nothing on its `first` scores, or lost."""
    start = {name: first.get(f"first_{name}", 0) for name in _SCORES if name in metrics}
    if "correspondence" in metrics:
        # A model from --init whose mIoU rises need only not collapse to its positions.
        miou_rose = run.args.init and metrics.get("miou", 0) > first.get("first_miou", 1)
        to_beat = 0 if miou_rose else start["correspondence"]
        floor = max(to_beat, metrics["correspondence_same_index"]) + 0.01
        source = "a model that gains just 0.01 on its start or on guessing by position"
        run.compare("correspondence", metrics["correspondence"], floor, source)
    if "miou" in metrics:
        floor = max(start["miou"] - 0.02, metrics["miou_position"])
        source = "a model that loses 0.02 on its start or guesses by position"
        run.compare("miou", metrics["miou"], floor, source)
    if "knn" in metrics and run.args.init:
        run.compare(
            "knn", metrics["knn"], start["knn"] - 0.1, "a model that loses 0.1 on its start"
        )

    for name in start:  # in place of those floors, each score is shown beside its best baseline
        baselines = [(metrics[key], _BASELINES[key]) for key in _BASELINES if key.startswith(name)]
        run.draw_baseline(name, *max((start[name], "the model before training"), *baselines))


def show_samples(run: Run, backbone: ViT, samples: Any, batch: Batch, views: Tensor) -> None:
    """For a batch of the script's `samples`, on its final `views`: tokens, and matched cells."""
    args = run.args
    grid = args.image_size // args.patch_size
    matches, maps = [], []
    for row, index in enumerate(batch["index"].tolist()):
        name, both = samples.paths[index].name, views[row]
        colours = pca_colours(tokens_of(backbone, both, args).unflatten(1, (grid, grid)))
        maps.append(Picture(side_by_side([*both, *colours], 140), name))

        by_level = [batch[key][row].split(args.pairs) for key in ("cells", "weights")]
        for side, cells, weights in zip(args.cells, *by_level, strict=True):
            pairs = cells[weights > 0].tolist()  # without padding
            caption = f"{name}: {side} px cells, {len(pairs)} of {len(cells)} pairs"
            matches.append(Picture(draw_pairs(both, pairs, args.image_size // side), caption))
    run.show("Two crops, and a PCA of their tokens: one place should have one colour", maps)
    run.show("Matched cells: the positive pairs of the loss", matches, folded=True)


def draw_pairs(views: Tensor, pairs: list[list[int]], grid: int) -> Image.Image:
    """Two square views, with both cells of each pair outlined in one colour."""
    sheet = side_by_side(views)
    draw = ImageDraw.Draw(sheet)
    side = sheet.height / grid
    for number, pair in enumerate(pairs):
        colour = f"hsv({360 * number // len(pairs)}, 100%, 100%)"
        for view, cell in enumerate(pair):
            x = view * (sheet.width - sheet.height) + cell % grid * side
            y = cell // grid * side
            draw.rectangle((x, y, x + side - 1, y + side - 1), outline=colour, width=2)
    return sheet


def pca_colours(tokens: Tensor) -> Tensor:
    """[B, rows, columns, d] -> [B, 3, rows, columns], from 0 to 1: three principal components,
    fitted to all the images together so that one colour means one thing."""
    rows = tokens.flatten(0, 2).cpu()
    rows = rows - rows.mean(0)
    scores = rows @ torch.linalg.eigh(rows.T @ rows).eigenvectors[:, -3:]
    colours = (0.5 + scores / (4 * scores.std(0) + 1e-12)).clamp(0, 1)
    return colours.view(*tokens.shape[:3], 3).permute(0, 3, 1, 2)
