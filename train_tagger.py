"""An image tagger and classifier: on a foundation model, or a TResNet with an ML-Decoder head.

    bash launch.sh train_tagger.py                          # the demo: a minute on a CPU
    bash launch.sh train_tagger.py --imgs_train photos/     # class folders, or a.txt beside a.jpg
    bash launch.sh train_tagger.py --imgs_train photos/ --label_train tags.csv
    bash launch.sh train_tagger.py --mode predict --checkpoint RUN --input new_photos/
    bash launch.sh train_tagger.py --mode predict --model_name google/siglip-base-patch16-224 \\
        --class_map tags.txt --input photos/                # no training: from the tags' names

--preset paper is ML-Danbooru's. ML-Decoder: Ridnik et al., arXiv:2111.12933. Asymmetric loss:
Ben-Baruch et al., arXiv:2009.14119. The manual is docs/tagger.md.
"""

import copy
import math
import sys
import time
from argparse import Namespace
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor, nn

from common import backbones, cli, distributed, flags, log, meters, optim, predictor, sync_bn, words
from common.data import files, fingerprints, images, splits
from common.errors import RunError, refuse_if
from common.job import Job
from common.launch import command_line, launch
from common.loader import Batch, Dataset, EvalLoader, TrainLoader, as_batch, examples
from common.methods.tagger import data, metrics, published, report, tokens, transforms, weights
from common.methods.tagger import predict as prediction
from common.methods.tagger.model import TRESNETS, Backbone, model_name
from common.precision import chosen_for, evaluating, full_precision
from common.run import Run, print_metrics
from common.schedules import ema_decay, one_cycle

# ---------------------------------------------------------------------------------------- flags

TINY = {
    "model_name": "tresnet_tiny",
    "frelu": False,
    "image_size": 48,
    "decoder_embedding": 64,
    "dropout": 0.0,
    "sync_bn": True,
    "lr": 4e-4,
    "backbone_lr_scale": 20.0,
    "epochs": 8,
    "ema": 0.97,
    "workers": 0,
}
LINEAR = {  # for a pretrained backbone that stays frozen, and some hundreds of images
    "image_size": 224,
    "augment": "none",
    "use_ml_decoder": False,
    "peak_weight": 0.3,
    "batch_size": 16,
    "lr": 2.5e-3,
    "epochs": 8,
    "ema": 0.9,
}
SMALL = {  # a probe on a foundation model. `settle` freezes that model if the images are few.
    "model_name": "facebook/dinov2-small",
    "pretrained": True,
    "image_size": 224,
    "use_ml_decoder": False,
    "probe": True,
    "peak_weight": 1.0,
    "gamma_neg": 0.0,  # with no margin, plain cross-entropy, whose probabilities are calibrated
    "margin": 0.0,
    "dropout": 0.3,
    "lr": 2e-3,
    "backbone_lr_scale": 0.01,
}
FROZEN_BELOW, SMALL_UP_TO = 10_000, 1_000_000  # training images

DECODER = {"num_of_groups", "decoder_embedding", "num_layers_decoder", "learn_query"}
LOSS = {"gamma_neg", "gamma_pos", "margin"}
RECIPE = {"augment", "dropout", "lr", "backbone_lr_scale", "weight_decay", "ema", *LOSS}


