"""--mode finetune: one backbone and a linear head, trained on labelled video or sound.

Its flags and recipes are in finetune_flags.py.
"""

from argparse import Namespace
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.optim import Optimizer

from common import checkpoint, distributed, log, optim
from common.errors import refuse_if, some
from common.launch import command_line
from common.loader import Batch, EvalLoader, TrainLoader, gather
from common.methods.xkd import augment
from common.methods.xkd.augment import crop_spectrograms
from common.methods.xkd.data import Prepare, Shapes
from common.methods.xkd.labels import Labelled, read_labelled
from common.methods.xkd.media import Views, reader_for
from common.methods.xkd.model import Backbone, read_backbones, start_from_image_vit
from common.methods.xkd.probes import top1
from common.methods.xkd.report import compare_with_chance, show_mistakes
from common.precision import evaluating
from common.run import Run
from common.schedules import cosine


class TrainClips:
    """A clip from a random time. A worker crops frames, and draws the numbers for the rest."""

    def __init__(self, files: Labelled, args: Namespace) -> None:
        self._labels = files.labels
        self._args = args
        self._reader = reader_for(files.paths, files.videos, args)
        self._spectrogram = Shapes(args).global_view["audio"]
        self.augment = augment.ClipAugment.from_flags(args, "global", args.input_size)

    def __len__(self) -> int:
        return len(self._labels) * self._args.clips_per_video

    def load(self, index: int, rng: np.random.Generator) -> dict[str, Any]:
        args = self._args
        index %= len(self._labels)
        (clip,) = self._reader.read(index, [rng.random()])
        sample = {"label": self._labels[index]}
        if args.modality == "video":
            sample["clip"] = self.augment.crop(clip, rng)  # uint8 [3, T, H, W]
            sample["colour"] = self.augment.draw(rng)
        else:
            sample["clip"] = clip * rng.uniform(1 - args.global_vol, 1 + args.global_vol)
            scales = [args.freq_scale, args.time_scale]
            sample["box"] = augment.draw_spectrogram_box(
                rng, self._spectrogram, args.virtual_crop_scale, scales
            )
        return sample


# ---------------------------------------------------------------------------------------- model


class Classifier(nn.Module):
    """A linear head on the mean patch token. `about` has the "classes" and "multi_label"."""

    def __init__(
        self, backbone: Backbone, prepare: Prepare, about: dict[str, Any], args: Namespace
    ) -> None:
        super().__init__()
        self.prepare = prepare
        self.about = about
        self.args = args
        self.backbone = backbone
        self.dropout = nn.Dropout(args.dropout)
        self.head = nn.Linear(backbone.width, len(about["classes"]))
        nn.init.zeros_(self.head.bias)
        if args.modality == "video":
            nn.init.orthogonal_(self.head.weight)
        else:
            nn.init.normal_(self.head.weight, std=0.01)

    def forward(self, x: Tensor) -> Tensor:
        """Logits [B, classes]"""
        return self.head(self.dropout(self.backbone.features(x)))

    def probabilities(self, views: Tensor) -> Tensor:
        """[files, views, ...] -> [files, classes]: the mean softmax or, with several labels a
        file, the sigmoid of the mean logit."""
        logits = self(self.prepare(views.flatten(0, 1), self.args)).float()
        logits = logits.unflatten(0, views.shape[:2])  # [files, views, classes]
        if self.about["multi_label"]:
            return logits.mean(1).sigmoid()
        return logits.softmax(2).mean(1)


def _load_start(backbone: Backbone, args: Namespace) -> None:
    if args.image_vit:
        return start_from_image_vit([backbone], args.image_vit)
    if not args.init:
        return log.info("there is no --init, so the backbone starts from scratch")
    found = {path: read_backbones(path, "student") for path in args.init}
    paths = [path for path in found if args.modality in found[path]]
    refuse_if(not paths, f"--init: there is no {args.modality} backbone in {some(args.init)}")
    refuse_if(len(paths) > 1, f"--init takes one {args.modality} backbone, not {some(paths)}")
    checkpoint.load_weights(backbone, found[paths[0]][args.modality], paths[0])
    log.info(f"starting from the {args.modality} backbone of {paths[0]}")


def _optimizer(model: Classifier, args: Namespace) -> Optimizer:
    """AdamW. The head and the last norm get the full rate, and each layer below them gets
    --layer_decay times that of the one above, down to the embeddings."""
    depth = len(model.backbone.encoder.blocks)
    layers = [nn.ParameterDict() for _ in range(depth + 2)]
    for name, parameter in model.named_parameters():
        match name.split("."):
            case ["backbone", "encoder", "blocks", block, *_]:
                layer = 1 + int(block)
            case ["backbone", part, *_] if part != "encoder_norm":
                layer = 0
            case _:
                layer = depth + 1
        layers[layer][name.replace(".", "_")] = parameter
    scales = {str(layer): args.layer_decay ** (depth + 1 - layer) for layer in range(depth + 2)}
    return optim.adamw(
        nn.ModuleList(layers),
        args.base_lr,
        args.weight_decay,
        tuple(args.betas),
        no_decay=["cls_token", "enc_pos_embed"],
        lr_scales=scales,
    )


# ----------------------------------------------------------------------------------------- loss


def _augmented(batch: Batch, clips: TrainClips, model: Classifier) -> Tensor:
    """The half of the augmentation that runs on the device."""
    if model.args.modality == "video":
        return model.prepare(clips.augment.recolour(batch["clip"], batch["colour"]), model.args)
    return crop_spectrograms(model.prepare(batch["clip"], model.args), batch["box"])


