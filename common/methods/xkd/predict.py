"""Using trained backbones: the features of new videos, and files for other programs."""

import math
from argparse import Namespace
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from common import checkpoint, distributed, log
from common.data.arrays import write_arrays
from common.data.audio import LOG_MEL_MEAN, LOG_MEL_STD
from common.data.files import output_file
from common.data.images import IMAGENET_MEAN, IMAGENET_STD
from common.data.video_index import index_videos
from common.loader import EvalLoader
from common.methods.xkd.data import PlainClips, Shapes
from common.methods.xkd.model import read_backbones, transformer_size
from common.precision import evaluating
from common.resume import stored_args


def write_features(args: Namespace, make_backbone: Callable, make_clips: type[PlainClips]) -> None:
    """Write `paths`, and a row of features a video for each modality that --checkpoint has."""
    output = output_file(args.output or ".", "features.npz")
    weights = read_backbones(args.checkpoint, args.weights)
    if "weights" in args.given and len(weights) == 1:
        log.warn(f"--weights has no effect: {args.checkpoint} holds one backbone")
    videos = index_videos(args.input, "--input", args, need_sound="audio" in weights)
    clips = make_clips(videos, args, args.clips, sound="audio" in weights)
    clips.reader.copies = None  # each file is read once, so --transcode would not pay

    backbones = {modality: make_backbone(modality, args) for modality in weights}
    for modality, backbone in backbones.items():
        checkpoint.load_weights(backbone, weights[modality], args.checkpoint)

    paths: list[str] = []
    features: dict[str, list[Tensor]] = {modality: [] for modality in backbones}
    videos_a_batch = math.ceil(min(args.batch_size, 32) / args.clips)
    with evaluating(nn.ModuleDict(backbones).to(distributed.device()), args):
        for batch in EvalLoader(clips, args, videos_a_batch):
            inputs = clips.inputs(batch)
            paths += [str(videos.paths[index]) for index in batch["index"].tolist()]
            for modality, backbone in backbones.items():
                rows = backbone.features(inputs[modality])  # [videos * clips, D]
                rows = rows.unflatten(0, (-1, args.clips)).mean(1)  # [videos, D]
                features[modality].append(rows.cpu())

    arrays = {modality: torch.cat(rows).numpy() for modality, rows in features.items()}
    write_arrays(output, paths=paths, **arrays)
    shapes = ", ".join(f"{modality} {list(array.shape)}" for modality, array in arrays.items())
    log.info(f"wrote {output}: paths, {shapes}")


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
            path = folder / f"{modality}_{role}.safetensors"
            weights = network.backbone.state_dict()
            checkpoint.save_safetensors(path, weights, args=stored_args(model.args), about=about)
    log.info(f"wrote the four backbones to {folder}")
