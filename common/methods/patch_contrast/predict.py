"""Prediction and export. `restore` is the script's function that loads --checkpoint."""

from argparse import Namespace
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import torch

from common import distributed, log
from common.cli import Parser
from common.data.arrays import write_rows
from common.data.files import output_file
from common.data.fingerprints import of_inputs
from common.data.outputs import claim
from common.data.tables import write_csv
from common.job import Job
from common.loader import Batch, EvalLoader
from common.methods.patch_contrast import recognise
from common.methods.patch_contrast.data import Photos, SingleViews, read_photos
from common.methods.patch_contrast.model import ViT, description_path, save_backbone
from common.precision import evaluating
from common.resume import stored_args


def add_output_flags(parser: Parser) -> None:
    add = parser.group("prediction", kind="action", modes=["eval", "predict", "export"])
    add("--branch", "online", "which branch's backbone to use", choices=["online", "momentum"])
    add = parser.group("prediction", kind="action", modes=["predict"])
    add("--features", "image", "write one vector per image or patch", choices=["image", "patch"])


def write_features(args: Namespace, restore: Callable[[Namespace], ViT]) -> None:
    """Write features.npy, and features.paths.csv with the image of each row."""
    output = output_file(args.output, "features.npy", is_ours=recognise.is_features)
    table = output.with_suffix(".paths.csv")
    claim([table], is_ours=lambda _: recognise.is_features(output))

    photos = read_photos(args.input, "--input")
    backbone = restore(args)
    by_patch = args.features == "patch"
    grid = args.image_size // backbone.patch_size
    loader = EvalLoader(SingleViews(photos, args.image_size, whole=by_patch), args)

    def compute(batch: Batch) -> list[dict[str, np.ndarray]]:
        with evaluating(backbone, args):
            tokens = backbone(batch["image"]).float()  # [B, N, D]
        features = tokens.unflatten(1, (grid, grid)) if by_patch else tokens.mean(1)
        return [{"features": row} for row in features.cpu().numpy()]

    identity = [backbone.fingerprint(), of_inputs(photos.paths, args.input)]
    with Job(output, args, identity) as job:
        for _ in job.run(loader, compute):
            pass  # the job keeps each row on the disk
        if distributed.is_main():
            _join_rows(job, photos, output, table)


def _join_rows(job: Job, photos: Photos, output: Path, table: Path) -> None:
    indices: list[int] = []  # of the images that could be read

    def batches() -> Iterator[torch.Tensor]:
        for row in job.rows():
            indices.append(row["index"])
            yield torch.from_numpy(row["features"])[None]

    shape = write_rows(output, batches())
    write_csv(table, ["path"], ([str(photos.paths[index])] for index in indices))
    log.info(f"wrote {output}, of shape {shape}, and {table}")


def write_backbone(args: Namespace, restore: Callable[[Namespace], ViT]) -> None:
    """Write the backbone under timm's keys, and its architecture beside it."""
    plain = [".pth", ".pt"]  # these have no header to carry our mark
    is_ours = recognise.is_state_dict if Path(args.output).suffix.lower() in plain else None
    output = output_file(args.output, "backbone.safetensors", also=plain, is_ours=is_ours)
    claim([description_path(output)], is_ours=recognise.is_description)

    description = save_backbone(restore(args), output, stored_args(args))
    log.info(f"wrote {output} and {description}")
