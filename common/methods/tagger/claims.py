"""Claiming the files that eval, predict and export write, before their work.

A file that has no receipt is ours only if its content proves it.
"""

import json
import re
from argparse import Namespace
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from common import checkpoint
from common.data.files import output_file
from common.data.outputs import claim
from common.data.parallel import shared_by_ranks
from common.data.tables import read_own_csv
from common.errors import UserError, require
from common.methods.tagger.onnx_export import is_signed
from common.methods.tagger.sidecars import Sidecars

_PER_TAG_HEADER = "tag,positives,ap,precision,recall,f1,best_f1,best_threshold"
_PER_TAG_NUMBERS = re.compile(r"0,,,,,,|[1-9]\d*(,([01]\.\d{1,6}|\d(\.\d)?e-0\d)){6}")
_SUSPECTS_HEADER = "image,tag,label,probability,margin"
_SUSPECTS_NUMBERS = re.compile(r"[01],[01]\.\d{1,4},-?\d+\.\d{1,4}")
# The exporter notes the class that each node came from.
_ONNX_MARK = re.compile(r"'common\.(nets\.backbones|methods\.tagger\.model)\.Backbone'")


def claim_per_tag(args: Namespace) -> Path | None:
    """The file for eval's --output, if that is given."""
    return output_file(args.output, "per_tag.csv", is_ours=_is_per_tag) if args.output else None


def claim_suspects(per_tag: Path) -> Path:
    """The table of suspect labels that goes beside eval's `per_tag` file."""
    prefix = "" if per_tag.name == "per_tag.csv" else f"{per_tag.stem}."
    path = per_tag.with_name(f"{prefix}suspect_labels.csv")
    claim([path], is_ours=_is_suspects)
    return path


def claim_predictions(images: Iterable[Path], args: Namespace) -> list[Path]:
    """Check the images' --sidecars, and return the file for --output, if that is given."""
    outputs = []
    if args.output:
        outputs = [output_file(args.output, "tags.jsonl", also=[".json"], is_ours=_is_predictions)]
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
    is_one_model = output.suffix in (".safetensors", ".onnx")
    model = output if is_one_model else output / "model"
    weights = model.with_suffix(".safetensors")
    graph = model.with_suffix(".onnx")
    if is_one_model:
        paths = {output.suffix: output, ".txt": output.with_suffix(".tags.txt")}
    else:
        paths = {".safetensors": weights, ".onnx": graph, ".txt": output / "tags.txt"}

    def is_ours(path: Path) -> bool:
        if path == weights:
            return bool(_stored_tags(weights))
        if path == graph:
            return _is_our_graph(graph)
        # Anyone may list tags. Ours are those of the export beside them. A graph may name none.
        lists = [_stored_tags(weights)]
        if _is_our_graph(graph):
            lists.append(_stored_tags(checkpoint.find(args.checkpoint)))
        return any(path.read_bytes() == ("\n".join(tags) + "\n").encode() for tags in lists if tags)

    claim(paths.values(), is_ours=is_ours)
    return paths


def _stored_tags(path: Path) -> list[str]:
    """The tags in a tagger's checkpoint or export. Any other file has none."""
    try:
        saved = checkpoint.load(path, verify=False)
    except UserError:
        return []
    match saved:
        case {"format": int(), "args": {"method": "tagger"}, "about": {"tags": list(tags)}}:
            return tags
    return []


def _is_our_graph(path: Path) -> bool:
    if not path.is_file():
        return False
    onnx = require("onnx", f"checking {path}")
    try:
        model = onnx.load(path, load_external_data=False)
    except require("google.protobuf.message", f"checking {path}").DecodeError:
        return False
    ends = [value.name for value in [*model.graph.input, *model.graph.output]]
    notes = (note.value for node in model.graph.node for note in node.metadata_props)
    metadata = {entry.key: entry.value for entry in model.metadata_props}  # older ones have none
    is_untouched = model.producer_name == "pytorch" and (not metadata or is_signed(metadata))
    return is_untouched and ends == ["input", "output"] and any(map(_ONNX_MARK.search, notes))


def _is_per_tag(path: Path) -> bool:
    rows = [",".join(cells[1:]) for cells in read_own_csv(path, _PER_TAG_HEADER)]
    return bool(rows) and all(map(_PER_TAG_NUMBERS.fullmatch, rows))


def _is_suspects(path: Path) -> bool:
    rows = [",".join(cells[2:]) for cells in read_own_csv(path, _SUSPECTS_HEADER)]
    return bool(rows) and all(map(_SUSPECTS_NUMBERS.fullmatch, rows))


def _is_predictions(path: Path) -> bool:
    with path.open("rb") as file:
        return all(map(_is_prediction, file))


def _is_prediction(line: bytes) -> bool:
    """Whether we would write this very line, given its path and scores."""
    try:
        row: Any = json.loads(line)
        scores = {tag: round(float(score), 4) for tag, score in row["tags"].items()}
        ranked = dict(sorted(scores.items(), key=lambda item: -item[1]))
        ours = json.dumps({"path": str(row["path"]), "tags": ranked}) + "\n"
    except (ValueError, LookupError, TypeError, AttributeError, OverflowError, RecursionError):
        return False
    return line == ours.encode() and all(0 <= score <= 1 for score in scores.values())