def parse_args(argv: list[str] | None = None) -> Namespace:
    parser = cli.Parser(
        __doc__,
        method="tagger",
        presets={"tiny": TINY, "small": SMALL, "linear": LINEAR},
        data_flags=["imgs_train", "label_train"],
        batch_per_process=True,
        checkpoint_flags=["checkpoint", "ckpt"],
    )
    parser.set_defaults(epochs=10, batch_size=56, seed=41)
    parser.run_files += report.TABLES
    parser.checkpoint_is_optional = ["eval", "predict"]  # the tags' names can stand in for it
    parser.most_needed = "--imgs_train --label_train --imgs_val --label_val --model_name --epochs"
    parser.most_needed += " --model_path --mode --checkpoint --input --output --threshold"

    add = parser.group("data", modes=["train", "eval"])
    add("--imgs_train", None, "images: in class folders, or tags in a.txt files", type=flags.path)
    add("--label_train", None, "or a CSV or JSON file of the images' tags", type=flags.path)
    add("--val_share", 0.1, "share to hold out if there is no validation set", type=flags.share)
    add("--imgs_val", None, "validation images; by default, some are held out", type=flags.path)
    add("--label_val", None, "the validation tags, in a CSV or JSON file", type=flags.path)
    add("--path_column", None, "the label file's column of images; by default, detected")
    add("--tag_column", None, "its column or columns of tags; by default, detected", nargs="+")
    parser.alias("--label_column", "--tag_column")
    add("--tag_separator", None, "the mark between tags in a cell or sidecar; by default, detected")
    add("--min_confidence", None, "least score of a scored label; 0 keeps all", type=flags.share)
    add("--drop_untagged", False, "leave out images that have no tag", type=flags.boolean)
    add = parser.group("data", modes=["train"])
    add("--min_count", 1, "training images that a tag needs", type=flags.positive_int)
    add("--num_classes", None, "number of tags; by default, all", type=flags.positive_int)
    add = parser.group("data")
    add("--class_map", None, "the tags in output order: JSON, CSV or one a line", type=flags.path)
    add("--sidecar_suffix", ".txt", "suffix of the tag files", type=lambda x: "." + x.lstrip("."))
    splits.add_flags(parser)
    add = parser.group("data", modes=["train", "predict"])
    add("--exclude_tags", None, "tags to leave out, or a .txt file of one a line", nargs="+")

    add = parser.group("model")  # --model_path and --ckpt bring the flags of this group along
    sources = "the backbone: a timm or Hugging Face name or folder, one of our runs or exports"
    add("--model_name", "tresnet_l", f"{sources}, or tresnet_m, _d, _l or _xl", type=model_name)
    add("--frelu", True, "use FReLU in a TResNet; takes over twice the memory", type=flags.boolean)
    add("--use_ml_decoder", True, "the ML-Decoder head; 0 is a linear one", type=flags.boolean)
    add("--probe", False, "a linear head also reads the class token, scaled", type=flags.boolean)
    add("--use_names", False, "start that probe from the tags' names", type=flags.boolean)
    add("--peak_weight", 0.0, "a linear head's weight on a tag's best position", type=flags.share)
    add("--multi_label", None, "0 gives one class; by default, detected", type=flags.boolean)
    add("--num_of_groups", 512, "decoder queries; fewer are cheaper; -1 means 256", type=int)
    add("--decoder_embedding", 1024, "decoder width; -1 means 768", type=int)
    add("--num_layers_decoder", 1, "decoder depth", type=flags.positive_int)
    add("--learn_query", False, "train the decoder's queries", type=flags.boolean)
    add("--zsl", False, "zero-shot: each tag's query is its word vector", type=flags.boolean)
    add("--image_size", 448, "side in pixels; --arb keeps only the area", type=flags.positive_int)
    add("--mean", None, "input mean; by default the backbone's, or 0.5", type=float, nargs="+")
    add("--std", None, "input std; the backbone's, or 0.5", type=flags.positive_float, nargs="+")
    flags.add_white(parser)

    add = parser.group("inputs", kind="fixed")
    arb = "'auto' keeps aspect ratios, up to 3:1. So does a JSON file of buckets: {key: [names]}"
    add("--arb", None, arb, type=lambda text: text if text == "auto" else flags.path(text))
    vectors = "for --zsl: lines of 'tag 0.1 ...', a .npy file, or a CLIP or SigLIP"
    add("--word_vectors", None, vectors, type=weights.file_or_model)
    add("--ckpt", None, "load these weights strictly; published files work", type=flags.path)

    add = parser.group("training", kind="fixed", modes=["train"])
    advice = "weak is a RandAugment; geometry keeps colours; flips suits aerial photos"
    add("--augment", "weak", advice, choices=list(transforms.AUGMENTATIONS))
    add("--pretrained", False, "load the weights of a bare timm name too", type=flags.boolean)
    add("--model_path", None, "a tagger to fine-tune, or to add tags to", type=flags.path)
    add("--start_epoch", 0, "epochs that --ckpt has done", type=flags.non_negative_int)
    add("--start_step", 0, "passes that --ckpt did in the next epoch", type=flags.non_negative_int)
    add("--freeze_backbone", False, "train the head alone", type=flags.boolean)
    add("--sync_bn", False, "BatchNorm over all processes; for small batches", type=flags.boolean)
    add("--dropout", None, "dropout in the head; 0.1 in ML-Decoder, else 0", type=flags.share)
    add("--lr", 1e-4, "peak rate per 56 images in an update", type=flags.positive_float)
    add("--backbone_lr_scale", 1.0, "factor on the backbone's rate", type=flags.positive_float)
    add("--weight_decay", 1e-4, "1e-4 barely acts; try 1e-2", type=flags.non_negative_float)
    add("--max_grad_norm", 1.0, "clip the global norm; 0 is off", type=flags.non_negative_float)
    add("--adam_8bit", False, "bitsandbytes' AdamW, to save memory", type=flags.boolean)
    add("--ema", 0.997, "decay of the weights' EMA; less in a short run", type=flags.share)
    add("--ema_step", 1, "forward passes between updates of the EMA", type=flags.positive_int)
    add("--gamma_neg", 4.0, "how far easy negatives are discounted", type=flags.non_negative_float)
    add("--gamma_pos", 0.0, "how far easy positives are discounted", type=flags.non_negative_float)
    add("--margin", 0.05, "negatives below this probability cost nothing", type=flags.share)
    flags.add_grad_checkpointing(parser)
    add = parser.group("machine", kind="machine", modes=["train"])
    add("--cache_dir", None, "for a frozen backbone's tokens, if not ~/.cache", type=flags.path)
    add = parser.group("logging and saving", kind="free", modes=["train"])
    add("--log_dir", None, "also write a time-stamped log into this folder", type=flags.path)

    add = parser.group("prediction", kind="action", modes=["eval", "predict", "export"])
    add("--weights", None, "weights to use; by default, the run's own", choices=["live", "ema"])
    add = parser.group("prediction", kind="action", modes=["eval", "predict"])
    add("--threshold", None, "a tag's least probability; by default, as fitted", type=flags.share)
    add = parser.group("prediction", kind="action", modes=["predict"])
    add("--per_tag", False, "use each frequent tag's own fitted threshold", type=flags.boolean)
    add("--spaces", False, "write red_car as 'red car'", type=flags.boolean)
    modes = ["new", "append", "overwrite"]
    add("--sidecars", None, "write a.txt beside a.jpg", nargs="?", const="new", choices=modes)

    published.add_spellings(parser)
    args = parser.resolve(argv)

    if "exclude_tags" in args.given:  # the run stores the names, so it needs their files no more
        args.exclude_tags = data.listed_names(args.exclude_tags or []) or None
    if args.mode == "train" and not args.is_stored:
        refuse_if(args.ckpt and args.model_path, "give --ckpt or --model_path, not both")
        if args.needs_preset and args.model_path and (old := parser.stored(args.model_path)):
            parser.choose_preset(args, old["preset"], "a run that starts from one with that preset")
            recipe = [*RECIPE, "freeze_backbone", "sync_bn", "max_grad_norm", "batch_size"]
            parser.inherit(args, args.model_path, recipe)
            cli.derive(args, {"arb": old["arb"] and "auto"})  # a file of buckets lists other images
        parser.inherit(args, args.model_path)
        parser.inherit(args, args.ckpt, ["exclude_tags"])
        source, name = args.ckpt or args.model_path, args.model_name
        has_backbone = source and parser.stored(source).get("model_name", name) == name
        if not has_backbone and (args.freeze_backbone or backbones.names_weights(name)):
            cli.derive(args, {"pretrained": True})
        if args.needs_preset and (flag := flag_of_paper(args)):
            parser.choose_preset(args, "paper", f"--{flag}. For a small set, add --preset small")
    if args.mode != "train" and not args.checkpoint:
        is_named = args.class_map and not backbones.is_timm_name(args.model_name)
        cli.derive(args, SMALL | {"use_names": True})
        cli.note_idle(args, "weights peak_weight", "without --checkpoint")
        problem = f"--mode {args.mode} needs --checkpoint: a file or a run folder"
        advice = "Or give the tags' names as --class_map, and a CLIP or SigLIP as --model_name."
        refuse_if(not (is_named and args.use_names and args.pretrained), f"{problem}. {advice}")
    elif args.mode != "train":
        cli.note_idle(args, "multi_label", "with --checkpoint, whose model decides")

    width = args.decoder_embedding
    refuse_if(width >= 0 and (width < 8 or width % 8), "--decoder_embedding must be 8, 16, 24, ...")
    refuse_if(args.num_of_groups == 0, "--num_of_groups cannot be 0")
    refuse_if(args.zsl != bool(args.word_vectors), "--zsl 1 and --word_vectors need each other")
    refuse_if(args.zsl and not args.use_ml_decoder, "--zsl needs --use_ml_decoder 1")
    refuse_if(args.zsl and args.learn_query, "--zsl has no queries for --learn_query")
    starts_later = args.start_epoch or args.start_step
    refuse_if(starts_later and not args.ckpt, "--start_epoch and --start_step need --ckpt")
    for values in (args.mean, args.std):
        refuse_if(values and len(values) not in (1, 3), "--mean and --std take 1 or 3 numbers")
    if args.frelu and args.model_name not in TRESNETS:
        cli.note_idle(args, "frelu", "on other models than the TResNets")
    if not args.use_ml_decoder:
        cli.note_idle(args, " ".join(DECODER), "with --use_ml_decoder 0")
    elif not args.needs_preset:
        cli.note_idle(args, "peak_weight probe", "without --use_ml_decoder 0")
    if args.multi_label is False:
        idle = [*LOSS, "threshold"] if args.mode == "eval" else LOSS
        cli.note_idle(args, " ".join(idle), "on a model that gives one class")
    return args


