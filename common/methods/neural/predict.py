"""Predictions as files or in a program, Algonauts submissions and exports.

`feature_loader` is the script's. A prediction keeps each image's features as it goes, since they
are what takes time, and then applies the read-outs a piece at a time.
"""

from argparse import Namespace
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from common import checkpoint, distributed, flags, log
from common.data import splits
from common.data.arrays import write_rows
from common.data.files import output_file
from common.data.fingerprints import digest, of_weights
from common.data.images import list_images, read_image
from common.data.outputs import claim
from common.data.tables import write_csv
from common.errors import RunError, UserError, refuse_if, some
from common.job import Job
from common.methods.neural.checks import checked_read_out
from common.methods.neural.features import FeatureScaler, as_features
from common.methods.neural.layouts import (
    HEMISPHERES,
    algonauts_images,
    algonauts_subjects,
    subject_name,
)
from common.methods.neural.measurements import Matrix, read_features
from common.methods.neural.model import CLIP
from common.methods.neural.stimuli import Stimuli
from common.predictor import Predictor
from common.resume import stored_args

_PIECE = 256  # images whose responses are in memory at once


class ResponsePredictor(Predictor):
    """What the script's `load` gives. `dataset` is its `Images`, and `encode` its function."""

    model: Any

    def __init__(self, model: Any, dataset: Callable, encode: Callable, args: Namespace) -> None:
        super().__init__(model, args)
        self.subjects: list[str] = list(model.columns)
        self._dataset = dataset
        self._encode = encode

    def predict(self, images: Iterable[Any], subject: str | int | None = None) -> np.ndarray:
        """Responses float32 [images, voxels] in the units of the training data, with NaN for
        unusable voxels. An image is a path, a Pillow image, or a uint8 array or tensor.
        A model that was fitted on --features takes a row of those in place of each image.
        `subject` is one of `subjects`, or its number. A model of several subjects needs it."""
        name = self._choose(subject)
        if isinstance(self.model.tower, FeatureScaler):
            with self.running():
                return self.model.respond(name, self.model.tower(as_features(images))).cpu().numpy()
        dataset = self._dataset(_Inputs(self.listed(images)), self.args)
        features = torch.empty(len(dataset), self.model.tower.width)  # [images, D]
        with self.running():
            for batch in self.batches(dataset, self.args.batch_size):
                encoded = self._encode(self.model.tower, batch, self.args)
                features[batch["index"]] = encoded.float().cpu()
            if not features.isfinite().all():
                raise RunError("the backbone's features are not finite")
            return self.model.respond(name, features).cpu().numpy()

    def _choose(self, subject: str | int | None) -> str:
        choices = ", ".join(self.subjects)
        if subject is None:
            refuse_if(len(self.subjects) > 1, f"predict needs a subject, one of {choices}")
            return self.subjects[0]
        name = subject_name(int(subject)) if isinstance(subject, int | np.integer) else subject
        refuse_if(name not in self.subjects, f"subject {subject!r} is not one of {choices}")
        return name


class _Inputs:
    """A program's list of images, read as `Stimuli` are."""

    least_side: int | None = None

    def __init__(self, images: list[Any]) -> None:
        self.images = images

    def __len__(self) -> int:
        return len(self.images)

    def read(self, index: int) -> Image.Image:
        return read_image(self.images[index], self.least_side)


class _Prediction:
    """A model's responses to one list of images. All ranks `compute`, and then rank 0 writes."""

    def __init__(self, model: Any, stimuli: Stimuli, args: Namespace) -> None:
        self.model = model
        self.stimuli = stimuli
        self.args = args

    def compute(self, feature_loader: Callable, output: Path, jobs: ExitStack) -> None:
        """Keep the features beside `output`, until `jobs` closes without an error."""
        keys = self.stimuli.content_keys()
        loader = feature_loader(self.model.tower, self.stimuli, keys, self.args)

        # A file without bytes is keyed by its path, which may change. It never has a row.
        named_keys = zip(self.stimuli.names, keys, strict=True)
        contents = digest("" if key == digest([name]) else key for name, key in named_keys)
        names = digest(self.stimuli.names.names())
        identity = [of_weights(self.model), loader.folder.name, len(keys), names, contents]
        self.job = jobs.enter_context(Job(output, self.args, identity))
        for _ in self.job.run(loader, loader.encode):
            pass  # the job keeps the rows

    def write(self, path: Path, subject: str, voxels: slice = slice(None)) -> tuple[int, ...]:
        pieces = self._kept_features()
        return write_rows(path, (self.model.respond(subject, piece)[:, voxels] for piece in pieces))

    def _kept_features(self) -> Iterator[Tensor]:
        """All images' features in order, with NaN for those that cannot be read."""
        rows = self.job.rows()
        row = next(rows, None)
        for start in range(0, len(self.stimuli), _PIECE):
            end = min(start + _PIECE, len(self.stimuli))
            piece = torch.full((end - start, self.model.tower.width), torch.nan)
            while row and row["index"] < end:
                piece[row["index"] - start] = torch.from_numpy(row["features"])
                row = next(rows, None)
            yield piece


