"""A multi-label image tagger: TResNet with FReLU, an ML-Decoder head and the asymmetric loss.

    bash launch.sh train_tagger.py                          # the demo: a minute on a CPU
    bash launch.sh train_tagger.py --imgs_train photos/     # a.txt holds the tags of a.jpg
    bash launch.sh train_tagger.py --imgs_train photos/ --label_train tags.csv \\
        --model_name facebook/dinov2-small --pretrained --freeze_backbone --preset linear
    bash launch.sh train_tagger.py --mode predict --checkpoint RUN --input new_photos/

The recipe is ML-Danbooru's. ML-Decoder: Ridnik et al., arXiv:2111.12933. Asymmetric loss:
Ben-Baruch et al., arXiv:2009.14119. The manual is docs/tagger.md.
"""

import copy
import time
from argparse import Namespace
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor, nn

from common import checkpoint, distributed, flags, log
from common.cli import Parser
from common.data import splits
from common.data.files import PathList
from common.data.images import list_images, read_image, to_tensor
from common.data.parallel import shared_by_ranks
from common.errors import RunError
from common.launch import command_line, launch
from common.loader import EvalLoader, TrainLoader
from common.methods.tagger import augment
from common.methods.tagger import predict as prediction
from common.methods.tagger.buckets import (
    auto_or_path,
    build_buckets,
    describe_buckets,
    fit,
    read_buckets,
)
from common.methods.tagger.checks import check_flags, settle_backbone, warn_of_random_weights
from common.methods.tagger.data import add_data_flags, read_training_data, read_validation_data
from common.methods.tagger.labels import Labels, settle_exclusions
from common.methods.tagger.metrics import MultiLabelScorer, TagScores
from common.methods.tagger.model import Backbone, model_name, sharing_tokens
from common.methods.tagger.published import TaggerFile, add_published_spellings, in_updates
from common.methods.tagger.report import (
    compare_with_chance,
    draw_chance,
    pictures,
    worst_tags,
    write_per_tag,
    write_suspects,
)
from common.methods.tagger.weights import fixed_tags, restore_model, start_from, word_vectors
from common.optim import EMA, adamw, count_parameters, set_lr, shard, trainable_parameters
from common.precision import evaluating, full_precision
from common.predictor import loading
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
# A run that starts from one of our checkpoints takes these from it, unless they are given.
ARCHITECTURE = ["model_name", "frelu", "image_size", "use_ml_decoder", "zsl", "learn_query"]
ARCHITECTURE += ["num_of_groups", "decoder_embedding", "num_layers_decoder", "peak_weight"]
ARCHITECTURE += ["mean", "std"]
DATA_FLAGS = ["imgs_train", "label_train", "imgs_val", "label_val"]


