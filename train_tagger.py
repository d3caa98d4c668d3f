"""A multi-label image tagger: TResNet with FReLU, an ML-Decoder head and the asymmetric loss.

    bash launch.sh train_tagger.py                          # the demo: a minute on a CPU
    bash launch.sh train_tagger.py --imgs_train photos/     # a.txt holds the tags of a.jpg
    bash launch.sh train_tagger.py --imgs_train photos/ --label_train tags.csv \\
        --model_name resnet50.a1_in1k --pretrained --image_size 224
    bash launch.sh train_tagger.py --mode predict --checkpoint RUN --input new_photos/

The recipe is ML-Danbooru's. ML-Decoder: Ridnik et al., arXiv:2111.12933. Asymmetric loss:
Ben-Baruch et al., arXiv:2009.14119. The manual is docs/tagger.md.
"""

import copy
import json
import math
import time
from argparse import Namespace
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image, ImageEnhance, ImageOps
from torch import Tensor, nn

from common import checkpoint, distributed, flags, log
from common.cli import Parser, note_idle
from common.data.files import PathList, output_file, write_text
from common.data.images import list_images, read_image, to_image, to_tensor
from common.data.label_files import tag_key, write_sidecars
from common.data.tables import write_csv
from common.errors import UserError, refuse_if, some
from common.launch import command_line, launch
from common.loader import EvalLoader, TrainLoader, examples
from common.methods.tagger.buckets import Buckets, build_buckets, fit, read_buckets
from common.methods.tagger.data import add_data_flags, read_training_data, read_validation_data
from common.methods.tagger.labels import Labels, read_vocabulary, read_word_vectors
from common.methods.tagger.metrics import MultiLabelScorer, TagScores
from common.methods.tagger.model import Backbone, is_tresnet
from common.methods.tagger.onnx_export import export_onnx
from common.methods.tagger.published import TaggerFile
from common.optim import EMA, adamw, count_parameters, set_lr, shard, trainable_parameters
from common.precision import evaluating, full_precision
from common.report import Picture
from common.resume import stored_args
from common.run import Run, print_metrics
from common.schedules import one_cycle
from common.sync_bn import convert_sync_bn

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
# A run that starts from one of our checkpoints takes these from it, unless they are given.
ARCHITECTURE = ["model_name", "frelu", "image_size", "use_ml_decoder", "zsl", "learn_query"]
ARCHITECTURE += ["num_of_groups", "decoder_embedding", "num_layers_decoder", "mean", "std"]


