"""Using trained backbones: the features of new files, a search among them, and files for other
programs."""

import copy
import math
import os
import tempfile
from argparse import Namespace
from collections.abc import Callable, Iterable
from numbers import Integral
from pathlib import Path
from typing import Any

import numpy as np
import torch.nn.functional as F
from torch import Tensor, nn

from common import checkpoint, distributed, log
from common.data import fingerprints
from common.data.audio import LOG_MEL_MEAN, LOG_MEL_STD
from common.data.files import PathList, list_files, output_file, write_atomically
from common.data.images import IMAGENET_MEAN, IMAGENET_STD
from common.data.outputs import adopt, claim
from common.data.tables import write_csv
from common.errors import refuse_if
from common.job import Job
from common.loader import Batch, EvalLoader, gather
from common.methods.xkd.data import MODALITIES, Prepare, Shapes
from common.methods.xkd.media import AnyClips, Views, modalities_in, suffixes_for
from common.methods.xkd.model import export_file, read_backbones, transformer_size
from common.methods.xkd.published import is_run
from common.precision import evaluating
from common.predictor import Predictor
from common.resume import stored_args


class FeatureExtractor(Predictor):
    """`model` is a ModuleDict with a backbone for "video", for "audio", or for both."""

    model: Any

    def __init__(self, args: Namespace, make_backbone: Callable, prepare: Prepare) -> None:
        weights = read_backbones(args.checkpoint, args.weights)
        if "weights" in args.given and len(weights) == 1:
            log.warn(f"--weights has no effect: {args.checkpoint} holds one backbone")
        backbones = {modality: make_backbone(modality, args) for modality in weights}
        for modality, backbone in backbones.items():
            checkpoint.load_weights(backbone, weights[modality], args.checkpoint)
        super().__init__(nn.ModuleDict(backbones).to(distributed.device()), args)
        self._prepare = prepare

    def predict(
        self, paths: Iterable[str | Path], clips: int | None = None, batch_size: int | None = None
    ) -> list[dict[str, np.ndarray]]:
        """For each file, {modality: float32 [D]} for the modalities that it has: the mean over
        evenly spaced `clips`."""
        args = with_counts(self.args, clips=clips, batch_size=batch_size)
        dataset = AnyClips(checked_paths(paths), self.model, args)
        with self.running():
            batches = self.batches(dataset, files_a_batch(dataset, args))
            return [row for batch in batches for row in self.rows(batch)]

    def rows(self, batch: Batch) -> list[dict[str, Any]]:
        """That, for a batch of `AnyClips`."""
        rows: list[dict[str, Any]] = [{} for _ in batch["index"]]
        for modality, backbone in self.model.items():
            if files := batch[f"has_{modality}"].nonzero().flatten().tolist():
                views = batch[modality][files]  # [files, clips, ...]
                features = backbone.features(self._prepare(views.flatten(0, 1), self.args))
                features = features.unflatten(0, views.shape[:2]).mean(1)  # [files, D]
                for file, values in zip(files, features.cpu().numpy(), strict=True):
                    rows[file][modality] = values
        return rows


def checked_paths(paths: Iterable[str | Path]) -> PathList:
    """What a program gave to `predict`, if it is a list of paths."""
    paths = Predictor.listed(paths)
    for path in paths:
        problem = f"predict takes paths of videos or sounds, not {type(path).__name__}"
        refuse_if(not isinstance(path, str | os.PathLike), problem)
    return PathList(paths)


def with_counts(args: Namespace, **counts: int | None) -> Namespace:
    """A copy of the flags, with the options that a program gave to `predict`."""
    args = copy.copy(args)
    for name, value in counts.items():
        if value is not None:
            is_count = isinstance(value, Integral) and value > 0
            refuse_if(not is_count, f"{name}: expected a whole number above 0, not {value!r}")
            setattr(args, name, int(value))
    return args


def files_a_batch(views: AnyClips | Views, args: Namespace) -> int:
    return math.ceil(min(args.batch_size, 32) / views.count)


def write_features(args: Namespace, make_backbone: Callable, prepare: Prepare) -> None:
    output = output_file(args.output or ".", "features.npz")
    extractor = FeatureExtractor(args, make_backbone, prepare)
    model = extractor.model
    paths = PathList(list_files(os.path.abspath(args.input), suffixes_for(model), "--input"))
    clips = AnyClips(paths, model, args)
    identity = [fingerprints.of_weights(model), fingerprints.of_inputs(paths, args.input)]
    with Job(output, args, identity) as job, evaluating(model, args):
        for _ in job.run(EvalLoader(clips, args, files_a_batch(clips, args)), extractor.rows):
            pass  # the job keeps the rows, with no paths, since the files may move in between
        if distributed.is_main():
            _write_npz(output, job, paths)