def parse_args(argv: list[str] | None = None) -> Namespace:
    parser = Parser(
        __doc__,
        method="tagger",
        presets={"tiny": TINY, "linear": LINEAR},
        data_flags=["imgs_train", "label_train"],
        batch_per_process=True,
        checkpoint_flags=["checkpoint", "ckpt"],
    )
    parser.set_defaults(epochs=10, batch_size=56, seed=41)
    parser.parallel_modes.append("predict")
    parser.run_files += ["per_tag.csv", "suspect_labels.csv"]
    add_data_flags(parser)
    add = parser.group("data", modes=["train", "predict"])
    add("--exclude_tags", None, "tags to leave out, or a .txt file of one a line", nargs="+")

    add = parser.group("images")
    add("--image_size", 448, "side in pixels; --arb keeps only the area", type=flags.positive_int)
    add("--arb", None, "keep aspect ratios: 'auto', or a JSON file of buckets", type=auto_or_path)
    add("--mean", None, "input mean; by default the backbone's, or 0.5", type=float, nargs="+")
    add("--std", None, "input std; the backbone's, or 0.5", type=flags.positive_float, nargs="+")
    add = parser.group("images", modes=["train"])
    advice = "geometry keeps colours; flips mirrors and turns, as for aerial photos"
    add("--augment", "weak", f"weak is a RandAugment; {advice}", choices=list(augment.CHOICES))

    add = parser.group("model")
    sources = "a timm or Hugging Face name or folder, or one of our runs or exports"
    add("--model_name", "tresnet_l", f"tresnet_m, _d, _l, _xl, _tiny, {sources}", type=model_name)
    add("--frelu", True, "use FReLU in a TResNet; takes over twice the memory", type=flags.boolean)
    add("--use_ml_decoder", True, "0 is average pooling and a linear layer", type=flags.boolean)
    add("--peak_weight", 0.0, "with that layer, add this much of a tag's peak", type=flags.share)
    add("--num_of_groups", 512, "decoder queries; fewer are cheaper; -1 means 256", type=int)
    add("--decoder_embedding", 1024, "decoder width; -1 means 768", type=int)
    add("--num_layers_decoder", 1, "decoder depth", type=flags.positive_int)
    add("--learn_query", False, "train the decoder's queries", type=flags.boolean)
    add("--zsl", False, "zero-shot: each tag's query is its word vector", type=flags.boolean)
    add("--word_vectors", None, "for --zsl: lines of 'tag 0.1 ...', or .npy", type=flags.path)
    add("--ckpt", None, "load these weights strictly; published files work", type=flags.path)

    add = parser.group("training", modes=["train"])
    add("--pretrained", False, "load --model_name's weights; for small sets", type=flags.boolean)
    add("--model_path", None, "fine-tune this model; the tags may differ", type=flags.path)
    add("--start_epoch", 0, "epochs that --ckpt has done", type=flags.non_negative_int)
    add("--start_step", 0, "passes that --ckpt did in the next epoch", type=flags.non_negative_int)
    add("--freeze_backbone", False, "train the head alone", type=flags.boolean)
    add("--sync_bn", False, "BatchNorm over all processes; for small batches", type=flags.boolean)
    add("--dropout", None, "dropout in the head; 0.1 in ML-Decoder, else 0", type=flags.share)
    add("--lr", 1e-4, "peak rate per 56 images in an update", type=flags.positive_float)
    add("--backbone_lr_scale", 1.0, "factor on the backbone's rate", type=flags.positive_float)
    add("--weight_decay", 1e-4, "try 1e-2 if the model overfits", type=flags.non_negative_float)
    add("--max_grad_norm", 1.0, "clip the global norm; 0 is off", type=flags.non_negative_float)
    add("--adam_8bit", False, "bitsandbytes' AdamW, to save memory", type=flags.boolean)
    add("--ema", 0.997, "decay of the weights' EMA; lower it for short runs", type=flags.share)
    add("--ema_step", 1, "forward passes between updates of the EMA", type=flags.positive_int)
    add("--gamma_neg", 4.0, "how far easy negatives are discounted", type=flags.non_negative_float)
    add("--gamma_pos", 0.0, "how far easy positives are discounted", type=flags.non_negative_float)
    add("--margin", 0.05, "negatives below this probability cost nothing", type=flags.share)
    flags.add_grad_checkpointing(parser)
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
    add("--sidecars", None, "write tags beside the images", nargs="?", const="new", choices=modes)

    add_published_spellings(parser)
    args = parser.resolve(argv)
    if args.mode == "train" and (args.model_path or args.ckpt):
        parser.inherit(args, args.model_path or args.ckpt, ARCHITECTURE)
    settle_backbone(parser, args)
    settle_exclusions(parser, args)
    check_flags(args)
    return args


# -------------------------------------------------------------------------------------- samples


