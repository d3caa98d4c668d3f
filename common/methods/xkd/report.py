"""For the report: baselines, pretraining's reconstructions, and a classifier's mistakes."""

import math
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from common import distributed, log, report
from common.data.images import IMAGENET_MEAN, IMAGENET_STD
from common.methods.xkd.augment import normalise
from common.methods.xkd.media import MODALITIES, squares
from common.methods.xkd.model import moments, patchify, unpatchify
from common.methods.xkd.sound import log_mel
from common.precision import evaluating
from common.report import Picture
from common.run import Run

_MISTAKES = 8
_NAMED_CLASSES = 101  # a larger matrix has no room for names


def draw_chance(run: Run, labels: Tensor, probe_chance: float | None) -> None:
    """The baselines of the validation curves. Without classes, each clip has its own label."""
    sizes = labels.unique(return_counts=True)[1].tolist()  # the clips of each label
    clips = len(labels)
    for draws in (1, 5):
        drawn = min(draws, clips)
        misses = sum(size * math.comb(clips - size, drawn) for size in sizes)
        chance = 1 - misses / (clips * math.comb(clips, drawn))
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


def reconstructions(model: Any, views: dict[str, Tensor], name: str) -> list[Picture]:
    """What the script's `XKD` makes of one masked clip: an animation, and a spectrogram."""
    rng = np.random.default_rng(0)
    pictures = []
    for modality, view in views.items():
        backbone = model.student[modality].backbone
        patches = patchify(view, backbone.patch)  # [1, N, values]
        order = torch.tensor(rng.permutation(patches.shape[1])[None], device=view.device)
        visible = order[:, : model.visible[modality]]  # [1, V]
        hidden = order[0, model.visible[modality] :]  # [N - V]
        with evaluating(model, model.args):
            predicted = model.decoders[modality](backbone(view, visible), order).float()
        if model.args.norm_pix_loss:  # it predicts standardised patches; borrow the true moments
            mean, deviation = moments(patches[:, hidden])
            predicted = predicted * deviation + mean

        masked = patches.index_fill(1, hidden, 0)
        versions = patches, masked, patches.index_copy(1, hidden, predicted)
        panels = [unpatchify(each, backbone.patch, view.shape[2:]) for each in versions]
        caption = f"{name}, {modality}: input, masked, reconstructed"
        pictures.append(Picture(_as_picture(panels), caption))
    return pictures


def _as_picture(inputs: Sequence[Tensor]) -> Image.Image | list[Image.Image]:
    """Normalised clips [1, 3, T, H, W] as an animation, or spectrograms as one image."""
    x = torch.cat(list(inputs))
    if x.ndim == 5:
        mean, std = x.new_tensor([IMAGENET_MEAN, IMAGENET_STD]).view(2, 3, 1, 1)
        return report.animation(x.transpose(1, 2) * std + mean)
    low, high = x[0].min(), x[0].max()
    x = x.flip(2).expand(-1, 3, -1, -1)  # grey, with the lowest band at the bottom
    return report.side_by_side((x - low) / (high - low + 1e-6), 128)


# ---------------------------------------------------------------------------------- fine-tuning


def show_classifier(run: Run, metrics: dict, source: Any, indices: Tensor, scores: Tensor) -> None:
    """The baselines, the confusion matrix and the surest mistakes on a `data.Labelled` source. A
    mistake is a file whose best class is none of its labels."""
    if "mAP" in metrics:
        run.compare("mAP", metrics["mAP"], metrics["mAP_chance"], "random scores")
    else:
        largest = metrics["largest_class"]
        run.compare("top1", metrics["top1"], largest, "always giving the largest training class")
        run.draw_baseline("top5", metrics["largest_5_classes"], "the five largest training classes")
    if not (run.eval_due and distributed.is_main()):
        return
    args, classes, labels = run.args, source.classes, torch.from_numpy(source.labels)[indices]
    is_true = labels if labels.ndim == 2 else F.one_hot(labels, len(classes)).bool()
    sureness, given = scores.max(1)
    is_right = is_true[torch.arange(len(given)), given]
    if run.test_due:  # a figure is too slow for every evaluation
        files, true = is_true.nonzero().T  # a mistake counts for each of its file's labels
        counted = ~is_right[files] | (true == given[files])
        run.show("Confusion matrix", [_matrix(true[counted], given[files][counted], classes)])

    pictures = []
    order = sureness.argsort(descending=True, stable=True)
    for row in order[~is_right[order]][:_MISTAKES].tolist():
        index = int(indices[row])
        if args.modality == "video":
            shown = normalise(squares(source.pictures(index, [0.5])) / 255)
        else:
            wave = torch.from_numpy(source.sounds(index, [0.5]))
            shown = log_mel(wave, args.audio_fps, args.n_fft, args.hop_length, args.n_mels)
        truth = ", ".join(classes[number] for number in is_true[row].nonzero().flatten())
        caption = f"{source.paths[index].name}\ntrue: {truth or 'no label'}\n"
        caption += f"given: {classes[given[row]]} ({sureness[row]:.2f})"
        pictures.append(Picture(_as_picture([shown]), caption))
    run.show("The surest mistakes, if any", pictures)


def _matrix(true: Tensor, given: Tensor, classes: list[str]) -> Picture:
    from sklearn.metrics import ConfusionMatrixDisplay

    counts = np.zeros((len(classes), len(classes)), int)
    np.add.at(counts, (true.numpy(), given.numpy()), 1)
    inches = min(4 + len(classes) / 8, 16)
    figure = report.figure(inches, inches)
    axes = figure.subplots()
    display = ConfusionMatrixDisplay(counts, display_labels=[name[:24] for name in classes])
    has_room = len(classes) <= 15  # for the counts
    display.plot(ax=axes, include_values=has_room, cmap="Blues", xticks_rotation=90, colorbar=False)
    if len(classes) > _NAMED_CLASSES:
        axes.set(xticks=[], yticks=[])
    pairs = zip(true.tolist(), given.tolist(), strict=True)
    mistakes = Counter(f"{classes[a]} taken for {classes[b]}" for a, b in pairs if a != b)
    return report.plot(figure, "\n".join(f"{text}: {n}" for text, n in mistakes.most_common(5)))
