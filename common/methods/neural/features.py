"""Where features come from: a tower by way of the cache, or the user's matrix in --features."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from common import precision
from common.cache import cache_folder
from common.data.fingerprints import digest
from common.errors import UserError, refuse_if
from common.loader import Batch, EvalLoader
from common.methods.neural.data import Study
from common.methods.neural.model import Tower
from common.row_cache import RowCache

# These either leave features alone, or are in the key already. Any that a copy adds might not.
_STOCK_FLAGS = """
    mode preset config out_dir resume stop_after checkpoint input output epochs
    gradient_accumulation_steps batch_size seed nproc device workers precision compile
    shard_optimizer profile log_every eval_every save_every keep wandb max_bad_share images
    responses stimulus_ids val_images val_responses val_stimulus_ids val_share regions
    noise_ceiling algonauts subject_id neural_activity_path image_path double_mask_path
    volume_functional_path early_visual_path backbone pretrained quick_gelu image_size layers
    grid cache_dir solver lr_init lr_decay weight_decay gain shift noise zscore alphas cv bank
    voxels top logit_scale save_loc exp_name _flags method demo given
    resume_from global_batch features val_features mask folds against scores bank_tags
    sidecar_suffix tag_separator path_column tag_column min_confidence row_order groups group_by
    allow_overlap
""".split()


def cached(
    compute: Callable[[Batch], Tensor],
    width: int,
    tower: Tower,
    loader: EvalLoader,
    keys: Iterable[object],
) -> RowCache:
    """What `compute` makes of each of `loader`'s images, whose content `keys` stand for."""
    args = loader.args
    added = sorted(item for item in vars(args).items() if item[0] not in _STOCK_FLAGS)
    identity = [tower.fingerprint(), args.image_size, precision.chosen(args), added, *keys]
    folder = cache_folder("features", args.cache_dir)
    makers = [compute, loader.dataset.load]
    rows = RowCache(folder, np.dtype((np.float32, width)), identity, makers)
    rows.fill(loader, lambda batch: compute(batch).float())
    return rows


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
