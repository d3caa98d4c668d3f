"""For the report: baselines, pretraining's reconstructions, and a classifier's mistakes."""

import math
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image, ImageDraw
from torch import Tensor

from common import distributed, log
from common.loader import as_batch, examples
from common.methods.xkd.data import MODALITIES, PlainClips, as_picture
from common.methods.xkd.media import Views
from common.methods.xkd.model import moments, patchify, unpatchify
from common.precision import evaluating
from common.report import Picture
from common.run import Run

_MISTAKES = 8
_NAMED_CLASSES = 101  # a larger matrix has no room for names
_BLUE = np.array([31, 111, 235])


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


# ---------------------------------------------------------------------------------- fine-tuning


def compare_with_chance(run: Run, metrics: dict[str, float]) -> None:
    if "mAP" in metrics:
        run.compare("mAP", metrics["mAP"], metrics["mAP_chance"], "random scores")
    else:
        largest = metrics["largest_class"]
        run.compare("top1", metrics["top1"], largest, "always giving the largest training class")
        run.draw_baseline("top5", metrics["largest_5_classes"], "the five largest training classes")


def show_mistakes(
    run: Run, model: Any, views: Views, indices: Tensor, scores: Tensor, labels: Tensor
) -> None:
    """A mistake is a file whose best class is none of its labels. The surest ones are shown."""
    classes = model.about["classes"]
    is_true = labels if labels.ndim == 2 else F.one_hot(labels, len(classes)).bool()
    sureness, given = scores.max(1)
    is_right = is_true[torch.arange(len(given)), given]
    run.show("Confusion matrix", [_matrix_picture(_confusions(is_true, given, is_right), classes)])

    pictures = []
    order = sureness.argsort(descending=True, stable=True)
    for row in order[~is_right[order]][:_MISTAKES].tolist():
        index = int(indices[row])
        middle = views.load(index)["views"][views.count // 2]
        image = as_picture([model.prepare(middle[None].to(distributed.device()), model.args)])
        truth = ", ".join(classes[number] for number in is_true[row].nonzero().flatten())
        caption = f"{views.paths[index].name}\ntrue: {truth or 'no label'}\n"
        pictures.append(
            Picture(image, f"{caption}given: {classes[given[row]]} ({sureness[row]:.2f})")
        )
    run.show("The surest mistakes, if any", pictures)


def _confusions(is_true: Tensor, given: Tensor, is_right: Tensor) -> np.ndarray:
    """Counts [true, given]. A mistake on a file with several labels counts for each of them."""
    counts = np.zeros((is_true.shape[1],) * 2, int)
    files, labels = is_true.nonzero().T
    counted = ~is_right[files] | (labels == given[files])
    np.add.at(counts, (labels[counted].numpy(), given[files[counted]].numpy()), 1)
    return counts


def _matrix_picture(counts: np.ndarray, classes: list[str]) -> Picture:
    cell = max(1, min(28, 1200 // len(classes)))  # pixels
    shares = counts / counts.sum(1, keepdims=True).clip(1)
    colours = 245 + np.sqrt(shares)[..., None] * (_BLUE - 245)  # the root lets rare ones show
    image = Image.fromarray(colours.astype(np.uint8).repeat(cell, 0).repeat(cell, 1))
    if cell > 20:
        draw = ImageDraw.Draw(image)
        for row, column in np.argwhere(counts).tolist():
            centre = (column + 0.5) * cell, (row + 0.5) * cell
            ink = "white" if shares[row, column] > 0.5 else "black"
            draw.text(centre, str(counts[row, column]), ink, anchor="mm")
    if len(classes) <= _NAMED_CLASSES:
        image = _with_names(image, classes, cell)

    wrong = counts - np.diag(counts.diagonal())
    lines = ["Rows: the true class. Columns: the class given. Colour: the share of the row."]
    for place in np.argsort(-wrong, axis=None, kind="stable")[:5]:
        row, column = divmod(place, len(classes))
        if wrong[row, column]:
            lines.append(f"{classes[row]} taken for {classes[column]}: {wrong[row, column]}")
    return Picture(image, "\n".join(lines))


def _with_names(matrix: Image.Image, classes: list[str], cell: int) -> Image.Image:
    """The names stand to the left of the rows, and below the columns."""
    margin = 12 + 6 * min(24, max(map(len, classes)))
    names = Image.new("RGB", (margin, matrix.height), "white")
    draw = ImageDraw.Draw(names)
    for row, name in enumerate(classes):
        text = " ".join(name.split())[:24]
        draw.text((margin - 4, (row + 0.5) * cell), text, "black", anchor="rm")
    sheet = Image.new("RGB", (margin + matrix.width, margin + matrix.height), "white")
    sheet.paste(names, (0, 0))
    sheet.paste(matrix, (margin, 0))
    sheet.paste(names.rotate(90, expand=True), (margin, matrix.height))
    return sheet