def parse_args(argv: list[str] | None = None) -> Namespace:
    parser = Parser(
        __doc__,
        method="tagger",
        presets={"tiny": TINY},
        data_flags=["imgs_train", "label_train"],
        batch_per_process=True,
        checkpoint_flags=["checkpoint", "ckpt"],
    )
    parser.set_defaults(epochs=10, batch_size=56, workers=8, seed=41)
    add_data_flags(parser)

    add = parser.group("images")
    add("--image_size", 448, "side of the square; with --arb, of its area", type=flags.positive_int)
    add("--arb", None, "keep aspect ratios: 'auto', or a JSON file of buckets", type=auto_or_path)
    add("--mean", None, "input mean; 0.5, or the pretrained model's", type=float, nargs="+")
    add("--std", None, "input deviation, likewise", type=flags.positive_float, nargs="+")

    add = parser.group("model")
    add("--model_name", "tresnet_l", "tresnet_m, _d, _l, _xl or _tiny, or any timm name")
    add("--frelu", True, "FReLU in a TResNet: over twice the memory", type=flags.boolean)
    add("--use_ml_decoder", True, "0 is average pooling and a linear layer", type=flags.boolean)
    add("--num_of_groups", 512, "decoder queries; fewer are cheaper; negative is 256", type=int)
    add("--decoder_embedding", 1024, "decoder width; negative is 768", type=int)
    add("--num_layers_decoder", 1, "decoder depth", type=flags.positive_int)
    add("--learn_query", False, "train the queries too", type=flags.boolean)
    add("--zsl", False, "zero-shot: each tag's query is its word vector", type=flags.boolean)
    add("--word_vectors", None, "for --zsl: lines of 'tag 0.1 ...', or .npy", type=flags.path)
    add("--ckpt", None, "load these weights strictly; published files work", type=flags.path)

    add = parser.group("training", modes=["train"])
    add("--pretrained", False, "start from timm's weights; best for small sets", type=flags.boolean)
    add("--model_path", None, "fine-tune this model; the tags may differ", type=flags.path)
    add("--start_epoch", 0, "epochs that --ckpt has done", type=flags.non_negative_int)
    add("--start_step", 0, "and forward passes of the next epoch", type=flags.non_negative_int)
    add("--freeze_backbone", False, "train the head alone", type=flags.boolean)
    add("--sync_bn", False, "BatchNorm over all processes; for small batches", type=flags.boolean)
    add("--dropout", None, "in the head; 0.1 in ML-Decoder, else 0", type=flags.share)
    add("--lr", 1e-4, "peak rate for 56 images an update; it is scaled", type=flags.positive_float)
    add("--backbone_lr_scale", 1.0, "try 0.1 with --pretrained", type=flags.positive_float)
    add("--weight_decay", 1e-4, "try 1e-2 if it overfits", type=flags.non_negative_float)
    add("--max_grad_norm", 1.0, "clip the global norm; 0 is off", type=flags.non_negative_float)
    add("--adam_8bit", False, "bitsandbytes' AdamW, to save memory", type=flags.boolean)
    add("--ema", 0.997, "decay of the weight average; lower it for short runs", type=flags.share)
    add("--ema_step", 1, "forward passes between its updates", type=flags.positive_int)
    add("--gamma_neg", 4.0, "how far easy negatives are discounted", type=flags.non_negative_float)
    add("--gamma_pos", 0.0, "the same for positives", type=flags.non_negative_float)
    add("--margin", 0.05, "negatives below this probability cost nothing", type=flags.share)
    flags.add_grad_checkpointing(parser)
    add = parser.group("logging and saving", kind="free", modes=["train"])
    add("--log_dir", None, "also write a time-stamped log into this folder", type=flags.path)

    add = parser.group("prediction", kind="action", modes=["predict", "export"])
    add("--weights", None, "by default, whichever scored higher", choices=["live", "ema"])
    add = parser.group("prediction", kind="action", modes=["eval", "predict"])
    add("--threshold", None, "lowest probability; by default, the fitted one", type=flags.share)
    add = parser.group("prediction", kind="action", modes=["predict"])
    add("--per_tag", False, "use each frequent tag's own fitted threshold", type=flags.boolean)
    add("--spaces", False, "write red_car as 'red car'", type=flags.boolean)
    modes = ["new", "append", "overwrite"]
    add("--sidecars", None, "write tags beside the images", nargs="?", const="new", choices=modes)

    parser.alias("-j", "--workers")
    parser.alias("--log_step", "--log_every", in_updates)
    parser.alias("--save_step", "--save_every", in_updates)
    parser.ignore("--xformers", "attention always uses PyTorch's fused kernels")
    args = parser.resolve(argv)

    if args.mode == "train" and (source := args.model_path or args.ckpt):
        parser.inherit(args, source, ARCHITECTURE)
    check_flags(args)
    return args


def auto_or_path(text: str) -> str:
    return text if text == "auto" else flags.path(text)


def in_updates(passes: int, args: Namespace) -> int:
    return math.ceil(passes / args.gradient_accumulation_steps)


def check_flags(args: Namespace) -> None:
    width = args.decoder_embedding
    refuse_if(width >= 0 and (width < 8 or width % 8), "--decoder_embedding must be 8, 16, 24, ...")
    refuse_if(args.num_of_groups == 0, "--num_of_groups cannot be 0")
    refuse_if(args.zsl != bool(args.word_vectors), "--zsl 1 and --word_vectors need each other")
    if args.zsl:
        refuse_if(not args.use_ml_decoder, "--zsl needs --use_ml_decoder 1")
        refuse_if(args.learn_query, "--zsl has no queries for --learn_query")
    starts_later = args.start_epoch or args.start_step
    refuse_if(starts_later and not args.ckpt, "--start_epoch and --start_step need --ckpt")
    if args.mode == "train":
        refuse_if(args.ckpt and args.model_path, "give --ckpt or --model_path, not both")
    for values in (args.mean, args.std):
        refuse_if(values and len(values) not in (1, 3), "--mean and --std take 1 or 3 numbers")
    if args.frelu and not is_tresnet(args.model_name):
        note_idle(args, "frelu", "on other models than the TResNets")
    if not args.use_ml_decoder:
        names = "num_of_groups decoder_embedding num_layers_decoder learn_query"
        note_idle(args, names, "with --use_ml_decoder 0")


