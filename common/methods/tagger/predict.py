"""From logits to tags, and writing them as rows and sidecars. Writing a model's exports."""

import io
import json
import logging
import os
import re
import textwrap
from argparse import Namespace
from collections.abc import Iterable, Sequence
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from common import checkpoint, distributed, log, resume
from common.data import files, images, label_files, outputs, splits, tables
from common.errors import UserError, refuse_if, require
from common.methods.tagger.data import listed_names, warn_of_unknown, without
from common.methods.tagger.transforms import bucket_size

Row = dict[str, Any]  # an image's "path" and "tags". The loader adds its "index".
UNFITTED = 0.75  # the threshold of a published file, or of a run that has had no evaluation
_OTHER_FORM = re.compile(
    r"""\[(?!"[^][{}]*"\]\Z) | \{ | \(['"] | <[?\w]{2}  # a list, an object or XML
    | (?=.*[ \t]) [-\d\s.e]+ \Z  # class numbers, or YOLO's boxes
    | (?=[^,\n]*$) (.*\w\w\s*[;|\t] | (?=.*_).*[ ])  # one line: sky;tree, or sky long_hair
    """,
    re.VERBOSE,
)


class Chooser:
    """Picks the tags that reach their threshold, or the one best class. `about` is the model's."""

    def __init__(
        self,
        about: dict[str, Any],
        threshold: float | None = None,
        per_tag: bool = False,
        spaces: bool = False,
        exclude_tags: Iterable[str | Path] | None = None,
    ) -> None:
        refuse_if(not 0 <= (threshold or 0) <= 1, "threshold: expected a number from 0 to 1")
        refuse_if(isinstance(exclude_tags, str | Path), "exclude_tags takes a list")
        refuse_if(
            per_tag and (not about.get("thresholds") or threshold is not None),
            "--per_tag needs an evaluated checkpoint, and no --threshold",
        )
        tags, excluded = about["tags"], listed_names(exclude_tags or [])
        warn_of_unknown(excluded, about.get("all_tags") or tags)
        kept = set(without(tags, excluded))
        self._most = None
        if threshold is None and not (about.get("multi_label", True) or per_tag):
            threshold, self._most = 0, 1
        threshold = about.get("threshold", UNFITTED) if threshold is None else float(threshold)
        self._thresholds = torch.tensor(about["thresholds"] if per_tag else [threshold] * len(tags))
        self._thresholds[[tag not in kept for tag in tags]] = torch.inf
        self._names = [label_files.with_spaces(tag) for tag in tags] if spaces else tags

    def choose(self, logits: Tensor) -> list[dict[str, float]]:
        """[B, tags] -> {tag: probability} for each image, the most probable first."""
        found = []
        for row in logits.sigmoid().cpu():
            chosen = (row >= self._thresholds).nonzero().flatten().tolist()
            scores = {self._names[tag]: round(float(row[tag]), 4) for tag in chosen}
            found.append(dict(sorted(scores.items(), key=lambda item: -item[1])[: self._most]))
        return found


def deliver(rows: Iterable[Row], args: Namespace) -> None:
    """Print each row as it comes, and write its sidecar."""
    for row in rows:
        text = ", ".join(f"{tag} {score:.2f}" for tag, score in row["tags"].items())
        print(f"{row['path']}: {text}", flush=True)
        if args.sidecars:
            write_sidecar(Path(row["path"]), list(row["tags"]), args)


def write_rows(output: Path, rows: Iterable[Row], paths: files.PathList) -> None:
    with files.write_atomically(output) as temporary, temporary.open("w") as file:
        for row in rows:
            path = paths[row["index"]]  # the input may have moved since the row was made
            file.write(json.dumps({"path": str(path), "tags": row["tags"]}) + "\n")


# ------------------------------------------------------------------------------------- sidecars


def check_sidecars(paths: files.PathList, args: Namespace) -> set[int]:
    """Refuse unless every sidecar is safe to write. Return the images that keep the one they have.

    All ranks call this.
    """
    suffix = args.sidecar_suffix
    is_image = suffix.lower() in {*images.IMAGE_SUFFIXES, ".svg"}
    refuse_if(is_image, f"--sidecars: a {suffix} file is an image. Give another --sidecar_suffix.")
    named = (args.output, args.class_map, args.word_vectors, args.config)
    in_use = {os.path.realpath(path) for path in named if path}

    def to_write(image: Path) -> Path | None:
        sidecar = label_files.find_sidecar(image, suffix)
        is_used = os.path.realpath(sidecar) in in_use
        refuse_if(is_used, f"--sidecars: {sidecar} is in use by another flag of this command")
        if args.sidecars == "new" and os.path.lexists(sidecar):
            return None
        outputs.check_writable(sidecar, "--sidecars")
        text = tables.read_text(sidecar).strip() if sidecar.exists() else ""  # refuses binary
        refuse_if(
            args.sidecars == "append" and _OTHER_FORM.match(text),
            f"--sidecars append: {sidecar} does not list its tags between commas or on lines, so "
            "adding some would spoil it. Give another --sidecar_suffix, or use --output.",
        )
        return sidecar

    sidecars = distributed.shared_map(to_write, paths)
    written = set(sidecars) - {None}
    served: dict[Path | None, Path] = {}
    for image, own in zip(paths, sidecars, strict=True):
        # Once a.txt is written, it serves a.png too, even if that has a.png.txt.
        for sidecar in {own, image.with_suffix(suffix)} & written:
            other = served.setdefault(sidecar, image)
            refuse_if(other != image, f"--sidecars: {other} and {image} would share {sidecar}")
    kept = {index for index, sidecar in enumerate(sidecars) if sidecar is None}
    if kept:
        log.warn(f"kept {len(kept)} existing sidecars. To change them: --sidecars append/overwrite")
    return kept


