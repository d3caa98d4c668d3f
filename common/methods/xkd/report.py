"""What an evaluation shows beside its scores: baselines, reconstructions, a collapse warning."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from common import log
from common.loader import as_batch, examples
from common.methods.xkd.data import MODALITIES, PlainClips, as_picture
from common.methods.xkd.model import moments, patchify, unpatchify
from common.precision import evaluating
from common.report import Picture
from common.run import Run


def draw_chance(run: Run, labels: Tensor, probe_chance: float | None) -> None:
    """The baselines of the validation curves. Without classes, each clip has its own label."""
    sizes = labels.unique(return_counts=True)[1].tolist()  # the clips of each label
    clips = len(labels)

    def chance_of_a_hit(draws: int) -> float:
        draws = min(draws, clips)
        misses = sum(size * math.comb(clips - size, draws) for size in sizes)
        return 1 - misses / (clips * math.comb(clips, draws))

    run.draw_baseline("pair_gap", 0, "chance")
    for name, draws in {"a2v_r1": 1, "v2a_r1": 1, "a2v_r5": 5, "v2a_r5": 5}.items():
        run.draw_baseline(name, chance_of_a_hit(draws), "chance")
    if probe_chance is not None:
        for name in ("video_probe", "audio_probe"):
            run.draw_baseline(name, probe_chance, "the largest training class")


def pictures(model: Any, val: PlainClips) -> list[Picture]:
    """What the script's `XKD` reconstructs: animated for video, and still for spectrograms."""
    rng = np.random.default_rng(0)
    result = []
    for sample in examples(val, 4):
        name = val.videos.paths[sample["index"]].name
        for modality, view in val.inputs(as_batch([sample])).items():
            backbone = model.student[modality].backbone
            patches = patchify(view, backbone.patch)  # [1, N, values]
            order = torch.tensor(rng.permutation(patches.shape[1])[None], device=view.device)
            visible = order[:, : model.visible[modality]]  # [1, V]
            hidden = order[0, model.visible[modality] :]  # [N - V]
            with evaluating(model, model.args):
                predicted = model.decoders[modality](backbone(view, visible), order).float()
            if model.args.norm_pix_loss:  # it predicts standardised patches; borrow true moments
                mean, deviation = moments(patches[:, hidden])
                predicted = predicted * deviation + mean

            masked = patches.index_fill(1, hidden, 0)
            filled = patches.index_copy(1, hidden, predicted)
            sizes = view.shape[2:]
            panels = [unpatchify(each, backbone.patch, sizes) for each in (patches, masked, filled)]
            caption = f"{name}, {modality}: input, masked, reconstructed"
            result.append(Picture(as_picture(panels), caption))
    return result


def warn_of_collapse(metrics: dict[str, float], outputs: int) -> None:
    """`outputs` is the number of logits that a head gives."""
    uniform = math.log(outputs)
    for modality in MODALITIES:
        entropy = metrics[f"entropy_{modality}"]
        if metrics[f"batch_entropy_{modality}"] - entropy < 0.1:
            remedy = "lower" if entropy > uniform / 2 else "raise"
            log.warn(
                f"the {modality} teacher has collapsed: all clips get nearly the same target "
                f"(entropy {entropy:.2f}; uniform is {uniform:.2f}). If this lasts, {remedy} "
                f"--{modality}_teacher_temp, and check that sound and picture belong together."
            )