# -------------------------------------------------------------------------------------- samples


def weak_randaugment(image: Image.Image, rng: np.random.Generator) -> Image.Image:
    """Two operations of RandAugment, with small ranges and none that changes a colour's hue."""
    for _ in range(2):
        name = list(OPERATIONS)[rng.integers(len(OPERATIONS))]
        image = OPERATIONS[name](image, 0.3 if rng.random() < 0.5 else -0.3)
    return image


def affine(image: Image.Image, *matrix: float) -> Image.Image:
    return image.transform(image.size, Image.Transform.AFFINE, matrix)


OPERATIONS = {  # each takes an image and a magnitude from -1 to 1
    "Identity": lambda image, m: image,
    "ShearX": lambda image, m: affine(image, 1, 0.1 * m, 0, 0, 1, 0),
    "ShearY": lambda image, m: affine(image, 1, 0, 0, 0.1 * m, 1, 0),
    "TranslateX": lambda image, m: affine(image, 1, 0, -int(0.1 * m * image.width), 0, 1, 0),
    "TranslateY": lambda image, m: affine(image, 1, 0, 0, 0, 1, -int(0.1 * m * image.height)),
    "Rotate": lambda image, m: image.rotate(8 * m),
    "Brightness": lambda image, m: ImageEnhance.Brightness(image).enhance(1 + 0.1 * m),
    "Contrast": lambda image, m: ImageEnhance.Contrast(image).enhance(1 + 0.1 * m),
    "Sharpness": lambda image, m: ImageEnhance.Sharpness(image).enhance(1 + 0.2 * m),
    "Posterize": lambda image, m: ImageOps.posterize(image, 8 - round(4 * abs(m))),
    "AutoContrast": lambda image, m: ImageOps.autocontrast(image),
    "Equalize": lambda image, m: ImageOps.equalize(image),
}


class Samples:
    """Images squashed to a square or, with --arb, fitted to their bucket's size."""

    def __init__(self, data: Labels | PathList, args: Namespace, training: bool = False) -> None:
        self.labels = data if isinstance(data, Labels) else None
        self.paths = data.paths if isinstance(data, Labels) else data
        self.side, self.training = args.image_size, training
        buckets: Buckets = []
        if args.arb and training and args.arb != "auto":
            buckets = read_buckets(args.arb, self.paths, self.side)
        elif args.arb:
            buckets = build_buckets(self.paths, self.side, args.global_batch if training else 1)
        self.buckets = [indices for _, indices in buckets] or None
        self.sizes = [size for size, _ in buckets]
        self.bucket_of = np.zeros(len(self.paths), np.int32)
        for number, (_, indices) in enumerate(buckets):
            self.bucket_of[indices] = number

    def __len__(self) -> int:
        return len(self.paths)

    def load(self, index: int, rng: np.random.Generator) -> dict[str, Any]:
        image = read_image(self.paths[index])
        if self.buckets:
            image = fit(image, self.sizes[self.bucket_of[index]], self.side)
        else:
            image = image.resize((self.side, self.side), Image.Resampling.BILINEAR)
        if self.training:
            image = weak_randaugment(image, rng)
        if self.labels is None:
            return {"image": to_tensor(image)}
        tags = np.zeros(len(self.labels.tags), bool)
        tags[self.labels[index]] = True
        return {"image": to_tensor(image), "tags": torch.from_numpy(tags)}


# ---------------------------------------------------------------------------------------- model


class DecoderLayer(nn.Module):
    """A transformer decoder layer without self-attention, so its cost is linear in the queries."""

    def __init__(self, width: int, dropout: float) -> None:
        super().__init__()
        self.attention = nn.MultiheadAttention(width, 8, dropout=dropout, batch_first=True)
        self.linear1, self.linear2 = nn.Linear(width, 2048), nn.Linear(2048, width)
        self.norm1, self.norm2, self.norm3 = (nn.LayerNorm(width) for _ in range(3))
        self.drop = nn.Dropout(dropout)

    def forward(self, x: Tensor, memory: Tensor) -> Tensor:
        x = self.norm1(x + self.drop(x))
        x = self.norm2(x + self.drop(self.attention(x, memory, memory, need_weights=False)[0]))
        return self.norm3(x + self.drop(self.linear2(self.drop(F.relu(self.linear1(x))))))


