"""One subject's folder of scores: the tables with their statistics, and the maps."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from common import log
from common.data.outputs import adopt, claim
from common.errors import some
from common.methods.neural.comparison import PAIRED_FILE, write_paired
from common.methods.neural.data import Study, Subject
from common.methods.neural.folds import held_out
from common.methods.neural.layouts import Recording
from common.methods.neural.report import SCORE_FILES, Scores, write_scores
from common.methods.neural.significance import assess
from common.methods.neural.spaces import write_map

_MAPPED = ("r", "r2", "score", "ceiling", "r_low", "r_high", "p", "q")
_FILES = [*SCORE_FILES, PAIRED_FILE]
RUN_FILES = [f"scores/subj[0-9]*/{name}" for name in [*_FILES, *(f"{x}.*" for x in _MAPPED)]]


def claim_results(
    parent: str | Path, subjects: Iterable[Subject | Recording], is_run: bool = False
) -> None:
    """Before the work, refuse a folder in which `write_results` would replace a user's file.
    In a run folder, `Run` has seen to that."""
    for subject in subjects:
        maps = [name + subject.space.suffix for name in _MAPPED] if subject.space else []
        paths = [Path(parent, subject.name, name) for name in [*_FILES, *maps]]
        (adopt if is_run else claim)(paths)


def write_results(
    parent: Path,
    model: Any,
    study: Study,
    subject: Subject,
    features: Tensor,
    scores: Scores,
) -> None:
    """Fill the subject's folder in `parent`, from the `scores` that the model has there."""
    folder = parent / subject.name
    regions = subject.regions
    val = subject.val.readable(features)
    ids = np.array(study.ids)[val.images]
    order = np.argsort(ids, kind="stable")
    groups = {"all": range(len(scores["r"]))} | {f"region {x}": regions[x] for x in regions}
    predicted = held_out(model, subject, features)
    uncertainty = assess(predicted, val, scores["r"], groups, order, subject.null_r)

    if subject.estimated_ceiling is not None:
        scores = scores | {"ceiling": subject.estimated_ceiling}
    scores = scores | uncertainty.voxels
    space = subject.space
    places = space.places() if space else None
    write_scores(folder, scores, regions, uncertainty.resampled_r, places)
    write_paired(folder, val, ids, order, scores["r"], groups, uncertainty)
    old_maps = {path.name for name in _MAPPED for path in folder.glob(f"{name}.*")}
    for name in scores:
        if space and name in _MAPPED:
            write_map(folder / name, scores[name], space)
            old_maps.discard(name + space.suffix)
    if old_maps:
        log.warn_once("old maps", f"not from this evaluation: {some(sorted(old_maps))} in {folder}")
