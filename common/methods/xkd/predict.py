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
from common.data.files import PathList, together, write_arrays
from common.data.images import IMAGENET_MEAN, IMAGENET_STD
from common.data.tables import write_csv
from common.errors import refuse_if, some
from common.job import Job
from common.methods.xkd.media import MODALITIES, Clips
from common.methods.xkd.published import export_file
from common.methods.xkd.sound import LOG_MEL_MEAN, LOG_MEL_STD
from common.resume import stored_args

_NORMALISATION = {"video": (IMAGENET_MEAN, IMAGENET_STD), "audio": (LOG_MEL_MEAN, LOG_MEL_STD)}


def views_of(paths: list, modalities: Sequence[str], args: Namespace, options: dict) -> Clips:
    """Of the paths that a program gave to `predict`. Its options replace flags in `views.args`."""
    known = ["clips", "batch_size", "top"] if args.modality else ["clips", "batch_size"]
    counts = {name: value for name, value in options.items() if value is not None}
    for name, value in counts.items():
        is_valid = name in known and isinstance(value, Integral) and int(value) > 0
        refuse_if(not is_valid, f"{name}={value!r}: {some(known)} take whole numbers above 0")
    counts["test_clips"] = counts.get("clips", args.test_clips)
    return Clips(paths, modalities, Namespace(**vars(args) | counts))


def print_classes(rows: Iterable[dict[str, Any]], paths: PathList) -> None:
    for row in rows:
        if "classes" in row and distributed.is_main():
            texts = [f"{name} {probability:.3f}" for name, probability in row["classes"].items()]
            print(f"{paths[row['index']]}: {', '.join(texts)}", flush=True)


def write_classes(output: Path, job: Job, paths: PathList) -> None:
    lines = (
        [str(paths[row["index"]]), rank, name, f"{probability:.6f}"]
        for row in job.rows()
        for rank, (name, probability) in enumerate(row["classes"].items(), 1)
    )
    write_csv(output, ["path", "rank", "class", "probability"], lines)


def write_scored(output: Path, source: Any, about: dict, scored: dict) -> None:
    """For each file of a `data.Side`: its labels, the likeliest class, and all probabilities."""
    classes, lines = np.array(about["classes"]), []
    for index, scores in zip(scored["index"].tolist(), scored["scores"].numpy(), strict=True):
        labels = ";".join(classes[source.marks[index]])
        lines.append([str(source.paths[index]), labels, classes[scores.argmax()], *scores])
    write_csv(output, ["path", "label", "prediction", *classes], lines)


def write_folds(output: Path, metrics: dict[int | str, Any]) -> None:
    """Each fold's score, their mean and their standard deviation."""
    scores = [each.get("top1", each.get("mAP")) for each in metrics.values()]
    rows = [*zip(metrics, scores, strict=True)]
    rows += [("mean", np.mean(scores)), ("std", np.std(scores, ddof=1))]
    log.info(f"{output}: {', '.join(f'{fold}: {score:.3f}' for fold, score in rows)}")
    if distributed.is_main():
        write_csv(output, ["fold", "score"], rows)


def write_features(output: Path, job: Job, paths: PathList) -> None:
    """`paths`, and for each modality that any file has, a row a file: NaN if the file lacks it."""
    names = [os.path.abspath(paths[row["index"]]) for row in job.rows()]
    tables: dict[str, Any] = {}
    for modality in MODALITIES:
        if widths := [len(row[modality]) for row in job.rows() if modality in row]:
            with tempfile.TemporaryFile(dir=output.parent) as file:  # it may exceed the memory
                for row in job.rows():
                    file.write(np.asarray(row.get(modality, [np.nan] * widths[0]), "f4").tobytes())
                tables[modality] = np.memmap(file, "f4", "r", shape=(len(names), widths[0]))
            if lacking := len(names) - len(widths):
                log.warn(f"{lacking} files have no {modality}, so their rows of it are NaN")
    write_arrays(output, paths=names, **tables)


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
    roles = {"student": model.students, "teacher": model.teachers}
    files = {export_file(folder, m, role): roles[role][m] for role in roles for m in MODALITIES}
    if model.args.mode == "export":  # else they go into the run's own folder
        outputs.claim(files)
    with together():
        for path, network in files.items():
            write_model(path, network.backbone, {}, model.args, seen)
    log.info(f"wrote {', '.join(map(str, files))}")


def write_model(path: Path, model: Any, about: dict, args: Namespace, seen: dict) -> None:
    """The weights of a backbone or a classifier, the flags and what was trained on. To `about` come
    the arguments of the `Backbone`, and the normalisation of its input."""
    backbone = model.backbone if args.modality else model
    names = ["sizes", "patch", "width", "depth", "heads"]
    arguments = {name: getattr(backbone, name) for name in names}
    mean, std = _NORMALISATION[backbone.modality]
    about = about | {"backbone": arguments, "mean": mean, "std": std}
    fields = {"args": stored_args(args), "about": about, "seen": seen}
    checkpoint.save_safetensors(path, model.state_dict(), **fields)
