"""A backbone's features, in a file or in a user's program, and its export."""

import json
from argparse import Namespace
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import torch

from common import checkpoint, distributed, log
from common.data import files, fingerprints, images, outputs, tables
from common.errors import refuse_if
from common.job import Job
from common.loader import Batch, EvalLoader
from common.methods.patch_contrast.data import SingleViews
from common.methods.patch_contrast.model import ABOUT_SUFFIX, ViT, tokens_of
from common.predictor import Predictor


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
        refuse_if(side < 1 or side % patch, f"image_size must be a multiple of {patch}")
        refuse_if(batch_size < 1, "batch_size must be above 0")

        by_patch = features == "patch"
        photos = self.listed(inputs)
        views = SingleViews(photos, side, images.find_white(photos, self.args.white), by_patch)
        with self.running():
            batches = self.batches(views, batch_size)
            return [row for x in batches for row in _features(self.model, x, by_patch, self.args)]


def _features(backbone: ViT, batch: Batch, by_patch: bool, args: Namespace) -> np.ndarray:
    tokens = tokens_of(backbone, batch["image"], args)  # [B, N, D]
    grid = batch["image"].shape[2] // backbone.patch_size
    features = tokens.unflatten(1, (grid, grid)) if by_patch else tokens.mean(1)
    return features.cpu().numpy()


def write_features(backbone: ViT, args: Namespace) -> None:
    """Write features.npy, and features.paths.csv with the image of each row."""
    output = files.output_file(args.output, "features.npy")
    table = output.with_suffix(".paths.csv")
    outputs.claim([table])
    paths = files.PathList(images.list_images(args.input, "--input"))
    by_patch = args.features == "patch"
    views = SingleViews(paths, args.image_size, images.find_white(paths, args.white), by_patch)

    def compute(batch: Batch) -> list[dict[str, np.ndarray]]:
        return [{"features": row} for row in _features(backbone, batch, by_patch, args)]

    model = [fingerprints.of_weights(backbone), backbone.about(), backbone.is_published]
    with Job(output, args, [*model, fingerprints.of_inputs(paths, args.input)]) as job:
        for _ in job.run(EvalLoader(views, args), compute):
            pass  # the job keeps each row on the disk
        if distributed.is_main():
            rows = (torch.from_numpy(row["features"])[None] for row in job.rows())
            with files.together():
                shape = files.write_rows(output, rows)
                tables.write_csv(table, ["path"], ([paths.text(x["index"])] for x in job.rows()))
            log.info(f"wrote {output}, of shape {shape}, and {table}")


def write_backbone(backbone: ViT, output: str | Path, **fields: Any) -> None:
    """Write timm's keys, and the architecture beside them. Only safetensors can hold `fields`."""
    path = files.output_file(output, "backbone.safetensors", also=[".pth", ".pt"])
    beside = {path.with_suffix(ABOUT_SUFFIX): backbone.about()}
    if path.name == "backbone.safetensors":  # a folder has room for one config.json
        beside[path.with_name("config.json")] = _timm_config(backbone.about())
    outputs.claim(beside)
    with files.together():
        if path.suffix.lower() == ".safetensors":
            checkpoint.save_safetensors(path, backbone.exported(), about=backbone.about(), **fields)
        else:
            checkpoint.save(path, backbone.exported())
        for file, content in beside.items():
            files.write_text(file, json.dumps(content, indent=2) + "\n")
    log.info(f"wrote {path}, with {' and '.join(file.name for file in beside)}")


def _timm_config(about: dict[str, Any]) -> dict[str, Any]:
    """For timm's "local-dir:". The options replace all sizes of the model that it names."""
    options = about["architecture"] | {"dynamic_img_size": True, "dynamic_img_pad": True}
    options |= {"global_pool": "avg", "fc_norm": False}  # no loss trains the class token
    shape = [3, options["img_size"], options["img_size"]]
    config = {"input_size": shape, "mean": about["mean"], "std": about["std"], "num_classes": 0}
    return {"architecture": "vit_base_patch16_224", "model_args": options, "pretrained_cfg": config}