class Samples:
    """Images squashed to a square or, with --arb, fitted to their bucket's size.

    A batch holds "image", uint8 [B, 3, H, W], and, if there are labels, "tags", bool [B, tags].
    """

    def __init__(
        self, data: Labels | PathList | list[Any], args: Namespace, training: bool = False
    ) -> None:
        self.labels = None if isinstance(data, PathList | list) else data
        self.paths: Any = getattr(data, "paths", data)  # a list may also hold images
        self.side = args.image_size
        self.training = training
        self.augment = args.augment

        # With --arb, a batch comes from one bucket: images of about the same aspect ratio.
        buckets = []
        if args.arb and training and args.arb != "auto":  # its file lists training images only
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
        image = read_image(self.paths[index], least_side=self.side)
        if self.buckets:
            image = fit(image, self.sizes[self.bucket_of[index]], self.side)
        else:
            image = image.resize((self.side, self.side), Image.Resampling.BILINEAR)
        if self.training:
            image = augment.CHOICES[self.augment](image, rng)
        if self.labels is None:
            return {"image": to_tensor(image)}
        tags = np.zeros(len(self.labels.tags), bool)
        tags[self.labels[index]] = True  # indices -> multi-hot
        return {"image": to_tensor(image), "tags": torch.from_numpy(tags)}


# ---------------------------------------------------------------------------------------- model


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

    slots: Tensor

    def __init__(
        self, features: int, num_tags: int, shape: tuple[int, int], args: Namespace
    ) -> None:
        super().__init__()
        groups, per_group = shape
        self.decoder = Decoder(features, args)
        width = self.decoder.width
        self.queries = nn.Parameter(torch.randn(groups, width), requires_grad=args.learn_query)
        self.weight = nn.Parameter(nn.init.xavier_normal_(torch.empty(groups, width, per_group)))
        self.bias = nn.Parameter(torch.zeros(num_tags))
        self.register_buffer("slots", torch.arange(num_tags))

    def forward(self, tokens: Tensor) -> Tensor:
        return self.read_out(self.decoder(tokens, self.queries))

    def read_out(self, answers: Tensor) -> Tensor:
        with full_precision(answers.device):  # half-precision logits tie, which distorts ranking
            outputs = torch.einsum("bgd,gdk->bgk", answers.float(), self.weight)  # [B, G, K]
            return outputs.flatten(1).index_select(1, self.slots) + self.bias  # [B, tags]


class ZeroShotHead(nn.Module):
    """One query a tag, made from its word vector. No weight belongs to any one tag."""

    vectors: Tensor

    def __init__(self, features: int, vectors: Tensor, args: Namespace) -> None:
        super().__init__()
        self.decoder = Decoder(features, args)
        vector_size = vectors.shape[1]
        width = self.decoder.width
        self.project = nn.Identity() if vector_size == width else nn.Linear(vector_size, width)
        self.weight = nn.Parameter(nn.init.xavier_normal_(torch.empty(width, 1)))
        self.bias = nn.Parameter(torch.zeros(1))
        self.register_buffer("vectors", vectors)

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


def group_shape(
    num_tags: int, num_of_groups: int, at_least: tuple[int, int] = (1, 1)
) -> tuple[int, int]:
    """G groups and K tags a group, with room for every tag."""
    min_groups, min_per_group = at_least  # the shape of the head that is being fine-tuned
    wanted = num_of_groups if num_of_groups > 0 else 256
    groups = max(min(wanted, num_tags), min_groups)
    per_group = (num_tags + groups - 1) // groups
    return groups, max(per_group, min_per_group)


