"""Using trained backbones: the features of new videos, and files for other programs."""

import functools
import math
from argparse import Namespace
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from torch import nn

from common import checkpoint, distributed, log
from common.data import fingerprints
from common.data.audio import LOG_MEL_MEAN, LOG_MEL_STD
from common.data.files import output_file
from common.data.images import IMAGENET_MEAN, IMAGENET_STD
from common.data.outputs import claim
from common.data.video_index import index_videos
from common.errors import UserError
from common.job import Job
from common.loader import Batch, EvalLoader
from common.methods.xkd.data import MODALITIES, PlainClips, Shapes
from common.methods.xkd.features_file import holds_features_of, write_npz
from common.methods.xkd.model import read_backbones, transformer_size
from common.precision import evaluating
from common.resume import stored_args


def write_features(args: Namespace, make_backbone: Callable, make_clips: type[PlainClips]) -> None:
    """Write `paths`, and a row of features a video for each modality that --checkpoint has."""
    width, _, _ = transformer_size(args.encoder, "encoder")
    is_ours = functools.partial(holds_features_of, source=args.input, width=width)
    output = output_file(args.output or ".", "features.npz", is_ours=is_ours)

    weights = read_backbones(args.checkpoint, args.weights)
    if "weights" in args.given and len(weights) == 1:
        log.warn(f"--weights has no effect: {args.checkpoint} holds one backbone")
    backbones = {modality: make_backbone(modality, args) for modality in weights}
    for modality, backbone in backbones.items():
        checkpoint.load_weights(backbone, weights[modality], args.checkpoint)
    model = nn.ModuleDict(backbones).to(distributed.device())

    videos = index_videos(args.input, "--input", args, need_sound="audio" in weights)
    clips = make_clips(videos, args, args.clips, sound="audio" in weights)
    clips.reader.copies = None  # each file is read once, so --transcode would not pay
    videos_a_batch = math.ceil(min(args.batch_size, 32) / args.clips)
    loader = EvalLoader(clips, args, videos_a_batch)

    def compute(batch: Batch) -> list[dict[str, Any]]:
        inputs = clips.inputs(batch)
        rows: list[dict[str, Any]] = [{} for _ in batch["index"]]
        for modality, backbone in backbones.items():
            features = backbone.features(inputs[modality])  # [videos * clips, D]
            features = features.unflatten(0, (-1, args.clips)).mean(1)  # [videos, D]
            for row, values in zip(rows, features.cpu().numpy(), strict=True):
                row[modality] = values
        return rows

    def rows_with_paths() -> Iterator[dict[str, Any]]:
        for row in job.rows():  # these hold no paths, since the videos may move in between
            yield {"paths": str(videos.paths[row["index"]]), **row}

    identity = [fingerprints.of_weights(model), fingerprints.of_inputs(videos.paths, args.input)]
    with Job(output, args, identity) as job, evaluating(model, args):
        for _ in job.run(loader, compute):
            pass  # the job keeps the rows
        if distributed.is_main():
            shapes = write_npz(output, ["paths", *backbones], rows_with_paths)
            sizes = ", ".join(f"{modality} {shapes[modality]}" for modality in backbones)
            log.info(f"wrote {output}: paths, {sizes}")


def claim_backbones(folder: Path) -> None:
    """Refuse a folder in which `write_backbones` would replace a file that is not ours."""
    roles = ("student", "teacher")
    paths = [_backbone_path(folder, modality, role) for role in roles for modality in MODALITIES]
    claim(paths, is_ours=_is_backbone)


def _backbone_path(folder: Path, modality: str, role: str) -> Path:
    return folder / f"{modality}_{role}.safetensors"


def _is_backbone(path: Path) -> bool:
    """Whether a file has the fields that `write_backbones` gives it."""
    try:
        saved = checkpoint.load(path, verify=False)
    except UserError:
        return False
    match saved:
        case {"format": int(), "args": {"method": "xkd"}, "about": {"backbone": dict()}}:
            return True
    return False


def write_backbones(model: Any, folder: Path) -> None:
    """The script's `XKD` as four files with the published keys. Each also holds the flags, and the
    size and normalisation of its input."""
    shapes = Shapes(model.args)
    width, depth, heads = transformer_size(model.args.encoder, "encoder")
    mean = {"video": IMAGENET_MEAN, "audio": LOG_MEL_MEAN}
    std = {"video": IMAGENET_STD, "audio": LOG_MEL_STD}
    for role, networks in (("student", model.student), ("teacher", model.teacher)):
        for modality, network in networks.items():
            geometry = {"sizes": shapes.global_view[modality], "patch": shapes.patch[modality]}
            arguments = {**geometry, "width": width, "depth": depth, "heads": heads}
            about = {"backbone": arguments, "mean": mean[modality], "std": std[modality]}
            path = _backbone_path(folder, modality, role)
            weights = network.backbone.state_dict()
            checkpoint.save_safetensors(path, weights, args=stored_args(model.args), about=about)
    log.info(f"wrote the four backbones to {folder}")
