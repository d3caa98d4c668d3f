"""Claiming the files that eval, predict and export write, before their work."""

from argparse import Namespace
from collections.abc import Iterable
from pathlib import Path

from common.data.files import output_file
from common.data.outputs import claim
from common.data.parallel import shared_by_ranks
from common.errors import UserError
from common.methods.tagger.sidecars import Sidecars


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