def flag_of_paper(args: Namespace) -> str | None:
    """A given flag that belongs to the published model, or that spells out a recipe of its own."""
    names = {"ckpt", "model_path", "frelu", *DECODER}
    names |= {name for name in ("zsl", "use_ml_decoder") if getattr(args, name)}
    if not args.pretrained:
        names |= {"model_name", "pretrained"}
    elif "model_name" in args.given:
        names |= {"model_name"} if args.model_name in TRESNETS else {*RECIPE, "use_ml_decoder"}
    return min(names & args.given, default=None)


def settle(args: Namespace, labels: data.Labels, start: weights.Stored | None) -> None:
    """Set what a new run's flags leave to its training `labels`."""
    count, ranks = len(labels.paths), distributed.world_size()
    if args.needs_preset:
        args.preset = "small" if count <= SMALL_UP_TO else "paper"
        cli.derive(args, SMALL if args.preset == "small" else {})
        log.info(f"--preset {args.preset}, for {count:,} images. Give --preset to choose another")
    if args.use_ml_decoder or not args.probe:  # even if --model_path has names
        cli.derive(args, {"use_names": False})
    elif args.preset == "small" and args.pretrained and not start:
        cli.derive(args, {"use_names": words.reads_text(args.model_name, "--model_name")})
    if args.preset == "small" and not start:
        cli.derive(args, {"freeze_backbone": count < FROZEN_BELOW and args.pretrained})
        if args.freeze_backbone:  # the same batch on any number of processes that divides it
            cli.derive(args, {"augment": "none", "batch_size": math.ceil(56 / ranks)})
            args.global_batch = args.batch_size * ranks
            cli.derive(args, {"lr": args.lr / 2} if args.use_names else {})  # to stay near them
    if args.preset == "small" and args.freeze_backbone:  # its epochs take moments
        least = 1000 if start else 3000  # samples. With more, a new tag spreads over old images
        cli.derive(args, {"epochs": max(args.epochs, math.ceil(least / count))})
        cli.derive(args, {"eval_every": args.epochs, "keep": 1})
    if args.preset in ("small", "paper"):
        passes = math.ceil(count / args.global_batch) * args.epochs
        updates = math.ceil(passes / max(args.gradient_accumulation_steps, args.ema_step))
        cli.derive(args, {"ema": ema_decay(args.ema, updates)})
    if args.use_names and not start:
        cli.derive(args, {"image_size": words.image_size(args.model_name, "--use_names")})
    elif not (start or backbones.is_timm_name(args.model_name)):
        side = backbones.nearest_size(args.model_name, "--model_name", args.image_size)
        cli.derive(args, {"image_size": side})

    if args.multi_label is None:
        is_for_tags = args.ckpt or args.zsl or args.given & LOSS or (start and start.known)
        args.multi_label = bool(is_for_tags or not labels.has_one_each())
    refuse_if(
        not (args.multi_label or labels.has_one_each()),
        "this model gives one class, so each training image needs exactly one of two or more tags. "
        "For any number of tags, give --multi_label.",
    )
    is_constant = np.isin(labels.counts(), [0, count]).all()
    refuse_if(is_constant, "all training images have the same tags. Add some that have others.")
    if not args.multi_label:
        log.info("each image has one tag, so the model gives one class. --multi_label gives tags")


# -------------------------------------------------------------------------------------- samples


class Samples:
    """Images squashed to a square or, with --arb, fitted to their bucket's size.

    A batch holds "image", uint8 [B, 3, H, W], and, if there are labels, "tags", bool [B, tags].
    """

    def __init__(
        self, paths: Any, args: Namespace, labels: data.Labels | None = None, training: bool = False
    ) -> None:
        self.paths, self.labels = paths, labels  # `load` gives a list, which may hold images
        self.side, self.white = args.image_size, images.find_white(paths, args.white)
        self.least_side = self.side if training else None  # so every way to predict decodes alike
        self.augment = transforms.AUGMENTATIONS[args.augment if training else "none"]

        # With --arb, a batch comes from one bucket: images of about the same aspect ratio.
        buckets = []
        if args.arb and training and args.arb != "auto":  # its file lists training images only
            buckets = transforms.read_buckets(args.arb, paths, self.side)
        elif args.arb:
            at_least = min(args.global_batch, len(paths)) if training else 1
            buckets = transforms.build_buckets(paths, self.side, at_least)
        self.buckets = [indices for _, indices in buckets] or None
        self.sizes = [size for size, _ in buckets]
        self.bucket_of = np.zeros(len(self.paths), np.int32)
        for number, (_, indices) in enumerate(buckets):
            self.bucket_of[indices] = number

    def __len__(self) -> int:
        return len(self.paths)

    def load(self, index: int, rng: np.random.Generator) -> dict[str, Any]:
        image = images.read_image(self.paths[index], self.least_side, self.white)
        if self.buckets:
            image = transforms.fit(image, self.sizes[self.bucket_of[index]], self.side)
        else:
            image = image.resize((self.side, self.side), Image.Resampling.BILINEAR)
        sample = {"image": images.to_tensor(self.augment(image, rng))}
        if self.labels:
            sample["tags"] = torch.from_numpy(self.labels.multi_hot(index))
        return sample


def inputs(batch: Batch) -> Tensor:
    """The images or, where a frozen backbone's tokens are cached, those."""
    return batch["tokens"] if "tokens" in batch else batch["image"]


# ---------------------------------------------------------------------------------------- model

Shape = tuple[int, int]
About = dict[str, Any]  # what checkpoints and exports say of their model


class DecoderLayer(nn.Module):
    """A transformer decoder layer without self-attention, so its cost is linear in the queries."""

    def __init__(self, width: int, dropout: float) -> None:
        super().__init__()
        self.attention = nn.MultiheadAttention(width, 8, dropout=dropout, batch_first=True)
        self.linear1 = nn.Linear(width, 2048)
        self.linear2 = nn.Linear(2048, width)
        self.norm1, self.norm2, self.norm3 = (nn.LayerNorm(width) for _ in range(3))
        self.drop = nn.Dropout(dropout)

    def forward(self, x: Tensor, memory: Tensor) -> Tensor:
        x = self.norm1(x + self.drop(x))  # as published, in place of the self-attention
        attended, _ = self.attention(x, memory, memory, need_weights=False)  # [B, G, width]
        x = self.norm2(x + self.drop(attended))
        hidden = self.drop(F.relu(self.linear1(x)))  # [B, G, 2048]
        return self.norm3(x + self.drop(self.linear2(hidden)))


