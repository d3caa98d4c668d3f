"""Prediction and export. `restore` is the script's function that loads --checkpoint."""

from argparse import Namespace
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch

from common import distributed, log
from common.cli import Parser
from common.data import splits
from common.data.arrays import write_rows
from common.data.files import PathList, output_file
from common.data.fingerprints import of_inputs
from common.data.images import list_images
from common.data.outputs import claim
from common.data.tables import write_csv
from common.errors import refuse_if
from common.job import Job
from common.loader import Batch, EvalLoader
from common.methods.patch_contrast.data import SingleViews
from common.methods.patch_contrast.model import ViT, description_path, save_backbone
from common.precision import evaluating
from common.predictor import Predictor
from common.resume import stored_args


def add_output_flags(parser: Parser) -> None:
    add = parser.group("prediction", kind="action", modes=["eval", "predict", "export"])
    add("--branch", "online", "which branch's backbone to use", choices=["online", "momentum"])
    add = parser.group("prediction", kind="action", modes=["predict"])
    add("--features", "image", "write one vector per image or patch", choices=["image", "patch"])


class FeaturePredictor(Predictor):
    """What the script's `load` returns. `model` is the backbone."""

    model: ViT

    def predict(
        self,
        inputs: Iterable[Any],
        *,
        features: str = "image",
        image_size: int | None = None,
        batch_size: int | None = None,
    ) -> list[np.ndarray]:
        """An array for each path or image. With features="image" it is the mean token of a centre
        crop, [width]; with "patch", the tokens of the whole image, [rows, columns, width]."""
        side = self.args.image_size if image_size is None else image_size
        batch_size = self.args.batch_size if batch_size is None else batch_size
        patch = self.model.patch_size
        refuse_if(features not in ("image", "patch"), f"features is image or patch, not {features}")
        for name, value in (("image_size", side), ("batch_size", batch_size)):
            is_valid = isinstance(value, int | np.integer) and value > 0
            refuse_if(not is_valid, f"{name} must be a whole number above 0, not {value!r}")
        refuse_if(side % patch, f"image_size must be a multiple of the patch size, {patch}")

        by_patch = features == "patch"
        views = SingleViews(self.listed(inputs), side, whole=by_patch)
        rows: list[np.ndarray] = []
        with self.running():
            for batch in self.batches(views, batch_size):
                rows.extend(_features(self.model, batch["image"], by_patch))
        return rows


def _features(backbone: ViT, images: torch.Tensor, by_patch: bool) -> np.ndarray:
    tokens = backbone(images).float()  # [B, N, D]
    grid = images.shape[2] // backbone.patch_size
    features = tokens.unflatten(1, (grid, grid)) if by_patch else tokens.mean(1)
    return features.cpu().numpy()


def write_features(args: Namespace, restore: Callable[[Namespace], ViT]) -> None:
    """Write features.npy, and features.paths.csv with the image of each row."""
    output = output_file(args.output, "features.npy")
    table = output.with_suffix(".paths.csv")
    claim([table])

    paths = PathList(list_images(args.input, "--input"))
    backbone = restore(args)
    by_patch = args.features == "patch"
    loader = EvalLoader(SingleViews(paths, args.image_size, whole=by_patch), args)

    def compute(batch: Batch) -> list[dict[str, np.ndarray]]:
        with evaluating(backbone, args):
            return [{"features": row} for row in _features(backbone, batch["image"], by_patch)]

    identity = [backbone.fingerprint(), of_inputs(paths, args.input)]
    with Job(output, args, identity) as job:
        for _ in job.run(loader, compute):
            pass  # the job keeps each row on the disk
        if distributed.is_main():
            _join_rows(job, paths, output, table)


def _join_rows(job: Job, paths: PathList, output: Path, table: Path) -> None:
    indices: list[int] = []  # of the images that could be read

    def batches() -> Iterator[torch.Tensor]:
        for row in job.rows():
            indices.append(row["index"])
            yield torch.from_numpy(row["features"])[None]

    shape = write_rows(output, batches())
    write_csv(table, ["path"], ([str(paths[index])] for index in indices))
    log.info(f"wrote {output}, of shape {shape}, and {table}")


def write_backbone(args: Namespace, restore: Callable[[Namespace], ViT]) -> None:
    """Write the backbone under timm's keys, and its architecture beside it."""
    output = output_file(args.output, "backbone.safetensors", also=[".pth", ".pt"])
    claim([description_path(output)])

    seen = splits.seen_by(args.checkpoint)
    description = save_backbone(restore(args), output, args=stored_args(args), seen=seen)
    log.info(f"wrote {output} and {description}")
