"""Predictions for the scored stimuli from fits that never saw them, with or without --folds."""

from argparse import Namespace
from dataclasses import replace
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from common import log
from common.errors import refuse_if
from common.methods.neural.checks import responds_with
from common.methods.neural.data import Subject
from common.methods.neural.report import Responses, score_voxels
from common.methods.neural.ridge import fit_voxels
from common.methods.neural.rows import Split, some_columns

_FEW_STIMULI = 50  # a smaller study is quick enough to fit so often that its mean r has a test too
_REFITS = 199
_NULL_COLUMNS = 5000  # shuffled voxels in one fit


class _FoldPredictions:
    """Stands for a tensor [stimuli, voxels]. It computes the columns that are asked for, since
    the whole would take as much memory as the responses."""

    def __init__(
        self, tower: Any, features: Tensor, split: Split, usable: Tensor, args: Namespace
    ) -> None:
        assert split.folds is not None
        self.features = features
        self.usable = usable
        self.fits = []  # each fold's rows, their features, and the fit to the others
        for fold in np.unique(split.folds):
            inside = split.folds == fold
            others = split.apart_from(inside)
            refuse_if(not others.any(), "--folds: the gaps leave nothing to fit on. Take more.")
            fit, _ = fit_voxels(tower, features, split, args, others)
            rows = torch.from_numpy(np.flatnonzero(inside)).to(features.device)
            self.fits.append((rows, features[rows], fit))

    def __getitem__(self, index: Any) -> Tensor:
        rows, voxels = index
        usable = self.usable[voxels]
        predicted = self.features.new_empty(len(self.features), len(usable))
        for inside, features, fit in self.fits:
            predicted.index_copy_(
                0, inside, F.linear(features, fit.weight[voxels], fit.bias[voxels])
            )
        predicted[:, ~usable] = torch.nan
        return predicted[rows]


def cross_validate(model: Any, subject: Subject, features: Tensor, args: Namespace) -> None:
    """If the subject has folds, fit ridge regression without each, its penalties included."""
    split = subject.val.readable(features)
    if split.folds is None:
        return
    features = features[split.images].to(model.usable.device)
    _check_linear(model, subject.name, features[:4])
    usable = model.usable[model.columns[subject.name]]
    log.info(f"{subject.name}: fitting {len(set(split.folds))} folds")
    subject.cross_validated = _FoldPredictions(model.tower, features, split, usable, args)
    subject.null_r = _refitted_null(model.tower, features, split, args)


def _refitted_null(tower: Any, features: Tensor, split: Split, args: Namespace) -> np.ndarray:
    """[refits, voxels], the r of the whole procedure when the responses are `shuffled`."""
    voxels = some_columns(split.responses)
    size = np.clip(20 * split.usable().sum(), 2000, _NULL_COLUMNS)  # 20 resolve p = 0.05 / voxels
    refits = _REFITS if len(features) < _FEW_STIMULI else size // len(voxels)
    responses = split.responses[:, voxels]

    rng = np.random.default_rng(0)
    runs = split.groups if split.is_centred else None
    together = _NULL_COLUMNS // len(voxels)  # side by side, they share each fold's decomposition
    null = []
    for done in range(0, refits, together):
        copies = min(together, refits - done)
        shuffled = np.hstack([responses[split.shuffled(rng, runs)] for _ in range(copies)])
        usable = features.new_ones(shuffled.shape[1], dtype=torch.bool)
        noise = replace(split, responses=shuffled)
        predicted = _FoldPredictions(tower, features, noise, usable, args)
        null.append(score_voxels(predicted, torch.from_numpy(shuffled), None, split.strata)["r"])
    return np.concatenate(null).reshape(refits, len(voxels))


def null_of_mean_r(subjects: list[Subject]) -> np.ndarray | None:
    """The mean r over all voxels in each shuffled refit, if every subject has enough of those."""
    means = []
    for subject in subjects:
        if subject.null_r is None or len(subject.null_r) < _REFITS:
            return None
        means.append(subject.null_r[:_REFITS].mean(1))
    return np.average(means, axis=0, weights=[each.val.usable().sum() for each in subjects])


def _check_linear(model: Any, subject: str, features: Tensor) -> None:
    """The folds' fits stand in for the model, which an edit may have made another."""
    linear = model.linear(features).detach()[:, model.columns[subject]]
    problem = "--folds scores the linear layer alone, but Encoder.forward computes something else"
    refuse_if(not responds_with(model, subject, features, linear), problem)


def held_out(model: Any, subject: Subject, features: Tensor) -> Responses:
    """[stimuli, voxels], for the readable rows of the scored set. With folds, call
    `cross_validate` first: the model itself has been fitted on those stimuli."""
    if subject.cross_validated is not None:
        return subject.cross_validated
    return model.respond(subject.name, features[subject.val.readable(features).images])
