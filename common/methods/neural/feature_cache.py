"""What the cache of rows needs to know of a tower's features."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from torch import Tensor

from common import precision
from common.cache import cache_folder
from common.loader import Batch, EvalLoader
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
    tower: Any,
    loader: EvalLoader,
    keys: Iterable[object],
) -> RowCache:
    """What `compute` makes of each of `loader`'s images, whose content `keys` stand for."""
    args = loader.args
    added = sorted(item for item in vars(args).items() if item[0] not in _STOCK_FLAGS)
    identity = [tower.fingerprint(), args.image_size, precision._resolve(args), added, *keys]
    folder = cache_folder("features", args.cache_dir)
    makers = [compute, loader.dataset.load]
    rows = RowCache(folder, np.dtype((np.float32, width)), identity, makers)
    rows.fill(loader, lambda batch: compute(batch).float())
    return rows
