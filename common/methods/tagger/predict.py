"""Tagging images with the script's model, and exporting it."""

import contextlib
import json
import os
import sys
from argparse import Namespace
from collections.abc import Callable, Iterable
from numbers import Real
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from common import checkpoint, distributed, log
from common.cache import cache_folder
from common.data import fingerprints, splits
from common.data.files import PathList, output_file, write_atomically, write_text
from common.data.outputs import check_writable, claim
from common.data.parallel import shared_by_ranks
from common.data.tags.tag_cells import with_spaces
from common.errors import RunError, UserError, refuse_if, require
from common.job import Job
from common.loader import Batch, EvalLoader
from common.methods.tagger.labels import listed_names, warn_of_unknown, without
from common.methods.tagger.sidecars import Sidecars
from common.precision import evaluating
from common.predictor import Predictor
from common.resume import stored_args

_Row = dict[str, Any]  # an image's "path" and "tags". The loader adds its "index".
UNFITTED = 0.75  # the threshold of a published file, or of a run that has had no evaluation


def chosen_tags(
    probabilities: Tensor, thresholds: Tensor | float, tags: list[str]
) -> dict[str, float]:
    """The tags that reach their threshold, the most probable first."""
    chosen = (probabilities >= thresholds).nonzero().flatten().tolist()
    scores = {tags[index]: round(float(probabilities[index]), 4) for index in chosen}
    return dict(sorted(scores.items(), key=lambda item: -item[1]))


class TagPredictor(Predictor):
    """What the script's `load` returns. `samples` is its Samples, and `.tags` names the outputs."""

    def __init__(
        self, model: nn.Module, about: dict[str, Any], samples: Callable[..., Any], args: Namespace
    ) -> None:
        super().__init__(model, args)
        self.tags: list[str] = about["tags"]
        self._about = about
        self._samples = samples

    def predict(
        self,
        images: Iterable[Any],
        threshold: float | None = None,
        per_tag: bool = False,
        spaces: bool = False,
        exclude_tags: Iterable[str | Path] = (),
    ) -> list[dict[str, float]]:
        """{tag: probability} for each image, the most probable first, as --mode predict gives.

        An image is a path, a Pillow image, a uint8 array [H, W, 3] or a uint8 tensor [3, H, W].
        """
        is_share = threshold is None or (isinstance(threshold, Real) and 0 <= threshold <= 1)
        refuse_if(not is_share, f"threshold: expected a number from 0 to 1, not {threshold!r}")
        refuse_if(isinstance(exclude_tags, str | Path), "exclude_tags takes a list")
        found = {}
        with self.running():
            excluded = listed_names(exclude_tags)
            tag = _tagging(self.model, self._about, threshold, per_tag, spaces, excluded)
            samples = self._samples(self.listed(images), self.args)
            for batch in self.batches(samples, self.args.batch_size, samples.buckets):
                found.update(tag(batch))
        return [found[index] for index in range(len(samples))]


def tag_images(
    model: nn.Module,
    about: dict[str, Any],
    images: Any,
    args: Namespace,
    outputs: list[Path],
) -> None:
    """Print the tags of `images`, the script's Samples, and write --output and --sidecars.

    `outputs` is the result of `claim_predictions`.
    """
    paths = images.paths
    excluded = args.exclude_tags if "exclude_tags" in args.given else None  # not the run's own
    tag = _tagging(model, about, args.threshold, args.per_tag, args.spaces, excluded or [])

    def compute(batch: Batch) -> list[_Row]:
        return [{"path": str(paths[index]), "tags": tags} for index, tags in tag(batch).items()]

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


def _tagging(
    model: nn.Module,
    about: dict[str, Any],
    threshold: float | None,
    per_tag: bool,
    spaces: bool,
    excluded: list[str],
) -> Callable[[Batch], dict[int, dict[str, float]]]:
    """A function from a batch to the tags of its images, by their index."""
    tags = about["tags"]
    if per_tag:
        if "thresholds" not in about or threshold is not None:
            raise UserError("--per_tag needs an evaluated checkpoint, and no --threshold")
        thresholds = torch.tensor(about["thresholds"])
    else:
        threshold = about.get("threshold", UNFITTED) if threshold is None else threshold
        thresholds = torch.full([len(tags)], float(threshold))
    if excluded:
        warn_of_unknown(excluded, about.get("all_tags") or tags)
        kept = set(without(tags, excluded))
        thresholds[torch.tensor([tag not in kept for tag in tags])] = torch.inf
    names = [with_spaces(tag) for tag in tags] if spaces else tags

    def tag(batch: Batch) -> dict[int, dict[str, float]]:
        probabilities = model(batch["image"]).sigmoid().cpu()  # [B, tags]
        pairs = zip(batch["index"].tolist(), probabilities, strict=True)
        return {index: chosen_tags(row, thresholds, names) for index, row in pairs}

    return tag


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
    model: Any, about: dict[str, Any], args: Namespace, paths: dict[str, Path]
) -> None:
    """Write model.safetensors, model.onnx and tags.txt into a folder, or one kind by its suffix.

    `paths` is the result of `claim_export`.
    """
    tag_list = paths[".txt"]
    write_text(tag_list, "\n".join(about["tags"]) + "\n")
    if path := paths.get(".safetensors"):
        about = about | {"mean": model.mean.flatten().tolist(), "std": model.std.flatten().tolist()}
        about["backbone"] = getattr(model.backbone, "spec", None)  # an edited one may have none
        fields = {"args": stored_args(args), "seen": splits.seen_by(args.checkpoint)}
        checkpoint.save_safetensors(path, model.state_dict(), about=about, **fields)
        log.info(f"wrote {path} and {tag_list}")
    if path := paths.get(".onnx"):
        example = torch.rand(3, 3, args.image_size, args.image_size)
        difference = export_onnx(model, example, path, _onnx_metadata(about, args))
        log.info(f"wrote {path} and {tag_list}; logits are within {difference:.1g} of PyTorch's")
        if args.arb:
            log.warn(
                f"{path} takes squares, but with --arb the model learned from images in their own "
                "shape. Its tags will differ from those of --mode predict."
            )


