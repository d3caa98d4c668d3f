"""The tables of scores and suspect labels, the report's pictures, and the baseline of chance."""

from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps
from scipy.special import expit, logit

from common.data import files, outputs
from common.data.images import to_image
from common.data.tables import write_csv
from common.errors import some
from common.loader import Batch
from common.methods.tagger.data import Labels
from common.methods.tagger.metrics import MOST, PER_TAG, TagScores, chance_map
from common.report import Picture

TABLES = ["per_tag.csv", "suspect_labels.csv"]
_LEAST_SUSPECTS = 100  # rows in the table, even if the model agrees with some of them
_WORST_TAGS = 6
_TILE = 160  # pixels


def chance(scores: TagScores) -> tuple[float, str] | None:
    """The mAP that a run must beat, and its name. Random scores beat `mAP_prior`, often by far."""
    if np.isnan(scores.ap).all():  # all images have the same tags
        return None
    expected, deviation = chance_map(scores.positives, scores.images)
    # An untrained network's scores follow colour and brightness, so they spread more than that.
    room = max(3 * deviation, min(expected, 100 - expected) / 3)
    room = min(room, 0.9 * (100 - expected))  # on a few images, a good model must still pass
    return expected + room, f"lucky random scores (they average {expected:.3g})"


def suspects(scores: TagScores) -> tuple[np.ndarray, np.ndarray]:
    """The labels that the model contradicts most, in order, and their margins.

    A margin is how far, in logits, the model is beyond the threshold. The asymmetric loss raises
    all probabilities, so their distance from a half would put missing tags first.
    """
    cells = scores.cells
    cut = logit(np.clip(scores.threshold, 1e-6, 1 - 1e-6))
    margins = np.where(cells["label"], -1, 1) * (cells["logit"].astype(float) - cut)
    order = np.lexsort((cells["tag"], cells["image"], -margins))  # ties do not depend on the ranks
    return cells[order], margins[order]


def claim_tables(output: str) -> list[Path]:
    """The TABLES in the folder --output, or for a.csv that and a.suspect_labels.csv."""
    per_tag = files.output_file(output, TABLES[0])
    prefix = "" if per_tag.name == TABLES[0] else f"{per_tag.stem}."
    paths = [per_tag, per_tag.with_name(prefix + TABLES[1])]
    outputs.claim(paths[1:])
    return paths


def write_tables(paths: list[Path], labels: Labels, scores: TagScores) -> None:
    """A row for each tag, and the labels most likely to be wrong."""
    columns = ["ap", "precision", "recall", "f1", "best_f1", "best_threshold"]
    table = np.stack([getattr(scores, name) for name in columns], axis=1).round(6)
    rows = []
    for tag, positives, values in zip(labels.tags, scores.positives, table, strict=True):
        rows.append([tag, positives, *("" if np.isnan(value) else value for value in values)])
    write_csv(paths[0], ["tag", "positives", *columns], rows)

    cells, margins = suspects(scores)
    count = np.clip(np.count_nonzero(margins > 0), _LEAST_SUSPECTS, MOST)
    rows = []
    for (image, tag, value, label), margin in zip(cells[:count].tolist(), margins, strict=False):
        numbers = np.round([expit(value), margin], 4)
        rows.append([str(labels.paths[image]), labels.tags[tag], int(label), *numbers])
    write_csv(paths[1], ["image", "tag", "label", "probability", "margin"], rows)


def worst_tags(val: Any, scores: TagScores) -> list[Picture]:
    """A strip for each tag of the lowest AP: its most confident false positives, then misses.

    `val` is the script's Samples, so the images look as the model saw them.
    """
    cells, margins = suspects(scores)
    mistakes = cells[margins > 0]
    tags = np.intersect1d(mistakes["tag"], np.flatnonzero(np.isfinite(scores.ap)))
    pictures = []
    for tag in tags[scores.ap[tags].argsort(kind="stable")][:_WORST_TAGS]:
        name = val.labels.tags[tag]
        caption = f"{name}: AP {100 * scores.ap[tag]:.1f}, {scores.positives[tag]} labelled"
        strip = Image.new("RGB", (2 * PER_TAG * _TILE, _TILE), "white")
        left = 0
        for label, kind, colour in ((False, "false positives", "red"), (True, "misses", "blue")):
            rows = mistakes[(mistakes["tag"] == tag) & (mistakes["label"] == label)][:PER_TAG]
            named = [f"{val.paths[row['image']].name} {expit(row['logit']):.2f}" for row in rows]
            caption += f"\n{kind} ({colour}): {', '.join(named) or 'none'}"
            for index in rows["image"].tolist():
                image = to_image(val.load(index, np.random.default_rng(index))["image"])
                tile = ImageOps.pad(image, (_TILE - 12, _TILE - 12), color="white")
                strip.paste(ImageOps.expand(tile, 3, colour), (left + 3, 3))
                left += _TILE
        pictures.append(Picture(strip, caption))
    return pictures


def tagged_image(sample: Batch, predicted: dict[str, float], labels: Labels) -> Picture:
    """A validation image with its predicted and its true tags."""
    scored = [f"{tag} {probability:.2f}" for tag, probability in predicted.items()]
    true = [labels.tags[tag] for tag in labels[sample["index"]]]
    caption = labels.paths[sample["index"]].name
    caption += f"\npredicted: {some(scored, 30)}\ntrue: {some(true, 30)}"
    return Picture(ImageOps.contain(to_image(sample["image"]), (192, 192)), caption)