def _write_npz(output: Path, job: Job, paths: PathList) -> None:
    """`paths`, and for each modality that any file has, a row a file: NaN if the file lacks it."""
    names = [str(paths[row["index"]]) for row in job.rows()]
    arrays: dict[str, Any] = {}
    for modality in MODALITIES:
        if not (found := [len(row[modality]) for row in job.rows() if modality in row]):
            continue
        with tempfile.TemporaryFile(dir=output.parent) as file:  # it may be larger than the memory
            for row in job.rows():
                file.write(np.asarray(row.get(modality, [np.nan] * found[0]), "f4").tobytes())
            arrays[modality] = np.memmap(file, "f4", "r", shape=(len(names), found[0]))
        if lacking := len(names) - len(found):
            log.warn(f"{lacking} files have no {modality}, so their rows of it are NaN")
    with write_atomically(output) as temporary, temporary.open("wb") as archive:
        np.savez(archive, paths=names, **arrays)
    sizes = ", ".join(f"{modality} {list(array.shape)}" for modality, array in arrays.items())
    log.info(f"wrote {output}: paths, {sizes}")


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
    roles = {"student": model.student, "teacher": model.teacher}
    files = {export_file(folder, name, role): (role, name) for role in roles for name in MODALITIES}
    if model.args.mode == "export":
        claim(files)
    else:  # they are in the run's own folder
        adopt(files)
    for path, (role, modality) in files.items():
        weights = roles[role][modality].backbone.state_dict()
        about = describe_backbone(modality, model.args)
        checkpoint.save_safetensors(path, weights, args=args, about=about, seen=seen)
    log.info(f"wrote the four backbones to {folder}")


# -------------------------------------------------------------------------------- --mode search


def search(args: Namespace, make_backbone: Callable, restore: Callable, prepare: Prepare) -> None:
    """Within a modality, by the cosine of the backbone's features. The two modalities share a
    space only after the students' heads, so across them it is the cosine of their logits."""
    output = args.output and output_file(args.output, "nearest.csv")
    first = list_files(args.input, suffixes_for(MODALITIES), "--input")[0]
    asked, found = args.match or [(modalities_in(first) or ["audio"])[0]] * 2

    model: Any  # the backbones by modality, or else the script's `XKD`
    if asked == found:
        model = FeatureExtractor(args, make_backbone, prepare).model
        refuse_if(asked not in model, f"{args.checkpoint} has no {asked} backbone; see --match")
    else:
        is_export = any(Path(args.checkpoint).glob("*.safetensors"))
        has_heads = not is_export and is_run(args.checkpoint)
        refuse_if(not has_heads, f"--match {asked} {found} needs a run: an export has no heads")
        refuse_if(args.weights != "student", f"--match {asked} {found} takes the students' heads")
        model = restore(args)

    def embed_files(source: str, flag: str, modality: str) -> tuple[list[Path], Tensor]:
        def embed(batch: Batch) -> Batch:
            x = prepare(batch[modality].flatten(0, 1), args)  # [files * clips, ...]
            if asked == found:
                vectors = model[modality].features(x)
            else:
                vectors = model.student[modality].head(model.student[modality].backbone.features(x))
            return {"index": batch["index"], "rows": vectors.unflatten(0, (-1, args.clips)).mean(1)}

        paths = PathList(list_files(source, suffixes_for([modality]), flag))
        clips = AnyClips(paths, [modality], args)
        with evaluating(model, args):
            embedded = gather(map(embed, EvalLoader(clips, args, files_a_batch(clips, args))))
        return [paths[index] for index in embedded["index"].tolist()], F.normalize(embedded["rows"])

    queries, query_rows = embed_files(args.input, "--input", asked)
    files, file_rows = embed_files(args.among, "--among", found)
    log.info(f"the {found} of {len(files)} files, by its likeness to the {asked} of --input")

    lines = []
    for query, row in zip(queries, query_rows, strict=True):
        cosines = file_rows @ row
        nearest = cosines.argsort(descending=True, stable=True)[: args.top + 1].tolist()
        if asked == found:  # a file is no answer to itself
            nearest = [index for index in nearest if not files[index].samefile(query)]
        print(f"{query}:")
        for rank, index in enumerate(nearest[: args.top], 1):
            print(f"  {cosines[index]:6.3f}  {files[index]}")
            lines.append([str(query), rank, str(files[index]), round(float(cosines[index]), 6)])
    if output:
        write_csv(output, ["query", "rank", "path", "cosine"], lines)
        log.info(f"wrote {output}")
