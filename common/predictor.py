"""A trained model in a user's own program: what each script's `load` builds on."""

import os
from argparse import Namespace
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import nn

from common import distributed, log, machine
from common.errors import refuse_if
from common.loader import Batch, Dataset, as_batch, cut, fixed_sample
from common.precision import evaluating


def argv(path: str | Path) -> list[str]:
    """The flags of `--mode predict` with `path`. A `Predictor` uses no --input or --output."""
    return ["--mode=predict", f"--checkpoint={path}", "--input=.", "--output=."]


@contextmanager
def on_device(device: str | torch.device | None) -> Iterator[None]:
    """Compute on `device`, by default a GPU if there is one. The caller's random state and standard
    output are left alone."""
    device = torch.device(device or ("cuda" if torch.cuda.device_count() else "cpu"))
    if device.type == "cuda":
        machine.check_gpu(device)
    before = distributed.device(), log.keep_stdout_clean
    distributed.set_device(device)
    log.keep_stdout_clean = True
    try:
        with torch.random.fork_rng(devices=[]), torch.inference_mode(False):
            yield
    finally:
        distributed.set_device(before[0])
        log.keep_stdout_clean = before[1]


class Predictor:
    """`model` is the network. A method adds `predict(inputs, **options)`: one result each."""

    def __init__(self, model: nn.Module, args: Namespace) -> None:
        self.model = model.eval()
        self.args = args

    @contextmanager
    def running(self) -> Iterator[None]:
        """Evaluation at the precision of `--mode predict`, on whichever device has the model."""
        with on_device(next(self.model.parameters()).device), evaluating(self.model, self.args):
            yield

    def batches(
        self, dataset: Dataset, size: int, buckets: Iterable[np.ndarray] | None = None
    ) -> Iterator[Batch]:
        """Loaded in this process, for use inside `running`. An unreadable file is an error."""
        for indices in cut(dataset, size, buckets):
            samples = [fixed_sample(dataset, index) for index in indices]
            yield as_batch(samples) | {"index": torch.tensor(indices)}

    @staticmethod
    def listed(inputs: Iterable[Any]) -> list[Any]:
        refuse_if(is_one_input(inputs), "predict takes a list, as in predict([one_input])")
        return list(inputs)


def is_one_input(value: object) -> bool:
    """As a list, a path or a prompt would be read letter by letter, and an image row by row."""
    is_image = isinstance(value, np.ndarray | torch.Tensor) and value.ndim in (2, 3)
    return is_image or isinstance(value, str | os.PathLike | Image.Image)
