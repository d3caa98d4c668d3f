"""What a run says and shows: its model and data, baselines, reconstructions and mistakes."""

from argparse import Namespace
from html import escape
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from common import distributed, errors, launch, log, meters, optim, precision, report
from common.data import images, tables
from common.methods.xkd import media, sound
from common.methods.xkd.model import patchify
from common.run import Run

_MISTAKES = 8
_BASELINES = {  # by the last word of a score: the metric that is its baseline, and what gets that
    "mAP": ("mAP_chance", "random scores"),
    "top1": ("largest_class", "always giving the largest training class"),
    "top5": ("largest_5_classes", "the five largest training classes"),
    "probe": ("probe_chance", "always giving the largest training class"),
    "r1": ("r1_chance", "chance"),
    "r5": ("r5_chance", "chance"),
}


def describe(run: Run, model: Any, sets: Any) -> None:
    """The model of either stage and its `data.Sets` in words, for the report and the log."""
    args, classes = run.args, sets.about["classes"]
    if not args.modality:
        hit = "one of its class" if sets.known else "its own"
        scores = {"a2v_r1": f"How often the video that is nearest to a sound is {hit}."}
        probe = "Logistic regression on {} features. Compare with step 0, before any training."
        probes = {f"{name}_probe": probe.format(name) for name in media.MODALITIES}
        gap = "How much higher the loss is when a sound is paired with the wrong video."
        scores |= probes if sets.known else {"pair_gap": gap}
    elif sets.about["multi_label"]:
        scores = {"mAP": "Average precision, as a mean over the classes."}
    else:
        scores = {"top1": "The share of the files whose likeliest class is right."}
        scores |= {"top5": "The same, of the five likeliest."} if len(classes) > 5 else {}
    network = f"{_in_words(args)}. It trains {optim.count_parameters(model, True):,} parameters"
    files = f"{len(sets.train):,} files to train on and {len(sets.val):,} to score"
    files += f", in {len(classes)} classes: {errors.some(classes)}" if classes else ""
    log.info(f"{network}\n{files}")
    trained = sets.train.marks.any(0).nonzero()[0] if args.modality else sets.train.labels
    if untrained := [name for number, name in enumerate(classes) if number not in trained]:
        log.warn(f"these classes are scored, but have no training file: {errors.some(untrained)}")
    run.describe(network, f"{args.data_dir or 'The demo'}: {files}", scores)


def _in_words(args: Namespace) -> str:
    frozen = "frozen " if args.freeze_backbone or args.probe else ""
    kind = f"A classifier on a {frozen}{args.modality} ViT" if args.modality else "XKD's two ViTs"
    start = errors.some(args.init) or "random weights"
    start = f"the image model {args.image_vit}" if args.image_vit else start
    return f"{kind}, from {start}, with --preset {args.preset} and {args.clip_duration:g} s clips"


def suggest_prediction(args: Namespace, source: media.Clips) -> None:
    if not args.stop_after:  # else `Run` has said how to train on
        flags = ["--mode", "predict", "--checkpoint", args.out_dir, "--input", source.paths[0]]
        log.info(f"to use the model: {launch.command_line(*flags)}")


def draw_baselines(run: Run, metrics: dict[str, float]) -> None:
    for name, value in metrics.items():
        baseline, source = _BASELINES.get(name.rpartition("_")[2], ("", ""))
        if name in ("mAP", "top1"):
            run.compare(name, value, metrics[baseline], source)
        elif baseline:
            run.draw_baseline(name, metrics[baseline], source)


def warn_of_collapse(metrics: dict[str, float], outputs: int) -> None:
    """`outputs` is the number of logits that a head gives."""
    for modality in media.MODALITIES:
        entropy = metrics[f"entropy_{modality}"]
        if metrics[f"batch_entropy_{modality}"] - entropy < 0.1:
            remedy = "lower" if entropy > np.log(outputs) / 2 else "raise"  # half of uniform
            problem = f"the {modality} teacher has collapsed: all clips get nearly the same target"
            advice = f"{remedy} --{modality}_teacher_temp, and check that sound and picture match"
            log.warn_once(problem, f"{problem}. It may recover. If not, {advice}")


