"""Tagging images with the script's model, and exporting it."""

import json
import os
import sys
from argparse import Namespace
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from common import checkpoint, distributed, log
from common.data import fingerprints
from common.data.files import PathList, cache_folder, write_atomically, write_text
from common.data.outputs import check_writable
from common.errors import UserError
from common.job import Job
from common.loader import Batch, EvalLoader
from common.methods.tagger.claims import claim_export, claim_predictions
from common.methods.tagger.onnx_export import export_onnx
from common.methods.tagger.sidecars import Sidecars
from common.methods.tagger.tag_cells import with_spaces
from common.precision import evaluating
from common.resume import stored_args

_Row = dict[str, Any]  # an image's "path" and "tags". The loader adds its "index".


def chosen_tags(
    probabilities: Tensor, thresholds: Tensor | float, tags: list[str]
) -> dict[str, float]:
    """The tags that reach their threshold, the most probable first."""
    chosen = (probabilities >= thresholds).nonzero().flatten().tolist()
    scores = {tags[index]: round(float(probabilities[index]), 4) for index in chosen}
    return dict(sorted(scores.items(), key=lambda item: -item[1]))


def tag_images(
    model: nn.Module,
    about: dict[str, Any],
    images: Any,
    args: Namespace,
    outputs: list[Path] | None = None,
) -> None:
    """Print the tags of `images`, the script's Samples, and write --output and --sidecars.

    `outputs` is the result of `claim_predictions`, if the script has called that already.
    """
    paths = images.paths
    if outputs is None:
        outputs = claim_predictions(paths, args)
    thresholds = _thresholds(about, args)
    tags = about["tags"]
    if args.spaces:
        tags = [with_spaces(tag) for tag in tags]

    def compute(batch: Batch) -> list[_Row]:
        probabilities = model(batch["image"]).sigmoid().cpu()  # [B, tags]
        pairs = zip(batch["index"].tolist(), probabilities, strict=True)
        return [
            {"path": str(paths[index]), "tags": chosen_tags(row, thresholds, tags)}
            for index, row in pairs
        ]

    loader = EvalLoader(images, args, buckets=images.buckets)
    job_path = outputs[0] if outputs else _path_in_cache(paths, args)
    with evaluating(model, args):
        if job_path is None:
            _tag_without_job(loader, compute, paths, args)
            return
        inputs = fingerprints.of_inputs(paths, args.input)
        identity = [fingerprints.of_weights(model), about, inputs]
        with Job(job_path, args, identity, is_cache=not outputs) as job:
            if args.sidecars:
                _restore_sidecars(job.rows(), paths, args)
            _deliver(job.run(loader, compute), paths, args)
            if outputs and distributed.is_main():
                _write_rows(outputs[0], job.rows(), paths)


def _thresholds(about: dict[str, Any], args: Namespace) -> Tensor | float:
    if args.per_tag:
        if "thresholds" not in about or args.threshold is not None:
            raise UserError("--per_tag needs an evaluated checkpoint, and no --threshold")
        return torch.tensor(about["thresholds"])
    # A published file, or a run that has had no evaluation, has no fitted threshold.
    return about.get("threshold", 0.75) if args.threshold is None else args.threshold


def _path_in_cache(paths: PathList, args: Namespace) -> Path | None:
    """With --sidecars alone, the finished rows must not lie among the photos."""
    path = None
    if args.sidecars and distributed.is_main():
        names = fingerprints.digest(os.path.relpath(image, args.input) for image in paths)
        path = cache_folder("sidecars") / names
        try:
            check_writable(path, "$XDG_CACHE_HOME")
        except UserError as error:
            log.warn(f"{error}. If this job is stopped, it will start again from the first image.")
            path = None
    return distributed.all_objects(path)[0]


def _restore_sidecars(rows: Iterable[_Row], paths: PathList, args: Namespace) -> None:
    """Today's input may be a copy that lacks the finished sidecars. If it is the same folder, the
    user may have corrected some since the stop, so only the missing ones are written."""
    in_copy = Sidecars(args.sidecar_suffix, args.sidecars)
    in_place = Sidecars(args.sidecar_suffix, "new")
    for row in rows:
        path = paths[row["index"]]
        sidecars = in_place if os.path.abspath(row["path"]) == os.path.abspath(path) else in_copy
        sidecars.write(path, list(row["tags"]))


def _tag_without_job(
    loader: EvalLoader, compute: Callable[[Batch], list[_Row]], paths: PathList, args: Namespace
) -> None:
    def rows_while_wanted() -> Iterable[_Row]:
        for rows in loader.map(compute):
            if distributed.is_main():
                yield from rows
            is_unread = getattr(sys.stdout, "is_unread", False)  # as after `| head`
            if not args.sidecars and distributed.all_objects(is_unread)[0]:
                return

    _deliver(rows_while_wanted(), paths, args)


def _deliver(rows: Iterable[_Row], paths: PathList, args: Namespace) -> None:
    """Print each row as it comes, and write its sidecar."""
    sidecars = Sidecars(args.sidecar_suffix, args.sidecars) if args.sidecars else None
    for row in rows:
        text = ", ".join(f"{tag} {score:.2f}" for tag, score in row["tags"].items())
        print(f"{row['path']}: {text}", flush=True)
        if sidecars:
            sidecars.write(paths[row["index"]], list(row["tags"]))
    if sidecars:
        sidecars.report()


def _write_rows(output: Path, rows: Iterable[_Row], paths: PathList) -> None:
    with write_atomically(output) as temporary, temporary.open("w") as file:
        for row in rows:
            path = paths[row["index"]]  # the input may have moved since the row was made
            file.write(json.dumps({"path": str(path), "tags": row["tags"]}) + "\n")


def export_model(
    model: Any, about: dict[str, Any], args: Namespace, paths: dict[str, Path] | None = None
) -> None:
    """Write model.safetensors, model.onnx and tags.txt into a folder, or one kind by its suffix.

    `paths` is the result of `claim_export`, if the script has called that already.
    """
    paths = paths or claim_export(args)
    tag_list = paths[".txt"]
    write_text(tag_list, "\n".join(about["tags"]) + "\n")
    if path := paths.get(".safetensors"):
        about = about | {"mean": model.mean.flatten().tolist(), "std": model.std.flatten().tolist()}
        checkpoint.save_safetensors(path, model.state_dict(), args=stored_args(args), about=about)
        log.info(f"wrote {path} and {tag_list}")
    if path := paths.get(".onnx"):
        example = torch.rand(3, 3, args.image_size, args.image_size)
        difference = export_onnx(model, example, path)
        log.info(f"wrote {path} and {tag_list}; logits are within {difference:.1g} of PyTorch's")
