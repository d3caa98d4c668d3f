"""Tagging images with the script's model, and exporting it."""

import json
from argparse import Namespace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from common import checkpoint, log
from common.data.files import output_file, write_text
from common.errors import UserError
from common.loader import EvalLoader
from common.methods.tagger.label_files import write_sidecars
from common.methods.tagger.onnx_export import export_onnx
from common.methods.tagger.tag_cells import with_spaces
from common.precision import evaluating
from common.resume import stored_args


def chosen_tags(
    probabilities: Tensor, thresholds: Tensor | float, tags: list[str]
) -> dict[str, float]:
    """The tags that reach their threshold, the most probable first."""
    chosen = (probabilities >= thresholds).nonzero().flatten().tolist()
    scores = {tags[index]: round(float(probabilities[index]), 4) for index in chosen}
    return dict(sorted(scores.items(), key=lambda item: -item[1]))


def tag_images(model: nn.Module, about: dict[str, Any], images: Any, args: Namespace) -> None:
    """Print the tags of `images`, the script's Samples, and write --output and --sidecars."""
    output = args.output and output_file(args.output, "tags.jsonl", b'{"path": ', also=[".json"])
    # A published file, or a run that has had no evaluation, has no fitted threshold.
    thresholds = about.get("threshold", 0.75) if args.threshold is None else args.threshold
    if args.per_tag:
        if "thresholds" not in about or args.threshold is not None:
            raise UserError("--per_tag needs an evaluated checkpoint, and no --threshold")
        thresholds = torch.tensor(about["thresholds"])
    tags = about["tags"]
    if args.spaces:
        tags = [with_spaces(tag) for tag in tags]

    results = {}
    with evaluating(model, args):
        for batch in EvalLoader(images, args, buckets=images.buckets):
            probabilities = model(batch["image"]).sigmoid().cpu()  # [B, tags]
            for index, row in zip(batch["index"].tolist(), probabilities, strict=True):
                results[index] = chosen_tags(row, thresholds, tags)
                text = ", ".join(f"{tag} {score:.2f}" for tag, score in results[index].items())
                print(f"{images.paths[index]}: {text}")

    found = {images.paths[index]: results[index] for index in sorted(results)}
    if output:
        lines = [json.dumps({"path": str(path), "tags": scores}) for path, scores in found.items()]
        write_text(output, "\n".join(lines) + "\n")
    if args.sidecars:
        names = {path: list(scores) for path, scores in found.items()}
        write_sidecars(names, args.sidecar_suffix, args.sidecars)


def export_model(model: Any, about: dict[str, Any], args: Namespace) -> None:
    """Write model.safetensors, model.onnx and tags.txt into a folder, or one kind by its suffix."""
    output = Path(args.output)
    paths = {".safetensors": output / "model.safetensors", ".onnx": output / "model.onnx"}
    tag_list = output / "tags.txt"
    if output.suffix in paths:
        paths = {output.suffix: output}
        tag_list = output.with_suffix(".tags.txt")
    elif output.suffix in (".pt", ".pth", ".ckpt"):
        raise UserError(f"--output: {output} should be a folder, or end in .safetensors or .onnx")
    if tag_list.exists() and not any(output.glob("model.*")) and not output.is_file():
        raise UserError(f"--output: {tag_list} exists, and is not from an export. Move it.")

    write_text(tag_list, "\n".join(about["tags"]) + "\n")
    if path := paths.get(".safetensors"):
        about = about | {"mean": model.mean.flatten().tolist(), "std": model.std.flatten().tolist()}
        checkpoint.save_safetensors(path, model.state_dict(), args=stored_args(args), about=about)
        log.info(f"wrote {path} and {tag_list}")
    if path := paths.get(".onnx"):
        example = torch.rand(3, 3, args.image_size, args.image_size)
        difference = export_onnx(model, example, path)
        log.info(f"wrote {path} and {tag_list}; logits are within {difference:.1g} of PyTorch's")