def reconstruction(model: Any, modality: str, view: Tensor, name: str) -> report.Picture:
    """What the script's `XKD` makes of one clip's `view` when it is masked."""
    backbone, count = model.students[modality].backbone, model.visible[modality]
    places = torch.arange(view.numel(), device=view.device).view_as(view)
    places = patchify(places, backbone.patch)[0]  # [N, values]: where in `view` each value lies
    order = view.new_tensor(np.random.default_rng(0).permutation(len(places))).long()[None]
    hidden = places[order[:, count:]]  # [1, N - V, values]
    with precision.evaluating(model, model.args):
        predicted = model.decoders[modality](backbone(view, order[:, :count]), order).float()
    if model.args.norm_pix_loss:  # it predicts standardised patches; borrow the true moments
        deviation, mean = torch.std_mean(view.take(hidden), -1, keepdim=True)
        predicted = predicted * deviation + mean

    panels = torch.cat([view, view.put(hidden, 0 * predicted), view.put(hidden, predicted)])
    caption = f"{name}, {modality}: input, masked, reconstructed"
    if modality == "audio":
        return report.Picture(_spectrograms(panels), caption)
    mean, std = view.new_tensor([images.IMAGENET_MEAN, images.IMAGENET_STD]).view(2, 3, 1, 1)
    return report.Picture(report.animation(panels.transpose(1, 2) * std + mean), caption)


def _spectrograms(x: Tensor) -> Any:
    """[panels, 1, mel, time] in grey, with the lowest band at the bottom."""
    low, high = x[0].min(), x[0].max()
    return report.side_by_side((x.flip(2).expand(-1, 3, -1, -1) - low) / (high - low + 1e-6), 128)


def show_classifier(run: Run, metrics: dict, source: Any, classes: list, scored: dict) -> None:
    """The baselines, the confusion matrix, the classes and the surest mistakes on a `data.Side`.
    A mistake is a file whose best class is none of its labels."""
    draw_baselines(run, metrics)
    if not (run.test_due and distributed.is_main()):  # these are too slow for every evaluation
        return
    args, is_true = run.args, torch.from_numpy(source.marks)[scored["index"]]  # [files, classes]
    sureness, given = scored["scores"].max(1)
    is_right = is_true[torch.arange(len(given)), given]
    files, true = is_true.nonzero().T  # a mistake counts for each of its file's labels
    counted = ~is_right[files] | (true == given[files])
    matrix = report.confusion_matrix(true[counted], given[files][counted], classes)
    run.show("Confusion matrix", [matrix])
    run.show_table("Classes, by average precision", _by_class(scored["scores"], is_true, classes))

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
            shown = _spectrograms(sound.log_mel(wave, *settings))
        truth = ", ".join(classes[number] for number in is_true[row].nonzero().flatten())
        caption = f"{source.paths[index].name}\ntrue: {truth or 'no label'}\n"
        caption += f"given: {classes[given[row]]} ({sureness[row]:.2f})"
        pictures.append(report.Picture(shown, caption))
    if pictures:
        run.show("The surest mistakes", pictures)


def _by_class(scores: Tensor, is_true: Tensor, classes: list[str]) -> list[dict[str, Any]]:
    """A row for each class that has a scored file. Both tensors are [files, classes]."""
    from sklearn.metrics import average_precision_score

    rows: list[dict[str, Any]] = []
    for name, own, marks in zip(classes, scores.T.nan_to_num(), is_true.T, strict=True):
        if given := [classes[number] for number in scores[marks].argmax(1)]:
            row = {"class": name, "files": len(given), "recall@1": given.count(name) / len(given)}
            rows.append(row | {"average precision": float(average_precision_score(marks, own))})
    return sorted(rows, key=lambda row: row["average precision"])


def write_folds(args: Namespace, metrics: dict[int, dict[str, float]]) -> None:
    """folds.csv and a page, of each fold's `metrics`. The folds train on much the same files, so
    the mean's interval is the mean of theirs, which holds however alike their errors are."""
    folder, first = Path(args.out_dir), next(iter(metrics.values()))
    name = "mAP" if "mAP" in first else "top1"
    mean = {key: float(np.mean([each[key] for each in metrics.values()])) for key in first}
    scores = {str(fold): each[name] for fold, each in metrics.items()}
    scores |= {"mean": mean[name], "std": float(np.std([*scores.values()], ddof=1))}
    tables.write_csv(folder / "folds.csv", ["fold", "score"], scores.items())

    baseline, guess = _BASELINES[name]
    against = f"against {mean[baseline]:.3g} for {guess}"
    line = f"mean of {len(metrics)} folds: val/{name} {meters.as_texts(mean)[name]}, {against}"
    facts = [f"Model: {_in_words(args)}", f"Data: {args.data_dir}, by {args.label_train}", line]
    links = [f'<a href="fold_{fold}/report.html">fold {fold}</a> ' for fold in metrics]
    parts = [*(f"<p>{escape(fact)}</p>" for fact in facts), "Mistakes and classes: ", *links]
    rows = [{"fold": str(fold), **meters.as_texts(each)} for fold, each in metrics.items()]
    report.write_page(folder, f"xkd: {folder.name}", *parts, report.table("Folds", rows))
    log.info(f"{line}\nreport: {folder / 'report.html'}")
