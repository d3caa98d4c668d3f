"""The tables of scores and suspect labels, and the report's parts."""

from pathlib import Path
from typing import Any

import numpy as np
from PIL import ImageOps
from scipy.special import expit, logit

from common.data import files, images, outputs, tables
from common.errors import some
from common.loader import Batch, fixed_sample
from common.methods.tagger.data import Labels
from common.methods.tagger.metrics import MOST, TagScores
from common.report import Picture, Row, confusion_matrix

TABLES = ["per_tag.csv", "suspect_labels.csv"]
_LEAST_SUSPECTS = 100  # rows in the table, even if the model agrees with some of them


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
    values = np.where(np.isnan(table), "", table.astype(object))
    rows: Any = zip(labels.tags, scores.positives, *values.T, strict=True)
    tables.write_csv(paths[0], ["tag", "positives", *columns], rows)

    cells, margins = suspects(scores)
    count = np.clip(np.count_nonzero(margins > 0), _LEAST_SUSPECTS, MOST)
    rows = []
    for (image, tag, value, label), margin in zip(cells[:count].tolist(), margins, strict=False):
        numbers = np.round([expit(value), margin], 4)
        rows.append([str(labels.paths[image]), labels.tags[tag], int(label), *numbers])
    tables.write_csv(paths[1], ["image", "tag", "label", "probability", "margin"], rows)


def tag_rows(tags: list[str], scores: TagScores) -> list[Row]:
    """For each tag that has an AP, the lowest first."""
    columns = {"tag": tags, "images": scores.positives, "AP": 100 * scores.ap}
    columns |= {"precision": scores.precision, "recall": scores.recall}
    order = scores.ap.argsort(kind="stable")[: np.isfinite(scores.ap).sum()]
    return [{title: column[tag] for title, column in columns.items()} for tag in order]


def confusion(tags: list[str], scores: TagScores) -> Picture:
    true, given = scores.choices[scores.choices[:, 0] >= 0].T
    return confusion_matrix(true, given, tags)


def mistakes(val: Any, scores: TagScores) -> list[Picture]:
    """The two most confident of each kind on the six weakest tags. `val` is the script's."""
    cells, margins = suspects(scores)
    wrong = cells[(margins > 0) & (scores.ap[cells["tag"]] < 1)]
    pictures: dict[int, Picture] = {}  # by image, so that none is shown twice
    for tag in sorted(np.unique(wrong["tag"]), key=lambda tag: scores.ap[tag])[:6]:
        for label, note in ((False, "too high"), (True, "too low")):
            for image, _, value, _ in wrong[(wrong["tag"] == tag) & (wrong["label"] == label)][:2]:
                sample, given = fixed_sample(val, int(image)), {val.labels.tags[tag]: expit(value)}
                pictures.setdefault(image, tagged_image(sample, note, given, val.labels))
    return list(pictures.values())


def tagged_image(sample: Batch, note: str, given: dict[str, float], labels: Labels) -> Picture:
    """A validation image as the model saw it, with the `given` probabilities and its true tags."""
    scored = some([f"{tag} {probability:.2f}" for tag, probability in given.items()], 30)
    true = some([labels.tags[tag] for tag in np.flatnonzero(sample["tags"])], 30)
    name = labels.paths[sample["index"]].name
    caption = f"{note}: {scored or 'none'}\ntrue: {true or 'none that the model knows'}\n{name}"
    return Picture(ImageOps.contain(images.to_image(sample["image"]), (192, 192)), caption)