class Tagger(nn.Module):
    """Images [B, 3, H, W], as uint8 or as floats from 0 to 1 -> float32 logits [B, tags].

    `start` is the file that its weights will come from, `vectors` are the word vectors of --zsl,
    and `sizes` are the buckets' (width, height).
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
        self.tags = tags
        sizes = [(args.image_size, args.image_size), *(sizes or [])]
        same_backbone = start is not None and start.has_backbone_of(args)
        pretrained = args.pretrained and not same_backbone
        stored = start.about if start and same_backbone else {}
        spec = stored.get("backbone")  # with this, it needs neither the network nor its source
        self.backbone = Backbone(args.model_name, sizes, pretrained, args.frelu, spec)

        features = self.backbone.width
        self.head: GroupHead | ZeroShotHead | PlainHead
        if vectors is not None:
            self.head = ZeroShotHead(features, vectors, args)
        elif args.use_ml_decoder:
            shape = group_shape(len(tags), args.num_of_groups, start.shape if start else (1, 1))
            self.head = GroupHead(features, len(tags), shape, args)
        else:
            self.head = PlainHead(features, len(tags), args)

        # Unless the flags say otherwise, normalise as the backbone's weights expect.
        expected = self.backbone.net.pretrained_cfg if pretrained else stored
        mean = torch.tensor(args.mean or expected.get("mean", [0.5]))
        std = torch.tensor(args.std or expected.get("std", [0.5]))
        self.register_buffer("mean", mean.float().view(-1, 1, 1), persistent=False)
        self.register_buffer("std", std.float().view(-1, 1, 1), persistent=False)

    def forward(self, images: Tensor) -> Tensor:
        x = images.contiguous(memory_format=torch.channels_last)
        x = x if x.is_floating_point() else x / 255
        tokens = self.backbone((x - self.mean) / self.std)  # [B, N positions, features]
        return self.head(tokens)


def restore(args: Namespace) -> tuple[Tagger, TaggerFile, dict[str, Any]]:
    """The model in --checkpoint, its file, and its `about`: tags, normalisation and thresholds."""
    return restore_model(Tagger, args)


# ----------------------------------------------------------------------------------------- loss


def asymmetric_loss(
    logits: Tensor, tags: Tensor, gamma_neg: float = 4, gamma_pos: float = 0, margin: float = 0.05
) -> Tensor:
    """Summed over tags and averaged over images. The focusing weights carry no gradient.

    a tag that is present:  -(1 - p)^gamma_pos * log(p)
    a tag that is absent:   -p_m^gamma_neg * log(1 - p_m),  where p_m = max(p - margin, 0)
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
    return -torch.where(tags, positive, negative).sum() / len(logits)


# ----------------------------------------------------------------------------------- evaluation

FREQUENT = 20  # validation positives that a tag needs for a threshold of its own
FORGOTTEN = 1e-3  # the EMA is the run's model once its start counts for less than this


def evaluate(
    models: dict[str, Tagger], loader: EvalLoader, about: dict[str, Any], args: Namespace
) -> tuple[dict[str, float], TagScores]:
    """Score each model in one pass. Return the metrics and scores of `about`'s "weights".

    Its "threshold" is fitted now if it has none. Of the images that this is "fitted_on", each half
    gets its F1 at a threshold fitted on the other.
    """
    data: Any = loader.dataset  # Samples
    keys = data.labels.keys  # [images], of each one's group
    is_fitted = np.isin(keys, splits.unpack(about, "fitted_on"))
    scorers = {name: MultiLabelScorer(len(data.labels.tags), keys, is_fitted) for name in models}
    with evaluating(nn.ModuleDict(models), args), sharing_tokens(models.values(), args):
        for batch in loader:
            for name, model in models.items():
                scorers[name].add(model(batch["image"]), batch["tags"], batch["index"])

    scores = {name: scorer.compute(about.get("threshold")) for name, scorer in scorers.items()}
    mean_ap = {name: 100 * np.nanmean(score.ap) for name, score in scores.items()}
    own = scores[about["weights"]]
    present = own.positives > 0  # [tags]
    metrics = {
        "mAP": mean_ap[about["weights"]],
        "mAP_low": 100 * own.interval[0],
        "mAP_high": 100 * own.interval[1],
        **{f"mAP_{name}": value for name, value in mean_ap.items()},  # mAP_live and mAP_ema
        "mAP_prior": 100 * own.positives[present].mean() / own.images,  # of constant scores
        "mAP_all_tags": 100 * np.nansum(own.ap) / len(present),  # as published: absent tags are 0
        "micro_f1": own.micro_f1,
        "macro_f1": np.nanmean(own.f1),
        "threshold": own.threshold,
        "tags_scored": int(present.sum()),
        "images": own.images,
    }
    return metrics, own


