"""Using trained backbones: the features of new files, and files for other programs."""

import copy
import functools
import math
import os
from argparse import Namespace
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from numbers import Integral
from pathlib import Path
from typing import Any

import numpy as np
from torch import nn

from common import checkpoint, distributed, log
from common.data import fingerprints
from common.data.audio import LOG_MEL_MEAN, LOG_MEL_STD
from common.data.files import list_files, output_file
from common.data.images import IMAGENET_MEAN, IMAGENET_STD
from common.data.outputs import claim
from common.errors import refuse_if
from common.job import Job
from common.loader import Batch, EvalLoader
from common.methods.xkd.data import MODALITIES, PlainClips, Shapes
from common.methods.xkd.features_file import write_npz
from common.methods.xkd.media import AnyClips, suffixes_for
from common.methods.xkd.model import export_file, read_backbones, transformer_size
from common.precision import evaluating
from common.predictor import Predictor
from common.resume import stored_args


class FeatureExtractor(Predictor):
    """`model` is a ModuleDict with a backbone for "video", for "audio", or for both."""

    model: nn.ModuleDict

    def __init__(
        self, args: Namespace, make_backbone: Callable, make_clips: type[PlainClips]
    ) -> None:
        super().__init__(_restore_backbones(args, make_backbone), args)
        self._make_clips = make_clips

    def predict(
        self, paths: Iterable[str | Path], clips: int | None = None, batch_size: int | None = None
    ) -> list[dict[str, np.ndarray]]:
        """For each file, {modality: float32 [D]} for the modalities that it has: the mean over
        evenly spaced `clips`."""
        args = with_counts(self.args, clips=clips, batch_size=batch_size)
        dataset = AnyClips(checked_paths(paths), list(self.model), self._make_clips, args)
        rows = []
        with self.running():
            for batch in self.batches(dataset, files_a_batch(args)):
                rows += _features(self.model, dataset, batch)
        return rows


def checked_paths(paths: Iterable[str | Path]) -> list[str | Path]:
    """What a program gave to `predict`, if it is a list of paths."""
    paths = Predictor.listed(paths)
    for path in paths:
        problem = f"predict takes paths of videos or sounds, not {type(path).__name__}"
        refuse_if(not isinstance(path, str | os.PathLike), problem)
    return paths


def with_counts(args: Namespace, **counts: int | None) -> Namespace:
    """A copy of the flags, with the options that a program gave to `predict`."""
    args = copy.copy(args)
    for name, value in counts.items():
        if value is not None:
            is_count = isinstance(value, Integral) and value > 0
            refuse_if(not is_count, f"{name}: expected a whole number above 0, not {value!r}")
            setattr(args, name, int(value))
    return args


def _restore_backbones(args: Namespace, make_backbone: Callable) -> nn.ModuleDict:
    weights = read_backbones(args.checkpoint, args.weights)
    if "weights" in args.given and len(weights) == 1:
        log.warn(f"--weights has no effect: {args.checkpoint} holds one backbone")
    backbones = {modality: make_backbone(modality, args) for modality in weights}
    for modality, backbone in backbones.items():
        checkpoint.load_weights(backbone, weights[modality], args.checkpoint)
    return nn.ModuleDict(backbones).to(distributed.device())


def files_a_batch(args: Namespace) -> int:
    return math.ceil(min(args.batch_size, 32) / args.clips)


def _features(backbones: Any, clips: AnyClips, batch: Batch) -> list[dict[str, Any]]:
    """For each file of the batch, the features of the modalities that it has."""
    inputs = clips.inputs(batch)
    rows: list[dict[str, Any]] = [{} for _ in batch["index"]]
    for modality, backbone in backbones.items():
        files = batch[f"has_{modality}"].nonzero().flatten().tolist()
        if files:
            views = inputs[modality].unflatten(0, (len(rows), -1))[files]  # [files, clips, ...]
            features = backbone.features(views.flatten(0, 1))  # [files * clips, D]
            features = features.unflatten(0, views.shape[:2]).mean(1)  # [files, D]
            for file, values in zip(files, features.cpu().numpy(), strict=True):
                rows[file][modality] = values
    return rows


def write_features(args: Namespace, make_backbone: Callable, make_clips: type[PlainClips]) -> None:
    """Write `paths`, and a row of features a file for each modality that --checkpoint and any
    file have. A file that lacks the modality gets a row of NaN."""
    width, _, _ = transformer_size(args.encoder, "encoder")
    output = output_file(args.output or ".", "features.npz", is_ours=lambda path: False)

    model = _restore_backbones(args, make_backbone)
    paths = list_files(os.path.abspath(args.input), suffixes_for(list(model)), "--input")
    clips = AnyClips(paths, list(model), make_clips, args)
    loader = EvalLoader(clips, args, files_a_batch(args))
    blanks = dict.fromkeys(model, np.full(width, np.nan, np.float32))

    def rows_with_paths() -> Iterator[dict[str, Any]]:
        for row in job.rows():  # these hold no paths, since the videos may move in between
            yield {"paths": str(paths[row["index"]]), **blanks, **row}

    identity = [fingerprints.of_weights(model), fingerprints.of_inputs(paths, args.input)]
    with Job(output, args, identity) as job, evaluating(model, args):
        for _ in job.run(loader, functools.partial(_features, model, clips)):
            pass  # the job keeps the rows
        if distributed.is_main():
            counts = Counter(name for row in job.rows() for name in row)
            present = [modality for modality in model if counts[modality]]
            shapes = write_npz(output, ["paths", *present], rows_with_paths)
            for modality in present:
                if lacking := counts["index"] - counts[modality]:
                    log.warn(f"{lacking} files have no {modality}, so their rows of it are NaN")
            sizes = ", ".join(f"{modality} {shapes[modality]}" for modality in present)
            log.info(f"wrote {output}: paths, {sizes}")


def claim_backbones(folder: Path) -> None:
    """Refuse a folder in which `write_backbones` would replace a file that is not ours."""
    roles = ("student", "teacher")
    paths = [export_file(folder, modality, role) for role in roles for modality in MODALITIES]
    claim(paths)


def describe_backbone(modality: str, args: Namespace) -> dict[str, Any]:
    """For an export: the arguments of its `Backbone`, and the normalisation of its input."""
    shapes = Shapes(args)
    width, depth, heads = transformer_size(args.encoder, "encoder")
    geometry = {"sizes": shapes.global_view[modality], "patch": shapes.patch[modality]}
    mean = {"video": IMAGENET_MEAN, "audio": LOG_MEL_MEAN}
    std = {"video": IMAGENET_STD, "audio": LOG_MEL_STD}
    arguments = {**geometry, "width": width, "depth": depth, "heads": heads}
    return {"backbone": arguments, "mean": mean[modality], "std": std[modality]}


def write_backbones(model: Any, folder: Path, seen: dict[str, Any]) -> None:
    """The script's `XKD` as four files with the published keys. Each also holds the flags, the
    size and normalisation of its input, and what it was trained on."""
    args = stored_args(model.args)
    for role, networks in (("student", model.student), ("teacher", model.teacher)):
        for modality, network in networks.items():
            about = describe_backbone(modality, model.args)
            path = export_file(folder, modality, role)
            weights = network.backbone.state_dict()
            checkpoint.save_safetensors(path, weights, args=args, about=about, seen=seen)
    log.info(f"wrote the four backbones to {folder}")
