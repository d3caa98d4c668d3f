"""What prediction, search and export read and write."""

import os
import tempfile
from argparse import Namespace
from collections.abc import Iterable, Sequence
from numbers import Integral
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

from common import checkpoint, distributed, log
from common.data import outputs
from common.data.files import list_files, write_atomically
from common.data.images import IMAGENET_MEAN, IMAGENET_STD
from common.data.tables import write_csv
from common.errors import refuse_if, some
from common.job import Job
from common.methods.xkd.media import MODALITIES, Shapes, Views, suffixes_for
from common.methods.xkd.model import transformer_size
from common.methods.xkd.published import export_file
from common.methods.xkd.sound import LOG_MEL_MEAN, LOG_MEL_STD
from common.resume import stored_args

_NORMALISATION = {"video": (IMAGENET_MEAN, IMAGENET_STD), "audio": (LOG_MEL_MEAN, LOG_MEL_STD)}


def views_in(source: str, flag: str, modalities: Sequence[str], args: Namespace) -> Views:
    """Of a file, or of all in a folder that may hold one of the `modalities`."""
    return Views(list_files(source, suffixes_for(modalities), flag), modalities, args)


def views_of(paths: list, modalities: Sequence[str], args: Namespace, options: dict) -> Views:
    """Of the paths that a program gave to `predict`. Its options replace flags in `views.args`."""
    are_paths = all(isinstance(path, str | os.PathLike) for path in paths)
    refuse_if(not are_paths, "predict takes paths of videos or sounds")
    known = ["clips", "batch_size", "top"] if args.modality else ["clips", "batch_size"]
    counts = {name: value for name, value in options.items() if value is not None}
    for name, value in counts.items():
        is_valid = name in known and isinstance(value, Integral) and value > 0
        refuse_if(not is_valid, f"{name}={value!r}: {some(known)} take whole numbers above 0")
    counts["test_clips"] = counts.get("clips", args.test_clips)
    return Views(paths, modalities, Namespace(**vars(args) | counts))


def top(row: dict[str, Any], classes: list[str], args: Namespace) -> dict[str, float]:
    """A file's --top classes with their probabilities, the likeliest first."""
    scores = row[args.modality]
    return {classes[i]: float(scores[i]) for i in np.argsort(-scores, kind="stable")[: args.top]}


def print_classes(rows: Iterable[dict[str, Any]], classes: list[str], views: Views) -> None:
    for row in rows:
        if classes and distributed.is_main():
            texts = [f"{name} {p:.3f}" for name, p in top(row, classes, views.args).items()]
            print(f"{views.paths[row['index']]}: {', '.join(texts)}", flush=True)


def write(output: Path, job: Job, classes: list[str], views: Views) -> None:
    """A table of classes or, if there are none, the arrays of features."""
    if classes:
        lines = (
            [str(views.paths[row["index"]]), rank, name, f"{probability:.6f}"]
            for row in job.rows()
            for rank, (name, probability) in enumerate(top(row, classes, views.args).items(), 1)
        )
        write_csv(output, ["path", "rank", "class", "probability"], lines)
    else:
        _write_features(output, job, views)
    log.info(f"wrote {output}")


def _write_features(output: Path, job: Job, views: Views) -> None:
    """`paths`, and for each modality that any file has, a row a file: NaN if the file lacks it."""
    names = [os.path.abspath(views.paths[row["index"]]) for row in job.rows()]
    arrays: dict[str, Any] = {}
    for modality in MODALITIES:
        widths = [len(row[modality]) for row in job.rows() if modality in row]
        if not widths:
            continue
        with tempfile.TemporaryFile(dir=output.parent) as file:  # it may be larger than the memory
            for row in job.rows():
                file.write(np.asarray(row.get(modality, [np.nan] * widths[0]), "f4").tobytes())
            arrays[modality] = np.memmap(file, "f4", "r", shape=(len(names), widths[0]))
        if lacking := len(names) - len(widths):
            log.warn(f"{lacking} files have no {modality}, so their rows of it are NaN")
    with write_atomically(output) as temporary, temporary.open("wb") as archive:
        np.savez(archive, paths=names, **arrays)


def write_nearest(
    output: Path | None, queries: dict, among: dict, top: int, may_find_itself: bool
) -> None:
    """Print the nearest files to each query. Both come as {path: vector}."""
    files, vectors = list(among), F.normalize(torch.tensor(np.stack(list(among.values()))))
    lines = []
    for query, vector in queries.items():
        cosines = vectors @ F.normalize(torch.tensor(vector), dim=0)
        nearest = cosines.argsort(descending=True, stable=True)[: top + 1].tolist()
        nearest = [each for each in nearest if may_find_itself or not files[each].samefile(query)]
        print(f"{query}:")
        for rank, index in enumerate(nearest[:top], 1):
            print(f"  {cosines[index]:6.3f}  {files[index]}")
            lines.append([str(query), rank, str(files[index]), round(float(cosines[index]), 6)])
    if output:
        write_csv(output, ["query", "rank", "path", "cosine"], lines)
        log.info(f"wrote {output}")


# --------------------------------------------------------------------------------------- export


def write_backbones(model: Any, folder: Path, seen: dict[str, Any]) -> None:
    """The script's `XKD` as four files with the published keys."""
    roles = {"student": model.student, "teacher": model.teacher}
    files = {export_file(folder, name, role): (role, name) for role in roles for name in MODALITIES}
    if model.args.mode == "export":
        outputs.claim(files)
    else:  # they are in the run's own folder
        outputs.adopt(files)
    for path, (role, modality) in files.items():
        write_model(path, roles[role][modality].backbone, modality, {}, model.args, seen)


def write_model(
    path: Path, model: Any, modality: str, about: dict, args: Namespace, seen: dict[str, Any]
) -> None:
    """The weights, the flags and what was trained on. To `about` come the arguments of the
    `Backbone`, and the normalisation of its input."""
    shapes = Shapes(args)
    width, depth, heads = transformer_size(args.encoder, "encoder")
    arguments: dict = {"sizes": shapes.global_view[modality], "patch": shapes.patch[modality]}
    arguments |= {"width": width, "depth": depth, "heads": heads}
    mean, std = _NORMALISATION[modality]
    about = about | {"backbone": arguments, "mean": mean, "std": std}
    fields = {"args": stored_args(args), "about": about, "seen": seen}
    checkpoint.save_safetensors(path, model.state_dict(), **fields)
    log.info(f"wrote {path}")
