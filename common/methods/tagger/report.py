"""The tables of scores and suspect labels, the report's pictures, and the baseline of chance."""

from argparse import Namespace
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import nn

from common import distributed
from common.data.images import to_image
from common.data.tables import write_csv
from common.errors import Unreadable, some
from common.loader import examples
from common.methods.tagger.metrics import MOST, PER_TAG, TagScores, chance_map
from common.methods.tagger.predict import chosen_tags
from common.precision import evaluating
from common.report import Picture
from common.run import Run

_LEAST_SUSPECTS = 100  # rows in the table, even if the model agrees with some of them
_WORST_TAGS = 6
_TILE = 160  # pixels


def compare_with_chance(run: Run, mean_ap: float, scores: TagScores) -> None:
    """Random scores beat `mAP_prior`, on a small set by far, so they are the baseline."""
    if baseline := _chance(scores):
        run.compare("mAP", mean_ap, *baseline)


def draw_chance(run: Run, scores: TagScores) -> None:
    """The line of `compare_with_chance`, without its warning."""
    if baseline := _chance(scores):
        run.draw_baseline("mAP", *baseline)


def _chance(scores: TagScores) -> tuple[float, str] | None:
    expected, deviation = chance_map(scores.positives, scores.images)
    if deviation == 0:  # all images have the same tags, so any model scores 100
        return None
    # An untrained network's scores follow colour and brightness, so they spread more than that.
    room = max(3 * deviation, min(expected, 100 - expected) / 3)
    room = min(room, 0.9 * (100 - expected))  # on a few images, a good model must still pass
    return expected + room, f"lucky random scores (they average {expected:.3g})"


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


def write_suspects(path: Path, labels: Any, scores: TagScores) -> None:
    """The labels most likely to be wrong, the most suspect first. `labels` are those scored."""
    contradicted = np.count_nonzero(scores.mistakes["margin"] > 0)
    rows = []
    for row in scores.mistakes[: np.clip(contradicted, _LEAST_SUSPECTS, MOST)]:
        image = str(labels.paths[row["image"]])
        numbers = [round(_probability(row), 4), round(float(row["margin"]), 4)]
        rows.append([image, labels.tags[row["tag"]], int(row["label"]), *numbers])
    write_csv(path, ["image", "tag", "label", "probability", "margin"], rows)


def worst_tags(val: Any, scores: TagScores) -> list[Picture]:
    """A strip for each tag of the lowest AP: its most confident false positives, then misses."""
    mistakes = scores.mistakes[scores.mistakes["margin"] > 0]
    tags = np.unique(mistakes["tag"])
    tags = tags[scores.positives[tags] > 0]  # the others have no AP
    result = []
    for tag in tags[scores.ap[tags].argsort(kind="stable")][:_WORST_TAGS]:
        name = val.labels.tags[tag]
        caption = f"{name}: AP {100 * scores.ap[tag]:.1f}, {scores.positives[tag]} labelled"
        strip = Image.new("RGB", (2 * PER_TAG * _TILE, _TILE), "white")
        left = 0
        for label, kind, colour in ((False, "false positives", "red"), (True, "misses", "blue")):
            rows = mistakes[(mistakes["tag"] == tag) & (mistakes["label"] == label)][:PER_TAG]
            named = [f"{val.paths[row['image']].name} {_probability(row):.2f}" for row in rows]
            caption += f"\n{kind} ({colour}): {', '.join(named) or 'none'}"
            for row in rows:
                strip.paste(_tile(val, int(row["image"]), colour), (left, 0))
                left += _TILE
        result.append(Picture(strip, caption))
    return result


def _probability(mistake: np.void) -> float:
    return torch.tensor(mistake["logit"]).sigmoid().item()


def _tile(val: Any, index: int, colour: str) -> Image.Image:
    """An image as the model saw it, in a frame."""
    image = Image.new("RGB", (1, 1), "grey")
    with suppress(Unreadable):  # it was read a moment ago; the next evaluation will name it
        image = to_image(val.load(index, np.random.default_rng(index))["image"])
    side = _TILE - 12
    framed = ImageOps.expand(ImageOps.pad(image, (side, side), color="white"), 3, colour)
    return ImageOps.expand(framed, 3, "white")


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