class Decoder(nn.Module):
    """G queries attend to an image's N tokens, and each returns one answer."""

    def __init__(self, features: int, args: Namespace) -> None:
        super().__init__()
        self.width: int = args.decoder_embedding if args.decoder_embedding > 0 else 768
        dropout = 0.1 if args.dropout is None else args.dropout
        self.embed = nn.Linear(features, self.width)
        layers = [DecoderLayer(self.width, dropout) for _ in range(args.num_layers_decoder)]
        self.layers = nn.ModuleList(layers)

    def forward(self, tokens: Tensor, queries: Tensor) -> Tensor:
        memory = F.relu(self.embed(tokens))  # [B, N, features] -> [B, N, width]
        x = queries.expand(tokens.shape[0], -1, -1)  # [G, width] -> [B, G, width]
        for layer in self.layers:
            x = layer(x, memory)
        return x


class GroupHead(nn.Module):
    """ML-Decoder: each of G queries gives the logits of a group of K tags.

    Tag c reads output `slots[c]` of the G x K: output c, unless fine-tuning has changed the tags.
    """

    def __init__(self, features: int, num_tags: int, args: Namespace, at_least: Shape) -> None:
        super().__init__()
        groups, per_group = group_shape(num_tags, args.num_of_groups, at_least)
        self.decoder = Decoder(features, args)
        width = self.decoder.width
        self.queries = nn.Parameter(torch.randn(groups, width), requires_grad=args.learn_query)
        self.weight = nn.Parameter(nn.init.xavier_normal_(torch.empty(groups, width, per_group)))
        self.bias = nn.Parameter(torch.zeros(num_tags))
        self.slots = nn.Buffer(torch.arange(num_tags))

    def forward(self, tokens: Tensor) -> Tensor:
        answers = self.decoder(tokens, self.queries)  # [B, G, width]
        with full_precision(answers.device):  # half-precision logits tie, which distorts ranking
            outputs = torch.einsum("bgd,gdk->bgk", answers.float(), self.weight)  # [B, G, K]
            return outputs.flatten(1).index_select(1, self.slots) + self.bias  # [B, tags]


class ZeroShotHead(nn.Module):
    """One query a tag, made from its word vector. No weight belongs to any one tag."""

    def __init__(self, features: int, vectors: Tensor, args: Namespace) -> None:
        super().__init__()
        self.decoder = Decoder(features, args)
        vector_size = vectors.shape[1]
        width = self.decoder.width
        self.project = nn.Identity() if vector_size == width else nn.Linear(vector_size, width)
        self.weight = nn.Parameter(nn.init.xavier_normal_(torch.empty(width, 1)))
        self.bias = nn.Parameter(torch.zeros(1))
        self.vectors = nn.Buffer(vectors)

    def forward(self, tokens: Tensor) -> Tensor:
        queries = F.relu(self.project(self.vectors))  # [tags, width]
        answers = self.decoder(tokens, queries)  # [B, tags, width]
        with full_precision(answers.device):
            return (answers.float() @ self.weight).squeeze(2) + self.bias  # [B, tags]


class PlainHead(nn.Module):
    """Average pooling and a linear layer.

    An average drowns a small object, so --peak_weight adds each tag's highest logit over the
    positions. That is class-specific residual attention: Zhu and Wu, arXiv:2108.02456.
    """

    def __init__(self, features: int, num_tags: int, args: Namespace) -> None:
        super().__init__()
        self.drop = nn.Dropout(args.dropout or 0.0)
        self.peak_weight = args.peak_weight
        scale = 0.0 if self.peak_weight else 0.01  # random weights would favour random peaks
        self.weight = nn.Parameter(scale * torch.randn(num_tags, features))
        self.bias = nn.Parameter(torch.zeros(num_tags))

    def forward(self, tokens: Tensor) -> Tensor:
        with full_precision(tokens.device):
            pooled = tokens.float().mean(1)  # [B, features]
            logits = F.linear(self.drop(pooled), self.weight, self.bias)  # [B, tags]
            if self.peak_weight:
                by_position = F.linear(tokens.float(), self.weight)  # [B, N, tags]
                logits = logits + self.peak_weight * by_position.amax(1)
            return logits


class ProbeHead(nn.Module):
    """A linear layer on the pooled output and the mean token, with the peaks of `PlainHead`.

    Each feature is centred, and each of the two has one scale, so one rate suits any backbone.
    """

    BIAS_SPEED = 50  # Adam moves all weights alike, and a bias must keep up with hundreds of them

    def __init__(self, features: int, num_tags: int, args: Namespace) -> None:
        super().__init__()
        self.drop = nn.Dropout(args.dropout or 0.0)
        self.peak_weight = args.peak_weight
        self.weight = nn.Parameter(torch.zeros(num_tags, 2, features))
        self.bias = nn.Parameter(torch.zeros(num_tags))
        self.norm_mean = nn.Buffer(torch.zeros(2, features))
        self.norm_std = nn.Buffer(torch.ones(2, features))

    @staticmethod
    def pool(tokens: Tensor) -> Tensor:
        """[B, 1 + N, features] -> the pooled output and the mean of the rest, [B, 2, features]."""
        return torch.stack([tokens[:, 0], tokens[:, 1:].mean(1)], dim=1)

    @torch.no_grad()
    def start_from(self, pooled: Tensor, tags: Tensor, shares: Tensor) -> None:
        """Standardise as suits these images, and give each tag its share of all images."""
        std, mean = torch.std_mean(pooled, dim=0, correction=0)
        self.norm_mean.copy_(mean)
        self.norm_std.copy_(std.square().mean(1, keepdim=True).sqrt() + 1e-6)
        self.bias.copy_(shares.logit(eps=1e-4) / self.BIAS_SPEED)

    def forward(self, tokens: Tensor) -> Tensor:
        with full_precision(tokens.device):
            tokens = tokens.float()
            weight = self.weight / self.norm_std  # [tags, 2, features]
            pooled = self.drop(self.pool(tokens) - self.norm_mean)
            logits = F.linear(pooled.flatten(1), weight.flatten(1), self.BIAS_SPEED * self.bias)
            if self.peak_weight:
                by_position = F.linear(tokens[:, 1:] - self.norm_mean[1], weight[:, 1])
                logits = logits + self.peak_weight * by_position.amax(1)
            return logits


