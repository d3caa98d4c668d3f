"""Predictions, Algonauts submissions and exports, as files. `model` is the script's Encoder."""

from argparse import Namespace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from common import checkpoint, distributed, log
from common.data import splits
from common.data.arrays import write_rows
from common.data.files import output_file
from common.data.outputs import claim
from common.errors import UserError, refuse_if, some
from common.methods.neural.arrays import read_features
from common.methods.neural.checks import checked_read_out
from common.methods.neural.features import FeatureScaler
from common.methods.neural.layouts import HEMISPHERES, subject_name
from common.methods.neural.model import CLIP
from common.resume import stored_args
from common.row_cache import RowCache

_PIECE = 256  # images whose features and responses are in memory at once


def choose_subject(subject: str | int | None, subjects: list[str]) -> str:
    choices = ", ".join(subjects)
    if subject is None:
        refuse_if(len(subjects) > 1, f"predict needs a subject, one of {choices}")
        return subjects[0]
    name = subject_name(int(subject)) if isinstance(subject, int | np.integer) else subject
    refuse_if(name not in subjects, f"subject {subject!r} is not one of {choices}")
    return name


def write_responses(
    path: Path, model: Any, subject: str, features: RowCache, voxels: slice = slice(None)
) -> None:
    if distributed.is_main():
        pieces = (features.floats(x.tolist()) for x in torch.arange(len(features)).split(_PIECE))
        shape = write_rows(path, (model.respond(subject, piece)[:, voxels] for piece in pieces))
        log.info(f"wrote {path}, of shape {shape}")


def write_from_features(model: Any, source: str, args: Namespace) -> None:
    matrix, width = read_features(source), model.tower.width
    is_transposed = matrix.may_be_transposed and matrix.values.shape[1] != width
    values = matrix.values.T if is_transposed else matrix.values
    problem = f"--input: {matrix.source} is {matrix.values.shape}, not (stimuli, {width})"
    refuse_if(values.shape[1] != width, problem)
    pieces = model.tower(torch.tensor(values)).split(_PIECE)
    paths = output_paths(args, list(model.columns), ".npy")
    for name, path in paths.items() if distributed.is_main() else []:
        shape = write_rows(path, (model.respond(name, piece) for piece in pieces))
        log.info(f"wrote {path}, of shape {shape}, with the stimuli in the order of --input")


def submission_files(
    subjects: dict[str, Any], folders: dict[str, Path], output: str
) -> dict[str, dict[Path, slice]]:
    """For each subject in Algonauts' `folders`, a claimed file a hemisphere, and its voxels."""
    files = {}
    for name, facts in subjects.items():
        if name in folders and facts.get("hemispheres"):
            left, right = (Path(output, name, f"{side}_pred_test.npy") for side in HEMISPHERES)
            border = facts["hemispheres"][0]
            files[name] = {left: slice(border), right: slice(border, None)}
            claim(files[name])
    refuse_if(not files, f"a submission needs a model trained with --algonauts on {some(folders)}")
    return files


def write_read_outs(model: Any, subjects: dict[str, Any], args: Namespace) -> None:
    """Write a .chkpt for each subject. The published code reads its "network". The other entries
    let the script build and check the tower again."""
    extras = {"format": 1, "args": stored_args(args), "tower": model.tower.fingerprint()}
    extras["seen"] = splits.seen_by(args.checkpoint)
    for name, path in output_paths(args, list(subjects), ".chkpt").items():
        weight, bias = checked_read_out(model, name)
        if isinstance(model.tower, FeatureScaler):
            weight, bias = model.tower.unscaled(weight, bias)
        network = {"linear.weight": weight.cpu(), "linear.bias": bias.cpu()}
        checkpoint.save(path, {"network": network, "subjects": {name: subjects[name]}, **extras})
        log.info(f"wrote {path}")
    if args.layers or model.tower.width != 512 or model.tower.spec["name"] != CLIP:
        log.warn("the published code cannot use this read-out: it has CLIP ViT-B/32 features only")


def output_paths(args: Namespace, subjects: list[str], suffix: str) -> dict[str, Path]:
    """Each subject's file, claimed. --output is a folder, or the file of a model's only subject."""
    paths = {x: output_file(args.output, x + suffix) for x in subjects}
    if len(set(paths.values())) < len(paths):
        raise UserError(f"--output must be a folder, since the model has {len(paths)} subjects")
    return paths
