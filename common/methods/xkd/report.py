"""For the report: baselines, pretraining's reconstructions, and a classifier's mistakes."""

import math
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from common import distributed, log, report
from common.data.images import IMAGENET_MEAN, IMAGENET_STD
from common.methods.xkd.media import MODALITIES
from common.methods.xkd.model import patchify
from common.methods.xkd.sound import log_mel
from common.precision import evaluating
from common.report import Picture
from common.run import Run

_MISTAKES = 8


def draw_chance(run: Run, labels: Tensor, probe_chance: float | None) -> None:
    """The baselines of the validation curves. Without classes, each clip has its own label."""
    from scipy.stats import hypergeom

    alike = (labels[:, None] == labels).sum(1)  # for each clip, the number that would be a hit
    for draws in (1, 5):
        chance = hypergeom.sf(0, len(labels), alike, min(draws, len(labels))).mean()
        run.draw_baseline(f"a2v_r{draws}", chance, "chance")
        run.draw_baseline(f"v2a_r{draws}", chance, "chance")
    run.draw_baseline("pair_gap", 0, "chance")
    if probe_chance is not None:
        run.draw_baseline("video_probe", probe_chance, "the largest training class")
        run.draw_baseline("audio_probe", probe_chance, "the largest training class")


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


def reconstruction(model: Any, modality: str, view: Tensor, name: str) -> Picture:
    """What the script's `XKD` makes of one clip's `view` when it is masked."""
    backbone, count = model.students[modality].backbone, model.visible[modality]
    places = torch.arange(view.numel(), device=view.device).view_as(view)
    places = patchify(places, backbone.patch)[0]  # [N, values]: where in `view` each value lies
    order = view.new_tensor(np.random.default_rng(0).permutation(len(places))).long()[None]
    hidden = places[order[:, count:]]  # [1, N - V, values]
    with evaluating(model, model.args):
        predicted = model.decoders[modality](backbone(view, order[:, :count]), order).float()
    if model.args.norm_pix_loss:  # it predicts standardised patches; borrow the true moments
        deviation, mean = torch.std_mean(view.take(hidden), -1, keepdim=True)
        predicted = predicted * deviation + mean

    panels = torch.cat([view, view.put(hidden, 0 * predicted), view.put(hidden, predicted)])
    caption = f"{name}, {modality}: input, masked, reconstructed"
    if modality == "audio":
        return Picture(_spectrograms(panels), caption)
    mean, std = view.new_tensor([IMAGENET_MEAN, IMAGENET_STD]).view(2, 3, 1, 1)
    return Picture(report.animation(panels.transpose(1, 2) * std + mean), caption)


def _spectrograms(x: Tensor) -> Image.Image:
    """[panels, 1, mel, time] in grey, with the lowest band at the bottom."""
    low, high = x[0].min(), x[0].max()
    return report.side_by_side((x.flip(2).expand(-1, 3, -1, -1) - low) / (high - low + 1e-6), 128)


# ---------------------------------------------------------------------------------- fine-tuning


def show_classifier(run: Run, metrics: dict, source: Any, classes: list, scored: dict) -> None:
    """The baselines, the confusion matrix and the surest mistakes on a `data.Side`. A mistake is a
    file whose best class is none of its labels."""
    if "mAP" in metrics:
        run.compare("mAP", metrics["mAP"], metrics["mAP_chance"], "random scores")
    else:
        largest = metrics["largest_class"]
        run.compare("top1", metrics["top1"], largest, "always giving the largest training class")
        run.draw_baseline("top5", metrics["largest_5_classes"], "the five largest training classes")
    if not (run.eval_due and distributed.is_main()):
        return
    args, labels = run.args, scored["label"]
    is_true = labels if labels.ndim == 2 else F.one_hot(labels, len(classes)).bool()
    sureness, given = scored["scores"].max(1)
    is_right = is_true[torch.arange(len(given)), given]
    if run.test_due:  # a figure is too slow for every evaluation
        files, true = is_true.nonzero().T  # a mistake counts for each of its file's labels
        counted = ~is_right[files] | (true == given[files])
        matrix = report.confusion_matrix(true[counted], given[files][counted], classes)
        run.show("Confusion matrix", [matrix])

    pictures = []
    order = sureness.argsort(descending=True, stable=True)
    for row in order[~is_right[order]][:_MISTAKES].tolist():
        index = int(scored["index"][row])
        if args.modality == "video":
            frames = torch.from_numpy(source.pictures(index, 0.5))
            shown: Any = report.animation(frames.permute(0, 3, 1, 2)[None])
        else:
            wave = torch.tensor(source.sound(index, 0.5)[None])
            settings = args.audio_fps, args.n_fft, args.hop_length, args.n_mels
            shown = _spectrograms(log_mel(wave, *settings))
        truth = ", ".join(classes[number] for number in is_true[row].nonzero().flatten())
        caption = f"{source.paths[index].name}\ntrue: {truth or 'no label'}\n"
        caption += f"given: {classes[given[row]]} ({sureness[row]:.2f})"
        pictures.append(Picture(shown, caption))
    run.show("The surest mistakes, if any", pictures)
