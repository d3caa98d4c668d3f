"""What prediction, search and export read and write."""

import os
import tempfile
from argparse import Namespace
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

from common import checkpoint, distributed, job, log, resume
from common.data import files, images, outputs, tables
from common.methods.xkd import media, sound


def print_classes(rows: Iterable[dict[str, Any]], paths: files.PathList) -> None:
    for row in rows:
        if "classes" in row and distributed.is_main():
            texts = [f"{name} {probability:.3f}" for name, probability in row["classes"].items()]
            print(f"{paths[row['index']]}: {', '.join(texts)}", flush=True)


def write_classes(output: Path, done: job.Job, paths: files.PathList) -> None:
    lines = (
        [str(paths[row["index"]]), rank, name, f"{probability:.6f}"]
        for row in done.rows()
        for rank, (name, probability) in enumerate(row["classes"].items(), 1)
    )
    tables.write_csv(output, ["path", "rank", "class", "probability"], lines)


def write_scored(output: Path, source: Any, about: dict, scored: dict) -> None:
    """For each file of a `data.Side`: its labels, the likeliest class, and all probabilities."""
    classes, lines = np.array(about["classes"]), []
    for index, scores in zip(scored["index"].tolist(), scored["scores"].numpy(), strict=True):
        labels = ";".join(classes[source.marks[index]])
        lines.append([str(source.paths[index]), labels, classes[scores.argmax()], *scores])
    tables.write_csv(output, ["path", "label", "prediction", *classes], lines)


def write_features(output: Path, done: job.Job, paths: files.PathList) -> None:
    """`paths`, and for each modality that any file has, a row a file: NaN if the file lacks it."""
    names = [os.path.abspath(paths[row["index"]]) for row in done.rows()]
    arrays: dict[str, Any] = {}
    for modality in media.MODALITIES:
        if widths := [len(row[modality]) for row in done.rows() if modality in row]:
            with tempfile.TemporaryFile(dir=output.parent) as file:  # it may exceed the memory
                for row in done.rows():
                    file.write(np.asarray(row.get(modality, [np.nan] * widths[0]), "f4").tobytes())
                arrays[modality] = np.memmap(file, "f4", "r", shape=(len(names), widths[0]))
            if lacking := len(names) - len(widths):
                log.warn(f"{lacking} files have no {modality}, so their rows of it are NaN")
    files.write_arrays(output, paths=names, **arrays)


def write_nearest(output: Any, queries: dict, among: dict, top: int, finds_itself: bool) -> None:
    """Print the nearest files to each query. Both come as {path: vector}."""
    paths, vectors = list(among), F.normalize(torch.tensor(np.stack(list(among.values()))))
    lines = []
    for query, vector in queries.items():
        cosines = vectors @ F.normalize(torch.tensor(vector), dim=0)
        nearest = cosines.argsort(descending=True, stable=True)[: top + 1].tolist()
        nearest = [each for each in nearest if finds_itself or not paths[each].samefile(query)]
        print(f"{query}:")
        for rank, index in enumerate(nearest[:top], 1):
            print(f"  {cosines[index]:6.3f}  {paths[index]}")
            lines.append([str(query), rank, str(paths[index]), round(float(cosines[index]), 6)])
    if output:
        tables.write_csv(output, ["query", "rank", "path", "cosine"], lines)
        log.info(f"wrote {output}")


def write_backbones(model: Any, folder: Path, seen: dict[str, Any]) -> None:
    """The script's `XKD` as four files with the published keys."""
    roles = {"student": model.students, "teacher": model.teachers}
    networks = {f"{name}_{role}": roles[role][name] for role in roles for name in media.MODALITIES}
    if model.args.mode == "export":  # else they go into the run's own folder
        outputs.claim(folder / f"{name}.safetensors" for name in networks)
    with files.together():
        for name, network in networks.items():
            write_model(folder / f"{name}.safetensors", network.backbone, {}, model.args, seen)
    log.info(f"wrote the four backbones to {folder}")


def write_model(path: Path, model: Any, about: dict, args: Namespace, seen: dict) -> None:
    """The weights of a backbone or a classifier, the flags and what was trained on. To `about` come
    the arguments of the `Backbone`, and the normalisation of its input."""
    backbone = model.backbone if args.modality else model
    arguments = {x: getattr(backbone, x) for x in ("sizes", "patch", "width", "depth", "heads")}
    of_video = images.IMAGENET_MEAN, images.IMAGENET_STD
    mean, std = of_video if backbone.modality == "video" else sound.NORMALISATION
    about = about | {"backbone": arguments, "mean": mean, "std": std}
    fields = {"args": resume.stored_args(args), "about": about, "seen": seen}
    checkpoint.save_safetensors(path, model.state_dict(), **fields)