def _loss(logits: Tensor, labels: Tensor, smoothing: float) -> Tensor:
    """`labels` holds classes [B] or, with several labels a file, booleans [B, classes]."""
    if labels.ndim == 1:
        return F.cross_entropy(logits.float(), labels, label_smoothing=smoothing)
    targets = labels * (1 - smoothing) + smoothing / 2
    return F.binary_cross_entropy_with_logits(logits.float(), targets)


# ----------------------------------------------------------------------------------- evaluation


class Validation:
    """Scores a model on each file once."""

    def __init__(self, files: Labelled, args: Namespace) -> None:
        self._labels = torch.from_numpy(files.labels)
        self._groups = files.groups
        self._views = Views(files.paths, files.videos, args)
        views_a_pass = args.batch_size // distributed.world_size()
        self._loader = EvalLoader(self._views, args, max(1, views_a_pass // self._views.count))

    def score(self, model: Classifier, run: Run | None = None) -> dict[str, float]:
        def classify(batch: Batch) -> Batch:
            return {"index": batch["index"], "scores": model.probabilities(batch["views"])}

        with evaluating(model, model.args):
            rows = gather(map(classify, self._loader))
        scores, labels = rows["scores"], self._labels[rows["index"]]
        if model.about["multi_label"]:
            metrics = _precision(scores, labels)
        else:
            metrics = _accuracy(scores, labels, self._groups, model.about)
        if run:
            compare_with_chance(run, metrics)
        if run and run.eval_due and distributed.is_main():
            show_mistakes(run, model, self._views, rows["index"], scores, labels)
        return metrics | {"clips": len(labels)}


def _accuracy(
    scores: Tensor, labels: Tensor, groups: int, about: dict[str, Any]
) -> dict[str, float]:
    """Top-1 and top-5, and the same for always giving the commonest classes of training."""
    hits = scores.argsort(dim=1, descending=True, stable=True)[:, :5] == labels[:, None]
    metrics = top1("top1", hits[:, 0], groups)
    metrics["top5"] = int(hits.sum()) / len(labels)
    if "commonest" in about:
        guesses = torch.tensor([about["classes"].index(name) for name in about["commonest"]])
        hits = guesses == labels[:, None]
        metrics["largest_class"] = int(hits[:, 0].sum()) / len(labels)
        metrics["largest_5_classes"] = int(hits.sum()) / len(labels)
    return metrics


def _precision(scores: Tensor, labels: Tensor) -> dict[str, float]:
    """Mean average precision over the classes that have a positive, and what a random order of
    the files gets on average."""
    from sklearn.metrics import average_precision_score

    present = labels.any(0)
    refuse_if(not present.any(), "none of the readable files to score has a label")
    labels, scores = labels[:, present], scores[:, present].nan_to_num()
    precisions = [average_precision_score(*pair) for pair in zip(labels.T, scores.T, strict=True)]

    # A positive at rank k counts itself, and each file before it with the chance `others`.
    files = len(labels)
    itself = (1 / torch.arange(1, files + 1)).mean()
    others = (labels.sum(0) - 1) / max(files - 1, 1)
    chance = itself + (1 - itself) * others.mean()
    return {"mAP": float(sum(precisions)) / len(precisions), "mAP_chance": float(chance)}


# ----------------------------------------------------------------------------------------- loop


def finetune(args: Namespace, make_classifier: Callable[..., Classifier]) -> None:
    train_files, val_files, test_files, about, seen = read_labelled(args)
    clips = TrainClips(train_files, args)
    validation = Validation(val_files, args)
    loader = TrainLoader(clips, args, files=len(train_files.paths))
    steps = loader.total_steps
    warmup = args.warmup_epochs * loader.steps_per_epoch
    if args.warmup_epochs > args.epochs:
        log.warn("--warmup_epochs is above --epochs, so the rate never reaches --base_lr")

    model = make_classifier(about, args)
    if not args.resume_from:
        _load_start(model.backbone, args)
    if args.freeze_backbone:
        model.backbone.requires_grad_(False)
    if args.grad_checkpointing:
        model.backbone.encoder.use_checkpointing()
    net = distributed.wrap(model.to(distributed.device()), args.compile)
    optimizer = optim.shard(_optimizer(model, args), args.shard_optimizer)
    count = optim.count_parameters(model, trainable=True)
    log.info(f"--preset {args.preset}: {count:,} trainable parameters; peak rate {args.base_lr:g}")

    data = train_files.describe("training") | val_files.describe("validation")
    data |= test_files.describe("test") if test_files else {}
    with Run(args, data, model=model, optimizer=optimizer, about=about, seen=seen) as run:
        if run.step == 0:
            run.log_eval(validation.score(model, run))
        for batch in run.batches(loader):
            inputs = _augmented(batch, clips, model)
            with run.forward(net):
                logits = net(inputs)
            loss = _loss(logits, batch["label"], args.label_smoothing)

            if run.backward(loss):  # true once an update's gradients are accumulated
                lr = cosine(run.step, steps, args.base_lr, args.final_lr, warmup, args.warmup_lr)
                optim.set_lr(optimizer, lr)
                optimizer.step()
                run.log(lr=lr, grad_norm=run.grad_norm)
            run.log(loss=loss)

            if run.eval_due:  # with no score, so no best.pt: these files are often the test set
                run.log_eval(validation.score(model, run))
            if run.test_due and test_files:
                run.log_test(Validation(test_files, args).score(model))
    command = ["--mode", "predict", "--checkpoint", run.folder, "--input", val_files.paths[0]]
    log.info(f"for a file's classes: {command_line(*command)}")