class NamedHead(ProbeHead):
    """The probe, added to how well an image matches each tag's name. Its weights start at 0, so
    it starts as the names alone, and learns only where they are wrong."""

    TRUST, OFFSET = 0.5, -4.0  # with no labels, these make a match a logit. Fitted on COCO photos

    def __init__(self, names: Tensor, projection: Tensor, args: Namespace) -> None:
        super().__init__(projection.shape[1], len(names), args)
        self.multi_label = args.multi_label is not False
        self.names = nn.Buffer(names)  # [tags, width]
        self.projection = nn.Buffer(projection)  # [width, features]
        self.trust = nn.Buffer(torch.tensor(self.TRUST))  # the factor on a match
        nn.init.constant_(self.bias, self.OFFSET / self.BIAS_SPEED)

    def match(self, pooled_output: Tensor) -> Tensor:
        """[B, features] -> [B, tags]."""
        return F.normalize(pooled_output @ self.projection.T, dim=1) @ self.names.T

    @torch.no_grad()
    def start_from(self, pooled: Tensor, tags: Tensor, shares: Tensor) -> None:
        """Fit the trust and the biases to these images' `tags`, so that names count as far as they
        predict the labels. A tag's bias stays near the common one unless many images disagree."""
        super().start_from(pooled, tags, shares)
        matches, has_images = self.match(pooled[:, 0]), shares > 0
        change = matches.new_zeros(2 + len(self.bias), requires_grad=True)  # trust, all, each tag
        optimizer = torch.optim.LBFGS([change], max_iter=100, line_search_fn="strong_wolfe")

        def values() -> tuple[Tensor, Tensor]:  # the factors are the spreads of Gaussian priors
            return self.TRUST + 0.25 * change[0], self.OFFSET + 4 * change[1] + change[2:]

        def loss() -> Tensor:
            trust, bias = values()
            logits, present = (trust * matches + bias)[:, has_images], tags[:, has_images].float()
            misfit = F.binary_cross_entropy_with_logits(logits, present, reduction="sum")
            total = misfit + change.square().sum() / 2
            (change.grad,) = torch.autograd.grad(total, change)
            return total.detach()

        optimizer.step(loss)
        trust, bias = values()
        self.trust.copy_(trust)
        self.bias.copy_(bias / self.BIAS_SPEED)
        log.info(f"the tags' names count by {trust:.2f}, where 0 is useless and 0.5 is usual")

    def forward(self, tokens: Tensor) -> Tensor:
        with full_precision(tokens.device):
            named = self.trust * self.match(tokens[:, 0].float())
            logits = super().forward(tokens) + named
        if self.multi_label or self.training:
            return logits
        # A class that had no images keeps the probability of its name. The others share the rest.
        is_new = (self.weight == 0).flatten(1).all(1)  # [tags]
        now, before = (x.masked_fill(is_new, -1e4).logsumexp(1, True) for x in (logits, named))
        return torch.where(is_new, named + (now - before), logits)


def log_odds(logits: Tensor) -> Tensor:
    """The logits [B, classes] whose sigmoids are the softmax of these."""
    log_p = logits.log_softmax(1)
    is_best = F.one_hot(logits.argmax(1), logits.shape[1]).bool()
    # For the best class, 1 - p may round to 0, so the other classes are summed instead.
    others = log_p.masked_fill(is_best, -1e4)
    return log_p - torch.where(is_best, others.logsumexp(1, True), torch.log1p(-others.exp()))


def group_shape(num_tags: int, num_of_groups: int, at_least: Shape = (1, 1)) -> Shape:
    """G groups and K tags a group, with room for every tag."""
    min_groups, min_per_group = at_least  # the shape of the head that is being fine-tuned
    wanted = num_of_groups if num_of_groups > 0 else 256
    groups = max(min(wanted, num_tags), min_groups)
    per_group = (num_tags + groups - 1) // groups
    return groups, max(per_group, min_per_group)


class Tagger(nn.Module):
    """Images [B, 3, H, W], as uint8 or as floats from 0 to 1 -> float32 logits [B, tags].

    In eval mode a logit's sigmoid is the tag's probability, also if the model gives one class.
    `start` is the file that its weights will come from, and `sizes` are those of the buckets.
    """

    def __init__(
        self, args: Namespace, tags: list[str], start: weights.Stored | None = None, sizes: Any = ()
    ) -> None:
        super().__init__()
        self.tags, self.multi_label = tags, args.multi_label is not False
        sizes = [(args.image_size, args.image_size), *sizes]
        same_backbone = start is not None and start.has_backbone_of(args)
        pretrained = args.pretrained and not (args.checkpoint or same_backbone)
        stored = start.about if start and same_backbone else {}
        spec = stored.get("backbone")  # with this, it needs neither the network nor its source
        loading = {"has_stats": bool(args.mean and args.std)}
        self.backbone = Backbone(args.model_name, sizes, pretrained, args.frelu, spec, **loading)
        self.backbone.class_token = is_probe = args.probe and not args.use_ml_decoder
        self.needs_fp32 = is_probe and args.mode == "predict"  # bf16 moves probabilities by 0.03

        features = self.backbone.width
        self.head: GroupHead | ZeroShotHead | ProbeHead | PlainHead
        if args.use_names:
            refuse_if(not is_probe, "--use_names needs the probe of --preset small")
            names, projection = weights.names_of(start if same_backbone else None, tags, args)
            self.head = NamedHead(names, projection, args)
        elif args.zsl:
            self.head = ZeroShotHead(features, weights.word_vectors(start, tags, args), args)
        elif args.use_ml_decoder:
            self.head = GroupHead(features, len(tags), args, start.shape if start else (1, 1))
        else:
            self.head = (ProbeHead if is_probe else PlainHead)(features, len(tags), args)

        # Unless the flags say otherwise, normalise as the backbone's weights expect.
        expected = self.backbone.statistics if pretrained else stored
        mean = torch.tensor(args.mean or expected.get("mean", [0.5]))
        std = torch.tensor(args.std or expected.get("std", [0.5]))
        self.mean = nn.Buffer(mean.float().view(-1, 1, 1), persistent=False)
        self.std = nn.Buffer(std.float().view(-1, 1, 1), persistent=False)

    def tokens(self, pixels: Tensor) -> Tensor:
        if pixels.ndim == 3:  # they are tokens already, from the cache
            return pixels.float()
        x = pixels.contiguous(memory_format=torch.channels_last)
        x = x if x.is_floating_point() else x / 255
        return self.backbone((x - self.mean) / self.std)  # [B, N positions, features]

    def forward(self, pixels: Tensor) -> Tensor:
        logits = self.head(self.tokens(pixels))
        return logits if self.multi_label or self.training else log_odds(logits)