def validate(
    run: Run, models: dict[str, Tagger], loader: EvalLoader, about: dict[str, Any], weights: str
) -> None:
    """Score the models, and put the result in the checkpoint, two tables and the report."""
    val: Any = loader.dataset
    choice = {"weights": weights, "fitted_on": splits.pack(val.labels.keys)}
    metrics, scores = evaluate(models, loader, choice, run.args)
    thresholds = np.where(scores.positives >= FREQUENT, scores.best_threshold, scores.threshold)
    about.update(choice, threshold=scores.threshold, thresholds=thresholds.tolist())
    if distributed.is_main():
        write_per_tag(run.folder / "per_tag.csv", about["tags"], scores)
        write_suspects(run.folder / "suspect_labels.csv", val.labels, scores)
        run.show("Worst tags", worst_tags(val, scores))
        run.show("Validation images", pictures(models[weights], val, scores.threshold, run.args))
    run.log_eval(metrics, score=metrics["mAP"])
    compare_with_chance(run, metrics["mAP"], scores)


def validate_start(run: Run, models: dict[str, Tagger], loader: EvalLoader) -> None:
    """The curves' first point. It stores no threshold, and never becomes best.pt."""
    val: Any = loader.dataset
    choice = {"weights": "live", "fitted_on": splits.pack(val.labels.keys)}
    try:
        metrics, scores = evaluate(models, loader, choice, run.args)
    except RunError as error:  # until BatchNorm has statistics, half precision may overflow
        log.warn(f"step 0 has no scores, and training goes on: {error}")
        return
    draw_chance(run, scores)
    run.log_eval(metrics)


def eval_checkpoint(args: Namespace) -> None:
    output = prediction.claim_per_tag(args)
    suspects = prediction.claim_suspects(output) if output else None
    model, start, about = restore(args)
    models = {about["weights"]: model}
    if start.ema is not start.live:  # the other weights' mAP is shown too, as in training
        models = {"live": model, "ema": copy.deepcopy(model)}
        checkpoint.load_weights(models["live"], start.live, start.path)
        checkpoint.load_weights(models["ema"], start.ema, start.path)

    with shared_by_ranks():
        labels = read_validation_data(args, about)
    val = Samples(labels, args)
    if args.threshold is not None or "threshold" not in about:
        threshold = prediction.UNFITTED if args.threshold is None else args.threshold
        about.update(threshold=threshold, fitted_on="")
    elif all(start.settings[flag] == getattr(args, flag) for flag in DATA_FLAGS):
        about.setdefault("fitted_on", splits.pack(labels.keys))  # the run's own set
    metrics, scores = evaluate(models, EvalLoader(val, args, buckets=val.buckets), about, args)
    if output and suspects and distributed.is_main():
        write_per_tag(output, about["tags"], scores)
        write_suspects(suspects, labels, scores)
    print_metrics(metrics)


# ----------------------------------------------------------------------------------------- loop


