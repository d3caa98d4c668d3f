"""Predictions for the scored stimuli from fits that never saw them, with or without --folds."""

from argparse import Namespace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from common import log
from common.errors import refuse_if
from common.methods.neural.data import Subject
from common.methods.neural.report import Responses
from common.methods.neural.ridge import fit_voxels


class _FoldPredictions:
    """Stands for a tensor [stimuli, voxels]. It computes the columns that are asked for, since
    the whole would take as much memory as the responses."""

    def __init__(self, features: Tensor, folds: Tensor, usable: Tensor) -> None:
        self.features = features
        self.folds = folds
        self.usable = usable
        self.fits: dict[int, tuple[Tensor, Tensor]] = {}  # each fold's weight and bias

    def __getitem__(self, index: Any) -> Tensor:
        rows, voxels = index
        usable = self.usable[voxels]
        predicted = self.features.new_empty(len(self.folds), len(usable))
        for fold, (weight, bias) in self.fits.items():
            inside = self.folds == fold
            predicted[inside] = F.linear(self.features[inside], weight[voxels], bias[voxels])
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
    predictions = _FoldPredictions(
        features, torch.from_numpy(split.folds).to(usable.device), usable
    )
    for fold in sorted(set(split.folds.tolist())):
        log.info(f"{subject.name}: fold {fold + 1} of {args.folds}")
        fit, _ = fit_voxels(model.tower, features, split, args, split.folds != fold)
        predictions.fits[fold] = (fit.weight, fit.bias)
    subject.cross_validated = predictions


def _check_linear(model: Any, subject: str, features: Tensor) -> None:
    """The folds' fits stand in for the model, which an edit may have made another."""
    linear = model.linear(features).detach()[:, model.columns[subject]]
    error = (model.respond(subject, features) - linear).nan_to_num().abs().max()
    problem = "--folds scores the linear layer alone, but Encoder.forward computes something else"
    refuse_if(error > 0.01 * linear.nan_to_num().abs().max(), problem)  # TF32 rounds at 0.001


def held_out(model: Any, subject: Subject, features: Tensor) -> Responses:
    """[stimuli, voxels], for the readable rows of the scored set. With folds, call
    `cross_validate` first: the model itself has been fitted on those stimuli."""
    if subject.cross_validated is not None:
        return subject.cross_validated
    return model.respond(subject.name, features[subject.val.readable(features).images])
