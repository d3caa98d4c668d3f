"""The table of each tag's scores, the report's pictures, and the comparison with chance."""

from argparse import Namespace
from pathlib import Path
from typing import Any

import numpy as np
from PIL import ImageOps
from torch import nn

from common import distributed
from common.data.images import to_image
from common.data.tables import write_csv
from common.errors import some
from common.loader import examples
from common.methods.tagger.metrics import TagScores, chance_map
from common.methods.tagger.predict import chosen_tags
from common.precision import evaluating
from common.report import Picture
from common.run import Run


def compare_with_chance(run: Run, mean_ap: float, scores: TagScores) -> None:
    """Random scores beat `mAP_prior`, on a small set by far, so they are the baseline."""
    expected, deviation = chance_map(scores.positives, scores.images)
    if deviation == 0:  # all images have the same tags, so any model scores 100
        return
    # An untrained network's scores follow colour and brightness, so they spread more than that.
    room = max(3 * deviation, min(expected, 100 - expected) / 3)
    room = min(room, 0.9 * (100 - expected))  # on a few images, a good model must still pass
    source = f"lucky random scores (they average {expected:.3g})"
    run.compare("mAP", mean_ap, expected + room, source)


def write_per_tag(path: Path, tags: list[str], scores: TagScores) -> None:
    """A row for each tag. One that has no positive image gets empty cells."""
    columns = {
        "ap": scores.ap,
        "precision": scores.precision,
        "recall": scores.recall,
        "f1": scores.f1,
        "best_f1": scores.best_f1,
        "best_threshold": scores.best_threshold,
    }
    table = np.stack(list(columns.values()), axis=1).round(6)  # [tags, columns]
    rows = []
    for tag, positives, values in zip(tags, scores.positives, table, strict=True):
        cells = values if positives else [""] * len(columns)
        rows.append([tag, positives, *cells])
    write_csv(path, ["tag", "positives", *columns], rows)


def pictures(model: nn.Module, val: Any, threshold: float, args: Namespace) -> list[Picture]:
    """Some images of `val`, the script's Samples, with their predicted and their true tags."""
    tags = val.labels.tags
    result = []
    for sample in examples(val, 16):
        index, pixels = sample["index"], sample["image"]
        with evaluating(model, args):
            logits = model(pixels[None].to(distributed.device()))[0]  # [tags]
        chosen = chosen_tags(logits.sigmoid().cpu(), threshold, tags)
        predicted = [f"{tag} {probability:.2f}" for tag, probability in chosen.items()]
        true = [tags[tag] for tag in val.labels[index]]
        caption = val.paths[index].name
        caption += f"\npredicted: {some(predicted, 30)}\ntrue: {some(true, 30)}"
        result.append(Picture(ImageOps.contain(to_image(pixels), (192, 192)), caption))
    return result
