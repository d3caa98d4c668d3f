"""Prediction and export. `restore` is the script's function that loads --checkpoint."""

from argparse import Namespace
from collections.abc import Callable, Iterator

from torch import Tensor

from common import log
from common.cli import Parser
from common.data.arrays import write_rows
from common.data.files import output_file
from common.data.tables import write_csv
from common.loader import EvalLoader
from common.methods.patch_contrast.data import SingleViews, read_photos
from common.methods.patch_contrast.model import ViT, save_backbone
from common.precision import evaluating
from common.resume import stored_args


def add_output_flags(parser: Parser) -> None:
    add = parser.group("prediction", kind="action", modes=["eval", "predict", "export"])
    add("--branch", "online", "which branch's backbone to use", choices=["online", "momentum"])
    add = parser.group("prediction", kind="action", modes=["predict"])
    add("--features", "image", "write one vector per image or patch", choices=["image", "patch"])


def write_features(args: Namespace, restore: Callable[[Namespace], ViT]) -> None:
    """Write features.npy, and features.paths.csv with the image of each row."""
    photos = read_photos(args.input, "--input")
    output = output_file(args.output, "features.npy")
    backbone = restore(args)
    by_patch = args.features == "patch"
    grid = args.image_size // backbone.patch_size
    paths: list[list[str]] = []  # of the images that could be read

    def batches() -> Iterator[Tensor]:
        for batch in EvalLoader(SingleViews(photos, args.image_size, whole=by_patch), args):
            paths.extend([str(photos.paths[index])] for index in batch["index"].tolist())
            tokens = backbone(batch["image"]).float()  # [B, N, D]
            yield tokens.unflatten(1, (grid, grid)) if by_patch else tokens.mean(1)

    with evaluating(backbone, args):
        shape = write_rows(output, batches())
    write_csv(output.with_suffix(".paths.csv"), ["path"], paths)
    log.info(f"wrote {output}, of shape {shape}, and {output.with_suffix('.paths.csv')}")


def write_backbone(args: Namespace, restore: Callable[[Namespace], ViT]) -> None:
    """Write the backbone under timm's keys, and its architecture beside it."""
    output = output_file(args.output, "backbone.safetensors", also=[".pth", ".pt"])
    description = save_backbone(restore(args), output, stored_args(args))
    log.info(f"wrote {output} and {description}")
