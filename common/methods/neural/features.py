"""--features: the user's own matrix in place of a backbone."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from common.data.fingerprints import digest
from common.errors import UserError, refuse_if
from common.methods.neural.data import Study
from common.methods.neural.model import Tower


class FeatureScaler(Tower):
    """The tower of a model without images: given features [B, D] -> [B, D].

    It centres them and divides all by one number, so that rows are about as long as a backbone's,
    which the default penalties and learning rate expect. As built, it changes nothing.
    """

    def __init__(self, width: int) -> None:
        nn.Module.__init__(self)  # there is no backbone to build
        self.width = width
        self.embedding_width = width
        self.spec = {"name": None, "is_given": True, "width": width}
        self.register_buffer("mean", torch.zeros(width))
        self.register_buffer("std", torch.ones(()))

    def forward(self, images: Tensor) -> Tensor:
        """Its input is features, under the name that a `Tower` has for it."""
        if images.ndim != 2 or images.shape[1] != self.width:
            shape = tuple(images.shape)
            raise UserError(f"the model takes (stimuli, {self.width}) features, not {shape}")
        return (images - self.mean.to(images.device)) / self.std.to(images.device)

    def fingerprint(self) -> str:
        return digest([self.spec])

    def unscaled(self, weight: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
        """A read-out of the scaled features -> the same one of the user's."""
        weight = weight / self.std
        return weight, bias - weight @ self.mean


def scaler_for(study: Study) -> FeatureScaler:
    """Its centre and scale are those of the training stimuli."""
    assert study.features is not None
    shown = np.unique(np.concatenate([subject.train.images for subject in study.subjects]))
    variance, mean = torch.var_mean(study.features[shown], dim=0, correction=0)
    refuse_if(not variance.any(), "--features: all training stimuli have the same features")
    scaler = FeatureScaler(len(mean))
    scaler.mean = mean
    scaler.std = variance.double().sum().sqrt().float()
    return scaler


def check_given(tower: Tower, study: Study) -> None:
    """A model of --features needs them, and no other takes any."""
    if isinstance(tower, FeatureScaler):
        refuse_if(study.features is None, "the model was fitted on --features: give --val_features")
    else:
        refuse_if(study.features is not None, "--val_features is for a model fitted on --features")


def as_features(rows: Iterable[Any]) -> Tensor:
    """A program's matrix or list of rows."""
    try:
        values = rows if isinstance(rows, Tensor) else np.array(list(rows), np.float32)
    except (TypeError, ValueError) as error:
        raise UserError(f"the model takes rows of features, and no images ({error})") from error
    return torch.as_tensor(values).float()