class Decoder(nn.Module):
    def __init__(self, features: int, args: Namespace) -> None:
        super().__init__()
        self.width: int = args.decoder_embedding if args.decoder_embedding > 0 else 768
        dropout = 0.1 if args.dropout is None else args.dropout
        self.embed = nn.Linear(features, self.width)
        layers = [DecoderLayer(self.width, dropout) for _ in range(args.num_layers_decoder)]
        self.layers = nn.ModuleList(layers)

    def forward(self, tokens: Tensor, queries: Tensor) -> Tensor:
        """[B, N, features] and [G, width] -> [B, G, width]"""
        memory = F.relu(self.embed(tokens))
        x = queries.expand(tokens.shape[0], -1, -1)
        for layer in self.layers:
            x = layer(x, memory)
        return x


class GroupHead(nn.Module):
    """ML-Decoder: each of G queries answers for K tags.

    Tag c is output `slots[c]` of the G x K. That is output c, until the vocabulary changes.
    """

    slots: Tensor

    def __init__(
        self, features: int, num_tags: int, shape: tuple[int, int], args: Namespace
    ) -> None:
        super().__init__()
        groups, per_group = shape
        self.decoder = Decoder(features, args)
        self.queries = nn.Parameter(torch.randn(groups, self.decoder.width), args.learn_query)
        self.weight = nn.Parameter(torch.empty(groups, self.decoder.width, per_group))
        nn.init.xavier_normal_(self.weight)
        self.bias = nn.Parameter(torch.zeros(num_tags))
        self.register_buffer("slots", torch.arange(num_tags))

    def forward(self, tokens: Tensor) -> Tensor:
        return self.read_out(self.decoder(tokens, self.queries))

    def read_out(self, answers: Tensor) -> Tensor:
        with full_precision(answers.device):  # half-precision logits tie, which distorts ranking
            outputs = torch.einsum("bgd,gdk->bgk", answers.float(), self.weight)
            return outputs.flatten(1).index_select(1, self.slots) + self.bias


class ZeroShotHead(nn.Module):
    """One query a tag, made from its word vector. No weight belongs to any one tag."""

    vectors: Tensor

    def __init__(self, features: int, vectors: Tensor, args: Namespace) -> None:
        super().__init__()
        self.decoder = Decoder(features, args)
        size, width = vectors.shape[1], self.decoder.width
        self.project = nn.Identity() if size == width else nn.Linear(size, width)
        self.weight = nn.Parameter(nn.init.xavier_normal_(torch.empty(width, 1)))
        self.bias = nn.Parameter(torch.zeros(1))
        self.register_buffer("vectors", vectors)

    def forward(self, tokens: Tensor) -> Tensor:
        answers = self.decoder(tokens, F.relu(self.project(self.vectors)))
        with full_precision(answers.device):
            return (answers.float() @ self.weight).squeeze(2) + self.bias


class PlainHead(nn.Module):
    def __init__(self, features: int, num_tags: int, args: Namespace) -> None:
        super().__init__()
        self.drop = nn.Dropout(args.dropout or 0.0)
        self.weight = nn.Parameter(0.01 * torch.randn(num_tags, features))
        self.bias = nn.Parameter(torch.zeros(num_tags))

    def forward(self, tokens: Tensor) -> Tensor:
        with full_precision(tokens.device):
            return F.linear(self.drop(tokens.float().mean(1)), self.weight, self.bias)