def describe(model: Tagger) -> About:
    """The tags, the backbone and its input. `validate` adds the thresholds."""
    statistics = {"mean": model.mean.flatten().tolist(), "std": model.std.flatten().tolist()}
    outputs = {"tags": model.tags, "multi_label": model.multi_label}
    return {**outputs, "backbone": getattr(model.backbone, "spec", None), **statistics}


def restore(args: Namespace) -> tuple[Tagger, About, weights.Stored | None]:
    """The model in --checkpoint, its tags and thresholds, and its file. Without one, it is the
    model that the names in --class_map give, with the threshold that was best on COCO."""
    if not args.checkpoint:
        cli.derive(args, {"image_size": words.image_size(args.model_name, "--model_name")})
        model = Tagger(args, data.read_vocabulary(args.class_map)).to(distributed.device()).eval()
        return model, describe(model) | {"weights": "live", "threshold": 0.3, "fitted_on": ""}, None
    stored = weights.Stored(args.checkpoint)
    stored.choose(args)
    sizes = [(args.image_size, 2 * args.image_size)] if args.arb else []  # a ViT must expect any
    args.multi_label = stored.about.get("multi_label")
    model = Tagger(args, stored.about["tags"], stored, sizes)
    stored.load_into(model, stored.about["weights"])
    return model.to(distributed.device()).eval(), stored.about, stored


# ----------------------------------------------------------------------------------------- loss


def asymmetric_loss(
    logits: Tensor, tags: Tensor, gamma_neg: float = 4, gamma_pos: float = 0, margin: float = 0.05
) -> Tensor:
    """Summed over tags and averaged over images. The focusing weights carry no gradient.

    a tag that is present:  -(1 - p)^gamma_pos * log(p)
    a tag that is absent:   -p_m^gamma_neg * log(1 - p_m),  where p_m = max(p - margin, 0)

    `tags` are bool, or floats from 0 to 1 that weigh the two, as with mixup or label smoothing.
    """
    logits = logits.float()  # [B, tags]
    p = logits.sigmoid()
    p_m = F.relu(p - margin)
    positive = F.logsigmoid(logits)
    if gamma_pos:
        positive = positive * (1 - p.detach()) ** gamma_pos
    # With no margin, 1 - p can round to 0, and only logsigmoid stays finite.
    negative = torch.log(1 - p_m) if margin > 1e-6 else F.logsigmoid(-logits)
    negative = negative * p_m.detach().square() ** (gamma_neg / 2)  # faster than one power
    return -torch.lerp(negative, positive, tags.float()).sum() / len(logits)


# ----------------------------------------------------------------------------------- evaluation

Models = dict[str, Tagger]  # by their weights: "live" or "ema"
FREQUENT = 20  # validation positives that a tag needs for a threshold of its own
FORGOTTEN = 1e-3  # the EMA is the run's model once its start counts for less than this
MAP = {"mAP": "Mean average precision, from 0 to 100, over the tags that these images have."}
OF_TAGS = MAP | {"micro_f1": "F1 over all labels, at a threshold fitted on other images."}
OF_CLASSES = {"top1": "The share of images that get the right class."} | MAP


def evaluate(
    models: Models, loader: EvalLoader, about: About, args: Namespace
) -> tuple[dict[str, float], metrics.TagScores]:
    """Score each model in one pass. Return the values and scores of `about`'s "weights".

    Its "threshold" is fitted now if it has none. Of the images that this is "fitted_on", each half
    gets its F1 at a threshold fitted on the other.
    """
    val: Any = loader.dataset  # Samples
    keys = val.labels.keys  # [images], of each one's group
    is_fitted = np.isin(keys, splits.unpack(about, "fitted_on"))
    multi_label = about.get("multi_label", True)
    options = len(val.labels.tags), keys, is_fitted, multi_label
    scorers = {name: metrics.Scorer(*options) for name in models}
    with evaluating(nn.ModuleDict(models), args):
        for batch in loader:
            for name, model in models.items():
                scorers[name].add(model(inputs(batch)), batch["tags"], batch["index"])

    scores = {name: scorer.compute(about.get("threshold")) for name, scorer in scorers.items()}
    own = scores[about["weights"]]
    scored = np.isfinite(own.ap)  # [tags]; these are on some images, and not on all
    count = scored.sum() or np.nan
    mean_ap = {name: 100 * np.nansum(score.ap) / count for name, score in scores.items()}
    values = {}
    if not multi_label:
        values = meters.of_share("top1", np.equal(*own.choices.T).sum(), own.images)
        values["largest_class"] = own.positives.max() / own.images
    values |= {
        "mAP": mean_ap[about["weights"]],
        "mAP_low": 100 * own.interval[0],
        "mAP_high": 100 * own.interval[1],
        **{f"mAP_{name}": value for name, value in mean_ap.items()},  # mAP_live and mAP_ema
        "mAP_prior": 100 * own.positives[scored].sum() / count / own.images,  # of constant scores
        "mAP_all_tags": 100 * np.nansum(own.ap) / len(scored),  # as published: absent tags are 0
        "micro_f1": own.micro_f1,
        "macro_f1": np.nanmean(own.f1),
        "threshold": own.threshold,
        "tags_scored": int(scored.sum()),
        "images": own.images,
    }
    return values, own


def validate(run: Run, models: Models, loader: EvalLoader, val: Any, about: About) -> None:
    """Score the models on the Samples `val`, for the checkpoint, two tables and the report."""
    if about["fitted_on"]:
        about.pop("threshold", None)
    values, scores = evaluate(models, loader, about, run.args)
    thresholds = np.where(scores.positives >= FREQUENT, scores.best_threshold, scores.threshold)
    about.update(threshold=scores.threshold, thresholds=thresholds.tolist())
    run.log_eval(values, score=values.get("top1", values["mAP"]))
    if "top1" in values:
        run.draw_baseline("top1", values["largest_class"], "always giving the largest class")
    if values["tags_scored"]:
        chance, deviation = metrics.chance_map(scores.positives, scores.images)
        # An untrained network's scores follow colour and brightness, so they spread more than that.
        luck = max(3 * deviation, min(chance, 100 - chance) / 3)
        luck = min(luck, 0.9 * (100 - chance))  # on a few images, a good model must still pass
        run.compare("mAP", values["mAP"], chance + luck, "lucky random scores")
        run.draw_baseline("mAP", chance, "random scores")
    if not distributed.is_main():
        return

    report.write_tables([run.folder / name for name in report.TABLES], val.labels, scores)
    run.show_table(
        "Tags that can be scored, the weakest first", report.tag_rows(val.labels.tags, scores)
    )
    mistakes = report.mistakes(val, scores)
    run.show("Mistakes on the weakest tags", mistakes, folded=not mistakes)
    if "top1" in values and run.test_due:  # a figure is too slow for every evaluation
        run.show("Confusion matrix", [report.confusion(val.labels.tags, scores)])
    model, chooser, pictures = models[about["weights"]], prediction.Chooser(about), []
    with evaluating(model, run.args):
        for sample in examples(val, 16):
            (tags,) = chooser.choose(model(sample["image"][None].to(distributed.device())))
            pictures.append(report.tagged_image(sample, "predicted", tags, val.labels))
    run.show("Validation images", pictures, folded="top1" in values)