def write_predictions(
    model: Any, subjects: dict[str, Any], feature_loader: Callable, args: Namespace
) -> None:
    """Write each subject's responses to the images in --input, and a table that names the rows."""
    source = flags.path(args.input)
    if folders := algonauts_subjects(source):
        return _write_submission(model, subjects, feature_loader, folders, args)
    if isinstance(model.tower, FeatureScaler):
        return _write_from_features(model, read_features(source), args)
    stimuli = Stimuli(list_images(source, "--input"))
    prediction = _Prediction(model, stimuli, args)

    paths = _output_paths(args, list(subjects), ".npy")
    tables = {name: path.with_suffix(".images.csv") for name, path in paths.items()}
    claim(tables.values())

    with ExitStack() as jobs:
        prediction.compute(feature_loader, min(paths.values()), jobs)
        for name, path in paths.items() if distributed.is_main() else []:
            shape = prediction.write(path, name)
            write_csv(tables[name], ["row", "image"], enumerate(map(str, stimuli.names)))
            log.info(f"wrote {path}, of shape {shape}; {tables[name].name} names the rows")


def _write_from_features(model: Any, matrix: Matrix, args: Namespace) -> None:
    width = model.tower.width
    is_transposed = matrix.may_be_transposed and matrix.values.shape[1] != width
    values = matrix.values.T if is_transposed else matrix.values
    if values.shape[1] != width:
        raise UserError(
            f"--input: {matrix.source} is {matrix.values.shape}, not (stimuli, {width})"
        )
    pieces = model.tower(torch.tensor(values)).split(_PIECE)
    paths = _output_paths(args, list(model.columns), ".npy")
    for name, path in paths.items() if distributed.is_main() else []:
        shape = write_rows(path, (model.respond(name, piece) for piece in pieces))
        log.info(f"wrote {path}, of shape {shape}, with the stimuli in the order of --input")


def _write_submission(
    model: Any,
    subjects: dict[str, Any],
    feature_loader: Callable,
    folders: dict[str, Path],
    args: Namespace,
) -> None:
    """Write the responses to the test images in Algonauts' `folders`, a file a hemisphere."""
    names = [name for name in subjects if name in folders and subjects[name].get("hemispheres")]
    if not names:
        raise UserError(f"a submission needs a model trained with --algonauts on {some(folders)}")

    predictions = {}
    halves = {}  # each subject's files, and their voxels
    for name in names:
        stimuli = Stimuli(algonauts_images(folders[name], "test"))
        predictions[name] = _Prediction(model, stimuli, args)
        left = subjects[name]["hemispheres"][0]
        paths = [Path(args.output, name, f"{side}_pred_test.npy") for side in HEMISPHERES]
        halves[name] = {paths[0]: slice(left), paths[1]: slice(left, None)}
        claim(paths)

    # Every job stays open to the end, so that a stop does not cost the subjects before it.
    with ExitStack() as jobs:
        for name, prediction in predictions.items():
            prediction.compute(feature_loader, Path(args.output, name, "pred_test"), jobs)
            for path, voxels in halves[name].items() if distributed.is_main() else []:
                shape = prediction.write(path, name, voxels)
                log.info(f"wrote {path}, of shape {shape}")


def write_read_outs(model: Any, subjects: dict[str, Any], args: Namespace) -> None:
    """Write a .chkpt for each subject. The published code reads its "network". The other entries
    let the script build and check the tower again."""
    extras = {"format": 1, "args": stored_args(args), "tower": model.tower.fingerprint()}
    extras["seen"] = splits.seen_by(args.checkpoint)
    for name, path in _output_paths(args, list(subjects), ".chkpt").items():
        weight, bias = checked_read_out(model, name)
        if isinstance(model.tower, FeatureScaler):
            weight, bias = model.tower.unscaled(weight, bias)
        network = {"linear.weight": weight.cpu(), "linear.bias": bias.cpu()}
        checkpoint.save(path, {"network": network, "subjects": {name: subjects[name]}, **extras})
        log.info(f"wrote {path}")
    if args.layers or model.tower.width != 512 or model.tower.spec["name"] != CLIP:
        log.warn("the published code cannot use this read-out: it has CLIP ViT-B/32 features only")


def _output_paths(args: Namespace, subjects: list[str], suffix: str) -> dict[str, Path]:
    """Each subject's file, claimed. --output is a folder, or the file of a model's only subject."""
    paths = {x: output_file(args.output, x + suffix, is_ours=lambda path: False) for x in subjects}
    if len(set(paths.values())) < len(paths):
        raise UserError(f"--output must be a folder, since the model has {len(paths)} subjects")
    return paths