def group_shape(
    num_tags: int, num_of_groups: int, at_least: tuple[int, int] = (1, 1)
) -> tuple[int, int]:
    """G and K, with room for every tag."""
    groups = max(min(num_of_groups if num_of_groups > 0 else 256, num_tags), at_least[0])
    return groups, max(-(-num_tags // groups), at_least[1])


class Tagger(nn.Module):
    """Images [B, 3, H, W], as uint8 or as floats from 0 to 1 -> float32 logits [B, tags].

    `start` is the model that its weights will come from, if any.
    """

    mean: Tensor
    std: Tensor

    def __init__(
        self,
        args: Namespace,
        tags: list[str],
        start: TaggerFile | None = None,
        vectors: Tensor | None = None,
        sizes: list[tuple[int, int]] | None = None,
    ) -> None:
        super().__init__()
        self.tags, num_tags = tags, len(tags)
        sizes = [(args.image_size, args.image_size), *(sizes or [])]
        continues = start is not None and start.model_name == args.model_name
        pretrained = args.pretrained and not continues
        self.backbone = Backbone(args.model_name, sizes, pretrained, args.frelu)
        features = self.backbone.width
        self.head: GroupHead | ZeroShotHead | PlainHead
        if vectors is not None:
            self.head = ZeroShotHead(features, vectors, args)
        elif args.use_ml_decoder:
            shape = group_shape(num_tags, args.num_of_groups, start.shape if start else (1, 1))
            self.head = GroupHead(features, num_tags, shape, args)
        else:
            self.head = PlainHead(features, num_tags, args)

        expected = start.about if start and continues else {}
        if pretrained:
            expected = self.backbone.net.pretrained_cfg
        for name in ("mean", "std"):
            values = torch.tensor(getattr(args, name) or expected.get(name, [0.5]))
            self.register_buffer(name, values.float().view(-1, 1, 1), persistent=False)

    def forward(self, images: Tensor) -> Tensor:
        x = images.contiguous(memory_format=torch.channels_last)
        x = x if x.is_floating_point() else x / 255
        return self.head(self.backbone((x - self.mean) / self.std))


@torch.no_grad()
def start_from(model: Tagger, start: TaggerFile) -> None:
    """Load what fits. A tag that `start` knows keeps its query, its weights and its bias."""
    own, old, head, tags = model.state_dict(), start.best, model.head, model.tags
    per_tag = ["head.queries", "head.slots", "head.vectors"]
    if not isinstance(head, ZeroShotHead):
        per_tag += ["head.weight", "head.bias"]
    shared = [name for name in own if name not in per_tag]
    fitting = {
        name: old[name] for name in shared if name in old and old[name].shape == own[name].shape
    }
    if not any(value.ndim > 1 for value in fitting.values()):
        raise UserError(f"--model_path: no weight in {start.path} fits this --model_name")
    model.load_state_dict(fitting, strict=False)
    log.info(f"{start.path}: loaded {len(fitting)} of {len(shared)} tensors that all tags share")
    if fresh := [name for name in shared if name not in fitting]:
        log.warn(f"{len(fresh)} tensors start afresh: {some(fresh)}")
    if isinstance(head, ZeroShotHead):
        return

    old_index = {tag_key(tag): index for index, tag in enumerate(start.about.get("tags", []))}
    kept = [(i, old_index[tag_key(tag)]) for i, tag in enumerate(tags) if tag_key(tag) in old_index]
    weight = old.get("head.weight", torch.empty(0))
    if not kept or weight.ndim != head.weight.ndim or weight.shape[1] != head.weight.shape[1]:
        log.warn(f"no tag keeps its weights: {start.path} has other tags, no names or another head")
        return
    now, before = torch.tensor(kept).T
    head.bias[now] = old["head.bias"][before]
    if isinstance(head, PlainHead):
        head.weight[now] = weight[before]
    else:
        groups, _, per_group = head.weight.shape
        log.info(f"the head has {groups} groups: --num_of_groups cannot remove old ones")
        old_slots = old["head.slots"][before]
        group, column = old_slots // start.shape[1], old_slots % start.shape[1]
        head.queries[: start.shape[0]] = old["head.queries"]
        head.weight[group, :, column] = weight[group, :, column]
        taken = group * per_group + column
        by_column = torch.arange(groups * per_group).view(groups, per_group).T.flatten()
        free = by_column[~torch.isin(by_column, taken)]  # spreads the new tags over the groups
        is_new = ~torch.isin(torch.arange(len(tags)), now)
        head.slots[now], head.slots[is_new] = taken, free[: len(tags) - len(kept)]
    log.info(f"{len(kept)} tags keep what they learned, and {len(tags) - len(kept)} are new")


def restore(args: Namespace, weights: str | None) -> tuple[Tagger, TaggerFile, dict[str, Any]]:
    """The model in --checkpoint, and what there is to know about it."""
    start = TaggerFile(args.checkpoint)
    about = dict(start.about)
    class_map = args.class_map if "class_map" in args.given else None
    vectors = start.live.get("head.vectors")
    if args.zsl and "word_vectors" in args.given:  # other tags, perhaps never seen in training
        names = read_vocabulary(class_map) if class_map else None
        about["tags"], array = read_word_vectors(args.word_vectors, names)
        about.pop("thresholds", None)
        vectors = start.live["head.vectors"] = start.ema["head.vectors"] = torch.from_numpy(array)
    else:
        about["tags"] = start.tags(class_map)
    args.pretrained = False
    sizes = [(args.image_size, 2 * args.image_size)] if args.arb else []
    model = Tagger(args, about["tags"], start, vectors, sizes)
    chosen = {"live": start.live, "ema": start.ema, None: start.best}[weights]
    checkpoint.load_weights(model, chosen, start.path)
    return model.to(distributed.device()).eval(), start, about


# ----------------------------------------------------------------------------------------- loss


def asymmetric_loss(
    logits: Tensor, tags: Tensor, gamma_neg: float = 4, gamma_pos: float = 0, margin: float = 0.05
) -> Tensor:
    """Summed over tags and averaged over images. The focusing weights carry no gradient."""
    logits = logits.float()
    p = logits.sigmoid()
    q = F.relu(p - margin)  # a negative's probability, after the margin
    positive = F.logsigmoid(logits)
    if gamma_pos:
        positive = positive * (1 - p.detach()) ** gamma_pos
    negative = torch.log(1 - q) if margin > 1e-6 else F.logsigmoid(-logits)
    negative = negative * q.detach().square() ** (gamma_neg / 2)  # squares are faster than powers
    return -torch.where(tags, positive, negative).sum() / len(logits)


# ----------------------------------------------------------------------------------- evaluation

FREQUENT = 20  # validation positives that a tag needs for a threshold of its own


def evaluate(
    models: dict[str, Tagger], loader: EvalLoader, args: Namespace, threshold: float | None = None
) -> tuple[dict[str, float], str, TagScores]:
    """Score each model in one pass. Return the metrics, the better model's name and its scores."""
    scorers = {name: MultiLabelScorer(len(model.tags)) for name, model in models.items()}
    with evaluating(nn.ModuleDict(models), args):
        for batch in loader:
            for name, model in models.items():
                scorers[name].add(model(batch["image"]), batch["tags"])
    scores = {name: scorer.compute(threshold) for name, scorer in scorers.items()}
    mean_ap = {name: 100 * np.nanmean(score.ap) for name, score in scores.items()}
    winner = max(mean_ap, key=lambda name: mean_ap[name])
    best = scores[winner]
    present = best.positives > 0
    metrics = {
        "mAP": mean_ap[winner],
        **{f"mAP_{name}": value for name, value in mean_ap.items()},
        "mAP_prior": 100 * best.positives[present].mean() / best.images,  # of constant scores
        "mAP_all_tags": 100 * np.nansum(best.ap) / len(present),  # as published: absent tags are 0
        "micro_f1": best.micro_f1,
        "macro_f1": np.nanmean(best.f1),
        "threshold": best.threshold,
        "tags_scored": int(present.sum()),
        "images": best.images,
    }
    return metrics, winner, best


def write_per_tag(path: Path, tags: list[str], scores: TagScores) -> None:
    names = ["ap", "precision", "recall", "f1", "best_f1", "best_threshold"]
    values = np.stack([getattr(scores, name) for name in names], axis=1).round(6)
    rows = [
        [tag, count, *(row if count else [""] * len(names))]
        for tag, count, row in zip(tags, scores.positives, values, strict=True)
    ]
    write_csv(path, ["tag", "positives", *names], rows)


def chosen_tags(
    probabilities: Tensor, thresholds: Tensor | float, tags: list[str]
) -> dict[str, float]:
    """The tags that reach their threshold, the most probable first."""
    chosen = (probabilities >= thresholds).nonzero().flatten().tolist()
    scores = {tags[index]: round(float(probabilities[index]), 4) for index in chosen}
    return dict(sorted(scores.items(), key=lambda item: -item[1]))


def pictures(model: Tagger, val: Samples, threshold: float, args: Namespace) -> list[Picture]:
    assert val.labels is not None
    result, tags = [], val.labels.tags
    for sample in examples(val, 16):
        index, pixels = sample["index"], sample["image"]
        with evaluating(model, args):
            probabilities = model(pixels[None].to(distributed.device()))[0].sigmoid().cpu()
        predicted = [f"{t} {p:.2f}" for t, p in chosen_tags(probabilities, threshold, tags).items()]
        true = [tags[tag] for tag in val.labels[index]]
        caption = val.paths[index].name
        caption += f"\npredicted: {some(predicted, 30)}\ntrue: {some(true, 30)}"
        result.append(Picture(ImageOps.contain(to_image(pixels), (192, 192)), caption))
    return result


def validate(
    run: Run, models: dict[str, Tagger], val: Samples, loader: EvalLoader, about: dict[str, Any]
) -> None:
    """Score the models, and put the result in the checkpoint, a table and the report."""
    metrics, winner, scores = evaluate(models, loader, run.args)
    thresholds = np.where(scores.positives >= FREQUENT, scores.best_threshold, scores.threshold)
    about.update(weights=winner, threshold=scores.threshold, thresholds=thresholds.tolist())
    if distributed.is_main():
        write_per_tag(run.folder / "per_tag.csv", about["tags"], scores)
        run.show("Validation images", pictures(models[winner], val, scores.threshold, run.args))
    run.log_eval(metrics, score=metrics["mAP"])


def eval_checkpoint(args: Namespace) -> None:
    live, start, about = restore(args, "live")
    models = {"live": live}
    if start.ema is not start.live:
        models["ema"] = copy.deepcopy(live)
        checkpoint.load_weights(models["ema"], start.ema, start.path)
    val = Samples(read_validation_data(args, about["tags"]), args)
    threshold = about.get("threshold") if args.threshold is None else args.threshold
    loader = EvalLoader(val, args, buckets=val.buckets)
    metrics, _, scores = evaluate(models, loader, args, threshold)
    if args.output and distributed.is_main():
        path = output_file(args.output, "per_tag.csv", signature=b"tag,positives,")
        write_per_tag(path, about["tags"], scores)
    print_metrics(metrics)


# ----------------------------------------------------------------------------------------- loop


def train(args: Namespace) -> None:
    if args.log_dir:
        log.add_file(Path(args.log_dir, time.strftime("%Y-%m-%d-%H-%M-%S.log")))
    source = args.resume_from or args.ckpt or args.model_path
    start = TaggerFile(source) if source else None
    fixed_tags = start.tags(args.class_map) if start and args.ckpt else None
    train_labels, val_labels = read_training_data(args, fixed_tags)
    tags = train_labels.tags
    vectors = torch.from_numpy(read_word_vectors(args.word_vectors, tags)[1]) if args.zsl else None
    samples, val = Samples(train_labels, args, training=True), Samples(val_labels, args)
    loader = TrainLoader(samples, args, buckets=samples.buckets)
    val_loader = EvalLoader(val, args, buckets=val.buckets)

    model = Tagger(args, tags, start, vectors, samples.sizes + val.sizes)
    if start and not args.resume_from:
        if args.ckpt:
            checkpoint.load_weights(model, start.live, start.path)
        else:
            start_from(model, start)
    if args.freeze_backbone:
        model.backbone.requires_grad_(False).eval()
    if args.grad_checkpointing:
        model.backbone.use_checkpointing()
    if args.sync_bn:
        convert_sync_bn(model)
    model.to(distributed.device(), memory_format=torch.channels_last)  # type: ignore[call-overload]
    net = distributed.wrap(model, args.compile)
    ema = EMA(model)
    peak_lr = args.lr * args.global_batch / 56 * args.gradient_accumulation_steps
    scales = {"backbone": args.backbone_lr_scale}
    optimizer = adamw(model, peak_lr, args.weight_decay, lr_scales=scales, eight_bit=args.adam_8bit)
    optimizer = shard(optimizer, args.shard_optimizer)
    trainable = trainable_parameters(model)
    focusing = args.gamma_neg, args.gamma_pos, args.margin
    log.info(
        f"parameters: backbone {count_parameters(model.backbone):,}, "
        f"head {count_parameters(model.head):,}; peak learning rate {peak_lr:.3g}"
    )

    about: dict[str, Any] = {
        "tags": tags,
        "mean": model.mean.flatten().tolist(),
        "std": model.std.flatten().tolist(),
    }
    data = train_labels.describe("training") | val_labels.describe("validation")
    with Run(args, data, model=model, ema=ema.model, optimizer=optimizer, about=about) as run:
        if args.ckpt and start and not args.resume_from:
            checkpoint.load_weights(ema.model, start.ema, start.path)
            passes_done = args.start_step // args.gradient_accumulation_steps
            run.step = args.start_epoch * loader.steps_per_epoch + passes_done
        del start  # a copy of the weights
        for batch in run.batches(loader):
            with run.forward(net):
                logits = net(batch["image"])
            loss = asymmetric_loss(logits, batch["tags"], *focusing)
            if run.backward(loss):
                if args.max_grad_norm:
                    nn.utils.clip_grads_with_norm_(trainable, args.max_grad_norm, run.grad_norm)
                lr, beta1 = one_cycle(run.step, loader.total_steps, peak_lr)
                set_lr(optimizer, lr, beta1)
                optimizer.step()
                if (run.step + 1) % in_updates(args.ema_step, args) == 0:
                    ema.update(args.ema)
                run.log(lr=lr, beta1=beta1, grad_norm=run.grad_norm)
            run.log(loss=loss)
            if run.eval_due:
                validate(run, {"live": model, "ema": ema.model}, val, val_loader, about)
    command = command_line("--mode", "predict", "--checkpoint", run.folder, "--input", val.paths[0])
    log.info(f"to tag an image: {command}")


# ------------------------------------------------------------------------ prediction and export


def predict(args: Namespace) -> None:
    images = Samples(PathList(list_images(args.input, "--input")), args)
    output = args.output and output_file(args.output, "tags.jsonl", b'{"path": ', also=[".json"])
    model, _, about = restore(args, args.weights)
    thresholds = about.get("threshold", 0.75) if args.threshold is None else args.threshold
    if args.per_tag:
        if "thresholds" not in about or args.threshold is not None:
            raise UserError("--per_tag needs an evaluated checkpoint, and no --threshold")
        thresholds = torch.tensor(about["thresholds"])
    tags = about["tags"]
    if args.spaces:  # but ^_^ and o_o keep their faces
        tags = [tag.replace("_", " ") if len(tag) > 3 else tag for tag in tags]

    results = {}
    with evaluating(model, args):
        for batch in EvalLoader(images, args, buckets=images.buckets):
            probabilities = model(batch["image"]).sigmoid().cpu()
            for index, row in zip(batch["index"].tolist(), probabilities, strict=True):
                results[index] = chosen_tags(row, thresholds, tags)
                scores = ", ".join(f"{tag} {score:.2f}" for tag, score in results[index].items())
                print(f"{images.paths[index]}: {scores}")
    found = {images.paths[index]: results[index] for index in sorted(results)}
    if output:
        lines = [json.dumps({"path": str(path), "tags": scores}) for path, scores in found.items()]
        write_text(output, "\n".join(lines) + "\n")
    if args.sidecars:
        names = {path: list(scores) for path, scores in found.items()}
        write_sidecars(names, args.sidecar_suffix, args.sidecars)


def export(args: Namespace) -> None:
    """Write model.safetensors, model.onnx and tags.txt into a folder, or one kind by its suffix."""
    model, _, about = restore(args, args.weights)
    about.update(mean=model.mean.flatten().tolist(), std=model.std.flatten().tolist())
    output = Path(args.output)
    paths = {suffix: output / f"model{suffix}" for suffix in (".safetensors", ".onnx")}
    tag_list = output / "tags.txt"
    if output.suffix in paths:
        paths, tag_list = {output.suffix: output}, output.with_suffix(".tags.txt")
    elif output.suffix in (".pt", ".pth", ".ckpt"):
        raise UserError(f"--output: {output} should be a folder, or end in .safetensors or .onnx")
    if tag_list.exists() and not any(output.glob("model.*")) and not output.is_file():
        raise UserError(f"--output: {tag_list} exists, and is not from an export. Move it.")
    write_text(tag_list, "\n".join(about["tags"]) + "\n")
    if path := paths.get(".safetensors"):
        checkpoint.save_safetensors(path, model.state_dict(), args=stored_args(args), about=about)
        log.info(f"wrote {path} and {tag_list}")
    if path := paths.get(".onnx"):
        example = torch.rand(3, 3, args.image_size, args.image_size)
        difference = export_onnx(model, example, path)
        log.info(f"wrote {path} and {tag_list}; logits are within {difference:.1g} of PyTorch's")


def main() -> None:
    launch(parse_args, train=train, eval=eval_checkpoint, predict=predict, export=export)


if __name__ == "__main__":
    main()