def eval_checkpoint(args: Namespace) -> None:
    tables = report.claim_tables(args.output) if args.output else None
    model, about, stored = restore(args)
    models = {about["weights"]: model}
    if stored and len(stored.sets) > 1:  # the other's mAP is shown too, as in training
        (name,) = stored.sets.keys() - models.keys()
        models[name] = copy.deepcopy(model)
        stored.load_into(models[name], name)

    labels = data.read_validation_data(args, about)
    val = Samples(labels.paths, args, labels)
    if args.threshold is not None or "threshold" not in about:
        threshold = prediction.UNFITTED if args.threshold is None else args.threshold
        about.update(threshold=threshold, fitted_on="")
    about.setdefault("fitted_on", splits.pack(labels.keys))  # unless we know, it may be this set
    values, scores = evaluate(models, EvalLoader(val, args, buckets=val.buckets), about, args)
    if tables and distributed.is_main():
        with files.together():
            report.write_tables(tables, labels, scores)
    print_metrics(values)


# ----------------------------------------------------------------------------------------- loop


def train(args: Namespace) -> None:
    if args.log_dir:
        log.add_file(Path(args.log_dir, time.strftime("%Y-%m-%d-%H-%M-%S.log")))

    # Data. --ckpt continues a model with its own tags, whereas --model_path may change them.
    source = args.resume_from or args.ckpt or args.model_path
    is_tuned = bool(args.model_path and not args.resume_from)
    start = weights.Stored(source, is_tuned) if source else None  # the weights to start from
    old_tags = start.known if start and args.model_path else []
    fixed = weights.fixed_tags(start, args)
    labels, val_labels, test_labels, seen = data.read_training_data(args, fixed, old_tags)
    tags = labels.tags
    parts = [part for part in (labels, val_labels, test_labels) if part]
    counts = ", ".join(f"{len(part.paths):,} {part.name} images" for part in parts)
    data_in_words = f"{counts}, {len(tags):,} tags"
    log.info(data_in_words)
    if not args.is_stored:
        settle(args, labels, start)
    args.white = images.find_white((x for part in parts for x in part.paths.texts()), args.white)
    samples = Samples(labels.paths, args, labels, training=True)
    val = Samples(val_labels.paths, args, val_labels)
    test = Samples(test_labels.paths, args, test_labels) if test_labels else None

    # Model. A resumed run gets its head later, from `Run`, which checks the data first.
    sizes = samples.sizes + val.sizes + (test.sizes if test else [])
    model = Tagger(args, tags, start, sizes)
    if start and args.resume_from:
        start.load_into(model.backbone, "live", prefix="backbone.")
    elif start and args.ckpt:
        start.load_into(model, "live")
    elif start:
        weights.start_from(model, start)
    if args.freeze_backbone:
        model.backbone.requires_grad_(False).eval()
        for name in args._flags.chosen & {"backbone_lr_scale", "grad_checkpointing", "sync_bn"}:
            log.warn(f"--{name} has no effect on a frozen backbone. See --freeze_backbone")
    if args.grad_checkpointing:
        model.backbone.use_checkpointing()
    if args.sync_bn:
        sync_bn.convert_sync_bn(model)
    layout = torch.contiguous_format if args.adam_8bit else torch.channels_last
    model.to(distributed.device(), memory_format=layout)  # type: ignore[call-overload]

    # Batches. A frozen backbone's tokens are computed once, if they are the same in every epoch.
    train_set: Dataset = samples
    val_set: Dataset = val
    if cached := tokens.can_be_kept(samples, model, args):
        train_set = tokens.Tokens(samples, model, args, np.float16)
        val_set = tokens.Tokens(val, model, args)
    loader = TrainLoader(train_set, args, buckets=samples.buckets)
    val_loader = EvalLoader(val_set, args, buckets=val.buckets)
    is_same_model = start and start.chosen.keys() == model.state_dict().keys()
    if isinstance(model.head, ProbeHead) and not is_same_model:
        with evaluating(model, args):  # on some hundreds of images, the same on all ranks
            batches = [as_batch([sample]) for sample in examples(train_set, 256)]
            pooled = [model.head.pool(model.tokens(inputs(batch)).float()) for batch in batches]
        shares = torch.tensor(labels.counts() / len(samples))
        model.head.start_from(torch.cat(pooled), torch.cat([x["tags"] for x in batches]), shares)

    net = distributed.wrap(model, args.compile)  # the same weights, with gradients shared by ranks
    ema = optim.EMA(model)  # a moving average of the "live" weights; both are evaluated
    if cached:
        ema.model.backbone = model.backbone  # so that a checkpoint holds it once
    ema_every = published.in_updates(args.ema_step, args)  # an update may have several passes
    models = {"live": model, "ema": ema.model}

    # Optimiser. The rate grows with the images in an update; the published batch has 56.
    peak_lr = args.lr * loader.batch_size / 56 * args.gradient_accumulation_steps
    options = {"lr_scales": {"backbone": args.backbone_lr_scale}, "eight_bit": args.adam_8bit}
    optimizer = optim.adamw(model, peak_lr, args.weight_decay, **options)
    optimizer = optim.shard(optimizer, args.shard_optimizer)
    trainable = optim.trainable_parameters(model)
    backbone, head = optim.count_parameters(model.backbone), optim.count_parameters(model.head)
    kind = "an ML-Decoder" if args.use_ml_decoder else "a linear"
    model_in_words = f"{'frozen ' * args.freeze_backbone}{args.model_name} at {args.image_size} px"
    model_in_words += f", with {kind} head. Parameters: backbone {backbone:,}, head {head:,}"
    log.info(f"{model_in_words}; peak learning rate {peak_lr:.3g}")

    # A resume is refused if any of this has changed.
    description = {name: value for part in parts for name, value in part.describe().items()}
    if samples.buckets:
        buckets = [*samples.buckets, samples.sizes]
        description["the checksum of the --arb buckets"] = fingerprints.digest(buckets)
    if isinstance(model.head, ZeroShotHead):
        description["the word vectors"] = fingerprints.digest([model.head.vectors.tolist()])
    about = describe(model)
    about.update(all_tags=labels.all_tags, weights="live", left_out=[])
    if not args.resume_from:  # a tag that is known, or known by its name, stays if no image has it
        new = [] if args.use_names else data.without(tags, old_tags)
        absent = [tags[place] for place in np.flatnonzero(labels.counts() == 0)]
        about["left_out"] = data.without(absent, new)
        if about["left_out"] and start and "threshold" in start.about:
            about["threshold"] = start.about["threshold"]  # these labels cannot fit one for it
    state = {"model": model, "ema": ema.model, "optimizer": optimizer, "about": about}
    with Run(args, description, seen=seen, **state) as run:
        run.describe(model_in_words, data_in_words, OF_TAGS if model.multi_label else OF_CLASSES)
        if args.ckpt and start and not args.resume_from:  # go on from where --ckpt stopped
            start.load_into(ema.model, "ema")
            updates_into_epoch = args.start_step // args.gradient_accumulation_steps
            run.step = args.start_epoch * loader.steps_per_epoch + updates_into_epoch
        del start  # frees its copy of the weights
        keeps_threshold = about["left_out"] and args.model_path
        about["fitted_on"] = "" if keeps_threshold else splits.pack(val_labels.keys)
        is_left_out = torch.tensor(np.isin(tags, about["left_out"]), device=distributed.device())
        if run.step == 0:  # the curves' first point. It stores no threshold, and is never best.pt
            try:
                run.log_eval(evaluate(models, val_loader, about, args)[0])
            except RunError as error:  # until BatchNorm has statistics, half precision may overflow
                log.warn(f"step 0 has no scores, and training goes on: {error}")

        for batch in run.batches(loader):  # all epochs; the batch is on the device
            pixels, targets = inputs(batch), batch["tags"]  # uint8 [B, 3, H, W], bool [B, tags]
            with run.forward(net):  # autocast; ranks share gradients in an update's last pass
                logits = net(pixels)  # [B, tags]
            if about["left_out"]:
                logits = torch.where(is_left_out, logits.detach(), logits)
            if model.multi_label:
                loss = asymmetric_loss(logits, targets, args.gamma_neg, args.gamma_pos, args.margin)
            else:
                loss = F.cross_entropy(logits, targets.float())
            if run.backward(loss):  # true once an update's gradients are complete and finite
                if args.max_grad_norm:
                    nn.utils.clip_grads_with_norm_(trainable, args.max_grad_norm, run.grad_norm)
                lr, beta1 = one_cycle(run.step, loader.total_steps, peak_lr)
                optim.set_lr(optimizer, lr, beta1)  # beta1 is Adam's momentum
                optimizer.step()  # `run` clears the gradients before the next update
                if (run.step + 1) % ema_every == 0:
                    ema.update(args.ema)
                run.log(lr=lr, beta1=beta1, grad_norm=run.grad_norm)
            run.log(loss=loss)
            if run.eval_due:
                share_of_start = args.ema ** ((run.step + 1) // ema_every)
                about["weights"] = "ema" if share_of_start < FORGOTTEN else "live"
                validate(run, models, val_loader, val, about)
            if run.test_due and test:  # with the weights and the threshold that are now settled
                test_loader = EvalLoader(test, args, buckets=test.buckets)
                settled = {about["weights"]: models[about["weights"]]}
                run.log_test(evaluate(settled, test_loader, about, args)[0])

    command = command_line("--mode", "predict", "--checkpoint", run.folder, "--input", val.paths[0])
    if run.has_learned:
        log.info(f"to tag an image, or a folder: {command}")


# ------------------------------------------------------------------------ prediction and export


class TagPredictor(predictor.Predictor):
    """What `load` returns. `.model` is the network, and `.tags` names its outputs."""

    def __init__(self, args: Namespace) -> None:
        model, self.about, _ = restore(args)
        super().__init__(model, args)
        self.tags = model.tags

    def predict(self, images: Iterable[Any], *options: Any, **named: Any) -> list[dict[str, float]]:
        """{tag: probability} for each path, Pillow image, uint8 array [H, W, 3] or uint8 tensor
        [3, H, W]. The options are threshold, per_tag, spaces and exclude_tags, as the flags."""
        found: dict[int, dict[str, float]] = {}
        with self.running():
            chooser = prediction.Chooser(self.about, *options, **named)
            samples = Samples(self.listed(images), self.args)
            for batch in self.batches(samples, self.args.batch_size, samples.buckets):
                tags = chooser.choose(self.model(batch["image"]))
                found.update(zip(batch["index"].tolist(), tags, strict=True))
        return [found[index] for index in range(len(samples))]


def load(path: str | Path, device: str | torch.device | None = None) -> TagPredictor:
    """A run folder, a checkpoint or an export, for your own program."""
    with predictor.on_device(device):
        return TagPredictor(parse_args(predictor.argv(path)))


def predict(args: Namespace) -> None:
    paths = files.PathList(images.list_images(args.input, "--input"))
    output = args.output and files.output_file(args.output, "tags.jsonl", also=[".json"])
    have_sidecars = prediction.check_sidecars(paths, args) if args.sidecars else set()
    model, about, _ = restore(args)
    hidden = args.exclude_tags if "exclude_tags" in args.given else None  # not the run's own
    chooser = prediction.Chooser(about, args.threshold, args.per_tag, args.spaces, hidden)
    samples = Samples(paths, args)
    loader = EvalLoader(samples, args, buckets=samples.buckets)

    def compute(batch: Batch) -> list[prediction.Row]:
        pairs = zip(batch["index"].tolist(), chooser.choose(model(batch["image"])), strict=True)
        return [{"path": str(paths[index]), "tags": tags} for index, tags in pairs]

    with evaluating(model, args):
        if not output:
            for rows in loader.map(compute, skip=have_sidecars):
                prediction.deliver(rows if distributed.is_main() else [], args)
                is_unread = distributed.all_objects(getattr(sys.stdout, "is_unread", False))[0]
                if is_unread and not args.sidecars:  # as after `| head`
                    break
            return
        # Finished rows serve a later job on the same inputs. Their sidecars lie in one place.
        inputs = [fingerprints.of_inputs(paths, args.input), args.sidecars and paths[0].absolute()]
        made_by = [fingerprints.of_weights(model), about, chosen_for(model, args)]
        with Job(output, args, [*made_by, *inputs]) as job:
            prediction.deliver(job.run(loader, compute), args)
            if distributed.is_main():
                prediction.write_rows(output, job.rows(), paths)


def export(args: Namespace) -> None:
    paths = prediction.claim_export(args.output)
    model, about, _ = restore(args)
    prediction.export(model, about | describe(model), paths, args)


def main() -> None:
    launch(parse_args, train=train, eval=eval_checkpoint, predict=predict, export=export)


if __name__ == "__main__":
    main()
