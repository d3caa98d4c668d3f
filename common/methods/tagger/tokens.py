"""A frozen backbone's tokens, computed once for each image and kept on disk."""

from argparse import Namespace
from typing import Any

import numpy as np
import torch

from common import cache, precision, row_cache
from common.data import fingerprints
from common.errors import Unreadable
from common.loader import EvalLoader

_MOST_BYTES = 16e9  # for the training set


def can_be_kept(samples: Any, model: Any, args: Namespace) -> bool:
    """Whether all epochs would compute the same tokens, of one shape, and they have room."""
    is_trained = any(parameter.requires_grad for parameter in model.backbone.parameters())
    has_two = args.ckpt  # whose EMA brings a backbone of its own
    if is_trained or has_two or args.augment != "none" or args.arb:
        return False
    return len(samples) * _row_type(model, args.image_size, np.float16).itemsize <= _MOST_BYTES


class Tokens:
    """Reads like the script's `samples`, but gives "tokens" in place of the "image". All ranks
    create it. Scored sets take float32, so that --mode eval repeats their figures."""

    def __init__(self, samples: Any, model: Any, args: Namespace, dtype: type = np.float32) -> None:
        self.labels = samples.labels
        weights, side = fingerprints.of_weights(model.backbone), args.image_size
        backbone = [weights, model.backbone.spec, model.mean.tolist(), model.std.tolist()]
        made_in = precision.chosen_for(model, args)
        identity = [self.labels.hashes, backbone, side, made_in, samples.white]
        folder, row = cache.cache_folder("features", args.cache_dir), _row_type(model, side, dtype)
        self.rows = row_cache.RowCache(folder, row, identity, [type(model)])
        with precision.evaluating(model, args):
            loader = EvalLoader(samples, args, batch_size=8)  # small batches are faster on a CPU
            self.rows.fill(loader, lambda batch: model.tokens(batch["image"]).float())
        self.unreadable = loader.unreadable

    def __len__(self) -> int:
        return len(self.rows)

    def load(self, index: int, rng: np.random.Generator) -> dict[str, Any]:
        if not self.rows.has_row[index]:
            path = str(self.labels.paths[index])
            raise Unreadable(path, self.unreadable[path])
        return {"tokens": torch.tensor(self.rows[index]), "tags": self.labels.multi_hot(index)}


def _row_type(model: Any, side: int, dtype: type) -> np.dtype:
    (tokens,) = model.tokens(torch.zeros(1, 3, side, side, device=model.mean.device))
    return np.dtype((dtype, tokens.shape))