def _onnx_metadata(about: dict[str, Any], args: Namespace) -> dict[str, Any]:
    """What a program needs besides the graph, which normalises its input itself."""
    threshold = about.get("threshold", UNFITTED)
    return {
        "tags": about["tags"],
        "threshold": threshold,
        "thresholds": about.get("thresholds", [threshold] * len(about["tags"])),
        "size": [args.image_size, args.image_size],
        "resample": "bicubic" if args.arb else "bilinear",
        "arb": bool(args.arb),
    }


# ----------------------------------------------------------------------------------------- ONNX


def export_onnx(model: nn.Module, example: Tensor, path: Path, metadata: dict[str, Any]) -> float:
    """Export `input` -> `output` with a free batch size. Return the largest difference from
    PyTorch on `example`, which needs three rows: two are traced, and all three are checked.
    Each value of `metadata` is stored as JSON."""
    for package in ("onnx", "onnxscript", "onnxruntime"):
        runtime = require(package, "ONNX export (the packages onnx, onnxscript and onnxruntime)")
    model = model.cpu().eval()
    with contextlib.redirect_stdout(sys.stderr):
        program = torch.onnx.export(
            model,
            (example[:2],),
            input_names=["input"],
            output_names=["output"],
            dynamic_shapes=({0: "batch"},),
            dynamo=True,
            verbose=False,
        )
    assert program is not None
    proto = program.model_proto
    for key, value in metadata.items():
        proto.metadata_props.add(key=key, value=json.dumps(value))
    data = proto.SerializeToString()
    session = runtime.InferenceSession(data, providers=["CPUExecutionProvider"])
    with torch.no_grad():
        expected = model(example)
    actual = torch.from_numpy(session.run(None, {"input": example.numpy()})[0])
    difference = float((actual - expected).abs().max())
    if not difference <= 1e-3 * max(1.0, float(expected.abs().max())):
        raise RunError(f"the ONNX model differs from PyTorch's by {difference:.2g}; not written")
    with write_atomically(path) as temporary:
        temporary.write_bytes(data)
    return difference


# --------------------------------------------------------- claiming the output, before the work


def claim_per_tag(args: Namespace) -> Path | None:
    """The file for eval's --output, if that is given."""
    return output_file(args.output, "per_tag.csv") if args.output else None


def claim_suspects(per_tag: Path) -> Path:
    """The table of suspect labels that goes beside eval's `per_tag` file."""
    prefix = "" if per_tag.name == "per_tag.csv" else f"{per_tag.stem}."
    path = per_tag.with_name(f"{prefix}suspect_labels.csv")
    claim([path])
    return path


def claim_predictions(images: Iterable[Path], args: Namespace) -> list[Path]:
    """Check the images' --sidecars, and return the file for --output, if that is given."""
    outputs = []
    if args.output:
        outputs = [output_file(args.output, "tags.jsonl", also=[".json"])]
    if args.sidecars:
        inputs = [Path(path) for path in (args.class_map, args.word_vectors, args.config) if path]
        with shared_by_ranks():
            Sidecars(args.sidecar_suffix, args.sidecars).check(images, [*outputs, *inputs])
    return outputs


def claim_export(args: Namespace) -> dict[str, Path]:
    """The files to export, by suffix: all three in a folder, or one model with its tags."""
    output = Path(args.output)
    if output.suffix in (".pt", ".pth", ".ckpt"):
        raise UserError(f"--output: {output} should be a folder, or end in .safetensors or .onnx")
    if output.suffix in (".safetensors", ".onnx"):
        paths = {output.suffix: output, ".txt": output.with_suffix(".tags.txt")}
    else:
        files = [output / name for name in ("model.safetensors", "model.onnx", "tags.txt")]
        paths = {file.suffix: file for file in files}
    claim(paths.values())
    return paths