def train(args: Namespace) -> None:
    if args.log_dir:
        log.add_file(Path(args.log_dir, time.strftime("%Y-%m-%d-%H-%M-%S.log")))

    # Data. --ckpt continues a model with its own tags, whereas --model_path may change them.
    source = args.resume_from or args.ckpt or args.model_path
    start = TaggerFile(source) if source else None  # the stored weights and tags to start from
    with shared_by_ranks():
        sets = read_training_data(args, fixed_tags(start, args))
    tags = sets.train.tags
    vectors = word_vectors(start, tags, args) if args.zsl else None  # [tags, vector size]
    samples = Samples(sets.train, args, training=True)
    val = Samples(sets.val, args)
    test = Samples(sets.test, args) if sets.test else None
    loader = TrainLoader(samples, args, buckets=samples.buckets)
    val_loader = EvalLoader(val, args, buckets=val.buckets)

    # Model. A resumed run gets its weights later, from `Run`.
    sizes = samples.sizes + val.sizes + (test.sizes if test else [])
    model = Tagger(args, tags, start, vectors, sizes)
    if not start:
        warn_of_random_weights(args)
    elif not args.resume_from:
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
    net = distributed.wrap(model, args.compile)  # the same weights, with gradients shared by ranks
    ema = EMA(model)  # a moving average of the "live" weights; both are evaluated
    ema_every = in_updates(args.ema_step, args)  # an update may accumulate several batches

    # Optimiser. The rate grows with the images in an update; the published batch has 56.
    peak_lr = args.lr * args.global_batch / 56 * args.gradient_accumulation_steps
    scales = {"backbone": args.backbone_lr_scale}
    optimizer = adamw(model, peak_lr, args.weight_decay, lr_scales=scales, eight_bit=args.adam_8bit)
    optimizer = shard(optimizer, args.shard_optimizer)
    trainable = trainable_parameters(model)
    log.info(
        f"parameters: backbone {count_parameters(model.backbone):,}, "
        f"head {count_parameters(model.head):,}; peak learning rate {peak_lr:.3g}"
    )

    about: dict[str, Any] = {  # saved for prediction; `validate` adds the thresholds
        "tags": tags,
        "all_tags": sets.train.all_tags,  # with those of --exclude_tags, or None
        "backbone": model.backbone.spec,
        "mean": model.mean.flatten().tolist(),
        "std": model.std.flatten().tolist(),
    }
    data = sets.describe() | describe_buckets(samples.buckets, samples.sizes)
    state = {"model": model, "ema": ema.model, "optimizer": optimizer, "about": about}
    with Run(args, data, seen=sets.seen, **state) as run:
        if args.ckpt and start and not args.resume_from:  # go on from where --ckpt stopped
            checkpoint.load_weights(ema.model, start.ema, start.path)
            updates_into_epoch = args.start_step // args.gradient_accumulation_steps
            run.step = args.start_epoch * loader.steps_per_epoch + updates_into_epoch
        del start  # frees its copy of the weights
        models = {"live": model, "ema": ema.model}
        if run.step == 0:
            validate_start(run, models, val_loader)

        for batch in run.batches(loader):  # all epochs; the batch is on the device
            with run.forward(net):  # autocast; ranks share gradients in an update's last pass
                logits = net(batch["image"])  # uint8 [B, 3, H, W] -> [B, tags]
            loss = asymmetric_loss(
                logits, batch["tags"], args.gamma_neg, args.gamma_pos, args.margin
            )
            if run.backward(loss):  # true once an update's gradients are complete and finite
                if args.max_grad_norm:
                    nn.utils.clip_grads_with_norm_(trainable, args.max_grad_norm, run.grad_norm)
                lr, beta1 = one_cycle(run.step, loader.total_steps, peak_lr)  # and Adam's momentum
                set_lr(optimizer, lr, beta1)
                optimizer.step()  # `run` clears the gradients before the next update
                if (run.step + 1) % ema_every == 0:
                    ema.update(args.ema)
                run.log(lr=lr, beta1=beta1, grad_norm=run.grad_norm)
            run.log(loss=loss)
            if run.eval_due:
                share_of_start = args.ema ** ((run.step + 1) // ema_every)
                weights = "ema" if share_of_start < FORGOTTEN else "live"
                validate(run, models, val_loader, about, weights)
            if run.test_due and test:  # with the weights and the threshold that are now settled
                test_loader = EvalLoader(test, args, buckets=test.buckets)
                run.log_test(evaluate({weights: models[weights]}, test_loader, about, args)[0])

    command = command_line("--mode", "predict", "--checkpoint", run.folder, "--input", val.paths[0])
    log.info(f"to tag an image: {command}")


# ------------------------------------------------------------------------ prediction and export


def load(path: str | Path, device: str | torch.device | None = None) -> prediction.TagPredictor:
    """A run folder, a checkpoint or an export, for your own program.

    `load(path).predict(["a.jpg"])` gives [{tag: probability}], and `.model` is the network.
    """
    with loading(parse_args, path, device) as args:
        model, _, about = restore(args)
    return prediction.TagPredictor(model, about, Samples, args)


def predict(args: Namespace) -> None:
    paths = PathList(list_images(args.input, "--input"))
    outputs = prediction.claim_predictions(paths, args)
    model, _, about = restore(args)
    prediction.tag_images(model, about, Samples(paths, args), args, outputs)


def export(args: Namespace) -> None:
    paths = prediction.claim_export(args)
    model, _, about = restore(args)
    prediction.export_model(model, about, args, paths)


def main() -> None:
    launch(parse_args, train=train, eval=eval_checkpoint, predict=predict, export=export)


if __name__ == "__main__":
    main()