def write_sidecar(image: Path, tags: Sequence[str], args: Namespace) -> None:
    """Doing this twice changes nothing more, so a stopped job may repeat it."""
    sidecar = label_files.find_sidecar(image, args.sidecar_suffix)
    if args.sidecars == "new" and os.path.lexists(sidecar):
        return
    old = tables.read_text(sidecar) if args.sidecars == "append" and sidecar.exists() else ""
    files.write_text(sidecar, label_files.sidecar_text(tags, old))


# --------------------------------------------------------------------------------------- export


def claim_export(output: str) -> dict[str, Path]:
    """The files to export, by suffix: all three in a folder, or one model with its tags."""
    path = files.output_file(output, "model.safetensors", also=[".onnx"])
    if path == Path(output):
        paths = [path, path.with_suffix(".tags.txt")]
    else:
        paths = [path, path.with_suffix(".onnx"), path.with_name("tags.txt")]
    outputs.claim(paths)
    return {path.suffix.lower(): path for path in paths}


def export(model: Any, about: dict[str, Any], paths: dict[str, Path], args: Namespace) -> None:
    with files.together():
        files.write_text(paths[".txt"], "\n".join(about["tags"]) + "\n")
        if path := paths.get(".safetensors"):
            fields = {"args": resume.stored_args(args), "seen": splits.seen_by(args.checkpoint)}
            checkpoint.save_safetensors(path, model.state_dict(), about=about, **fields)
        if path := paths.get(".onnx"):
            with files.write_atomically(path) as temporary:
                temporary.write_bytes(_as_onnx(model.cpu(), about, args))
    log.info(f"wrote {', '.join(map(str, paths.values()))}")


@torch.no_grad()
def _as_onnx(model: Any, about: dict[str, Any], args: Namespace) -> bytes:
    """A graph that computes what the model does, at any batch size and, with --arb, any shape."""
    for package in ("onnx", "onnxscript", "onnxruntime"):
        runtime = require(package, "ONNX export (the packages onnx, onnxscript and onnxruntime)")
    side, threshold = args.image_size, about.get("threshold", UNFITTED)
    metadata = {  # what a program needs besides the graph, which normalises its input itself
        "tags": about["tags"],
        "threshold": threshold,
        "thresholds": about.get("thresholds") or [threshold] * len(about["tags"]),
        "size": [side, side],
        "resample": "bicubic" if args.arb else "bilinear",
        "arb": bool(args.arb),
        "multi_label": about["multi_label"],
        "white": args.white,
    }
    axes = {0: "batch", 2: "height", 3: "width"} if args.arb else {0: "batch"}
    ratios = [(4, 3), (1, 1), (3, 1), (2, 3)]
    sizes = [bucket_size(ratio, side) for ratio in ratios] if args.arb else [(side, side)]
    examples = [torch.rand(3, 3, height, width) for width, height in sizes]
    options: dict[str, Any] = {"input_names": ["input"], "output_names": ["output"]}
    options["dynamic_shapes"] = (axes,)
    logging.disable()  # the exporter would print thousands of lines, and its error says as much
    try:
        with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
            program: Any = torch.onnx.export(model, (examples[0],), **options)
        program.model.metadata_props.update({key: json.dumps(x) for key, x in metadata.items()})
        graph = program.model_proto.SerializeToString()
        session = runtime.InferenceSession(graph, providers=["CPUExecutionProvider"])
        for pixels in (example[:2] for example in examples):  # another batch size than was traced
            expected = model(pixels).numpy()
            difference = abs(session.run(None, {"input": pixels.numpy()})[0] - expected).max()
            if not difference <= 1e-3 * max(1, abs(expected).max()):
                raise ValueError(f"its outputs differ by {difference:.2g}")
    except Exception as error:  # the exporter and the runtime each have many kinds of their own
        reason = textwrap.shorten(str(error.__cause__ or error), 100)
        raise UserError(
            f"{args.model_name} cannot be exported to ONNX{' with --arb' if args.arb else ''} "
            f"({reason}). For the weights alone, give an --output that ends in .safetensors"
        ) from error
    return graph
