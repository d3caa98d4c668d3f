"""A voxel-wise encoder: from an image to a brain's response, by a read-out of frozen CLIP features.

    bash launch.sh train_neural.py                          # the demo: simulated voxels, on a CPU
    bash launch.sh train_neural.py --images stimuli/ --responses betas.npy
    bash launch.sh train_neural.py --algonauts algonauts_2023/ --solver ridge --layers 3,7
    bash launch.sh train_neural.py --mode predict --checkpoint RUN --input new/ --output out/
    bash launch.sh train_neural.py --mode interpret --checkpoint RUN --bank photos/ --output out/

The recipe and the projection are BrainSCUBA's: Luo, Henderson, Tarr and Wehbe, arXiv:2310.04420.
The manual is docs/neural.md.
"""

import sys
from argparse import Namespace
from pathlib import Path
from typing import Any
from urllib.parse import quote

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image, ImageOps
from torch import Tensor, nn
from tqdm import tqdm

from common import checkpoint, distributed, flags, log
from common.cli import Parser, note_idle
from common.data.arrays import write_array
from common.data.files import cache_folder, digest, output_file, write_atomically
from common.data.images import list_images, to_tensor
from common.data.tables import write_csv
from common.errors import UserError, refuse_if, some
from common.launch import command_line, launch
from common.loader import Batch, EvalLoader, TrainLoader
from common.methods.neural.augment import shift, smooth_resize
from common.methods.neural.data import (
    DATA_FLAGS,
    Study,
    Subject,
    add_data_flags,
    read_training_data,
    read_validation_data,
)
from common.methods.neural.feature_cache import cached_features
from common.methods.neural.layouts import HEMISPHERES, algonauts_images, algonauts_subjects
from common.methods.neural.model import CLIP, Tower, is_local
from common.methods.neural.report import (
    Scores,
    contact_sheet,
    finite_mean,
    histogram,
    score_voxels,
    write_scores,
)
from common.methods.neural.ridge import fit_ridge
from common.methods.neural.stimuli import Stimuli
from common.optim import adamw, count_parameters, set_lr, shard
from common.precision import evaluating, full_precision
from common.report import Picture, write_page
from common.resume import stored_args
from common.run import Run, print_metrics

# ---------------------------------------------------------------------------------------- flags

TINY = {
    "backbone": "test_resnet",
    "pretrained": False,
    "image_size": 48,
    "layers": ["layer1"],
    "grid": 4,
    "alphas": [1e-4, 1e-3, 0.01, 0.1, 1.0, 10.0],
    "shift": 1,
    "lr_init": 0.2,
    "lr_decay": 0.1,
    "weight_decay": 0.001,
    "epochs": 10,
    "workers": 0,
}
ADAMW_FLAGS = (
    "epochs lr_init lr_decay weight_decay gain shift noise zscore compile stop_after profile "
    "gradient_accumulation_steps shard_optimizer log_every eval_every save_every"
)


def parse_args(argv: list[str] | None = None) -> Namespace:
    modes = ["train", "eval", "predict", "export", "interpret"]
    parser = Parser(
        __doc__, method="neural", presets={"tiny": TINY}, data_flags=DATA_FLAGS, modes=modes
    )
    parser.set_defaults(epochs=100, batch_size=32)
    add_data_flags(parser)

    add = parser.group("features")
    add("--backbone", CLIP, "a timm name, or a file or folder of CLIP weights", type=name_or_path)
    add("--pretrained", True, "0 keeps random weights, as a control", type=flags.boolean)
    add("--quick_gelu", None, "0 for local CLIP weights that are not OpenAI's", type=flags.boolean)
    add("--image_size", 224, "images are squashed to this square", type=flags.positive_int)
    add("--layers", None, "inner maps to add: layer2,layer3, or ViT blocks from 0: 3,7", nargs="+")
    add("--grid", 3, "pool those maps to this many cells a side", type=flags.positive_int)
    add = parser.group("machine", kind="machine")
    add("--cache_dir", None, "for features; by default, below ~/.cache", type=flags.path)

    add = parser.group("training", modes=["train"])
    add("--solver", "adamw", "as published, or far faster", choices=["adamw", "ridge"])
    add = parser.group("--solver adamw", modes=["train"])
    add("--lr_init", 3e-4, "learning rate", type=flags.positive_float)
    add("--lr_decay", 0.5, "what the rate shrinks by over the run", type=flags.positive_float)
    add("--weight_decay", 0.015, "on weights and biases", type=flags.non_negative_float)
    add("--gain", 0.05, "largest relative change of brightness", type=flags.share)
    add("--shift", 4, "largest shift, in pixels", type=flags.non_negative_int)
    add("--noise", 0.05, "deviation of the pixel noise", type=flags.non_negative_float)
    add("--zscore", False, "standardise each voxel; outputs keep your units", type=flags.boolean)
    add = parser.group("--solver ridge", modes=["train"])
    help = "penalties to try; by default 13, from 0.01 to 10000"
    add("--alphas", None, help, type=flags.positive_float, nargs="+")
    add("--cv", "auto", "leave-one-out, or its fast approximation", choices=["auto", "loo", "gcv"])

    add = parser.group("interpretation", kind="action", modes=["interpret"])
    add("--bank", None, "a folder of images to describe the voxels with", type=flags.path)
    add("--voxels", None, "to draw, from 0; by default the best", type=int, nargs="+")
    add("--top", 9, "images on a sheet", type=flags.positive_int)
    add("--logit_scale", 150.0, "multiplies the cosines in the softmax", type=flags.positive_float)

    add = parser.group("published spellings", kind="action", modes=["train"])
    add("--save_loc", None, "--out_dir is SAVE_LOC/EXP_NAME", type=flags.path)
    add("--exp_name", None, "likewise; {} becomes the subject")
    parser.alias("--gpus", "--nproc")

    # `--resume 1` needs the run folder, so the published way to name that is read first.
    argv = sys.argv[1:] if argv is None else argv
    first = parser.resolve([*argv, "--resume=0"])
    if first.mode == "train" and (first.save_loc or first.exp_name):
        if first.out_dir:
            raise UserError("give --out_dir, or --save_loc and --exp_name, but not both")
        subjects = "_".join(comma_list(first.subject_id) or ["1"])
        name = (first.exp_name or "subject_{}_ICLR").replace("{}", subjects)
        argv = [*argv, f"--out_dir={Path(first.save_loc or 'results', name)}"]
    args = parser.resolve(argv)
    args.layers, subjects_given = comma_list(args.layers), comma_list(args.subject_id) or []
    if not all(number.isdecimal() and int(number) > 0 for number in subjects_given):
        raise UserError(f"--subject_id: expected numbers from 1, not {some(subjects_given)}")
    args.subject_id = [int(number) for number in subjects_given] or None
    if is_local(args.backbone) and "pretrained" not in args.given:
        args.pretrained = True  # whatever the preset says
    check_flags(args)
    return args


def name_or_path(text: str) -> str:
    return flags.path(text) if is_local(text) else text


def comma_list(words: list[Any] | None) -> list[str] | None:
    """Takes "a,b" and "a b" alike. "none" clears a preset's list."""
    items = ",".join(map(str, words or [])).replace(",", " ").split()
    return list(dict.fromkeys(item for item in items if item != "none")) or None


def check_flags(args: Namespace) -> None:
    if args.mode in ("predict", "interpret"):
        refuse_if(not args.output, f"--mode {args.mode} needs --output")
    refuse_if(args.mode == "interpret" and not args.bank, "--mode interpret needs --bank")
    if is_local(args.backbone):
        refuse_if(not args.pretrained, "--pretrained 0 needs a timm name as --backbone")
    else:
        refuse_if(args.quick_gelu is not None, "--quick_gelu is for a file of CLIP weights")
    if not args.layers:
        refuse_if("grid" in args.given and not args.config, "--grid needs --layers")
    idle = ADAMW_FLAGS if args.solver == "ridge" else "alphas cv"
    note_idle(args, idle, f"with --solver {args.solver}")


# -------------------------------------------------------------------------------------- samples

NOISE_UNIT = 30  # one deviation of the noise, which travels as int8


class Images:
    """Stimuli squashed to a square or, as CLIP and the published bank have it, cropped to one."""

    def __init__(self, stimuli: Stimuli, args: Namespace, crop: bool = False) -> None:
        self.stimuli, self.side, self.crop = stimuli, args.image_size, crop

    def __len__(self) -> int:
        return len(self.stimuli)

    def load(self, index: int, rng: np.random.Generator) -> dict[str, Any]:
        image = self.stimuli.read(index)
        if self.crop:
            image = ImageOps.fit(image, (self.side, self.side), Image.Resampling.BICUBIC)
            return {"image": to_tensor(image)}
        return {"image": smooth_resize(to_tensor(image), self.side)}  # as published: not rounded


class Samples:
    """The training stimuli. A target joins all subjects' voxels, and is NaN where a subject did not
    see the image or a voxel is unusable. Given `features`, these take the images' place."""

    def __init__(self, study: Study, args: Namespace, features: Tensor | None = None) -> None:
        self.images, self.features, self.args = Images(study.stimuli, args), features, args
        self.splits = [subject.train for subject in study.subjects]
        self.usable = np.concatenate([split.usable() for split in self.splits])
        self.rows = np.full((len(study.stimuli), len(self.splits)), -1)
        for number, split in enumerate(self.splits):
            self.rows[split.images, number] = np.arange(len(split.images))
        readable = True if features is None else features[:, 0].isfinite().numpy()
        self.shown = np.flatnonzero((self.rows >= 0).any(1) & readable)

    def __len__(self) -> int:
        return len(self.shown)

    def load(self, index: int, rng: np.random.Generator) -> dict[str, Any]:
        args, image = self.args, self.shown[index]
        responses = [
            split.responses[row] if row >= 0 else np.full_like(split.responses[0], np.nan)
            for split, row in zip(self.splits, self.rows[image], strict=True)
        ]
        target = np.where(self.usable, np.concatenate(responses), np.float32("nan"))
        if self.features is not None:
            return {"features": self.features[image], "target": target}
        pixels = self.images.load(image, rng)["image"]
        return {  # bytes travel to the device four times as fast as floats
            "image": pixels.round().byte(),
            "gain": np.float32(rng.uniform(1 - args.gain, 1 + args.gain)),
            "offset": rng.integers(-args.shift, args.shift + 1, size=2),
            "noise": (NOISE_UNIT * torch.randn(pixels.shape)).round().clamp(-127, 127).char(),
            "target": target,
        }


def augmented(batch: Batch, tower: Tower, args: Namespace) -> Tensor:
    pixels = shift(batch["image"], batch["offset"]) * batch["gain"].view(-1, 1, 1, 1)
    return tower.normalise(pixels).add_(batch["noise"], alpha=args.noise / NOISE_UNIT)


# ---------------------------------------------------------------------------------------- model


class Encoder(nn.Module):
    """Normalised images [B, 3, S, S], or their features [B, D] -> responses [B, all voxels].

    Each subject's read-out is a block of the rows of `linear`. It predicts (response - centre) /
    spread, which is the response itself unless --zscore is given.
    """

    usable: Tensor
    centre: Tensor
    spread: Tensor

    def __init__(self, tower: Tower, voxels: dict[str, int]) -> None:
        super().__init__()
        self.tower = tower
        self.columns, total = {}, 0
        for subject, count in voxels.items():
            self.columns[subject] = slice(total, total + count)
            total += count
        self.linear = nn.Linear(tower.width, total)
        self.register_buffer("usable", torch.ones(total, dtype=torch.bool))
        self.register_buffer("centre", torch.zeros(total))
        self.register_buffer("spread", torch.ones(total))

    def forward(self, x: Tensor) -> Tensor:
        features = self.tower(x) if x.ndim == 4 else x
        with full_precision(x.device):
            return self.linear(features)

    def read_out(self, subject: str) -> tuple[Tensor, Tensor]:
        """One subject's weights and biases in the responses' units, NaN for unusable voxels."""
        own = self.columns[subject]
        spread = self.spread[own].where(self.usable[own], torch.nan)
        weight, bias = self.linear.weight.detach()[own], self.linear.bias.detach()[own]
        return weight * spread[:, None], bias * spread + self.centre[own]

    def respond(self, subject: str, features: Tensor) -> Tensor:
        return F.linear(features.to(self.centre.device), *self.read_out(subject))


def extract(model: Encoder, stimuli: Stimuli, keys: list[str], args: Namespace) -> Tensor:
    """The features [stimuli, D] without augmentation, from the cache as far as it has them."""
    tower, device = model.tower, distributed.device().type
    with evaluating(tower, args):
        precision = torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device)
        # Change this key whenever you change how an image is prepared.
        key = digest(["smooth_resize", args.image_size, precision, tower.fingerprint()])
        folder = cache_folder("features", args.cache_dir) / key
        loader = EvalLoader(Images(stimuli, args), args)
        return cached_features(
            folder, keys, tower.width, loader, lambda batch: tower(tower.normalise(batch["image"]))
        )


def restore(args: Namespace, source: str | None = None) -> tuple[Encoder, dict[str, Any]]:
    """The model in `source` or --checkpoint, and what is known of its subjects. A .chkpt file holds
    a read-out alone, so its tower comes from the flags."""
    path = checkpoint.find(source or args.checkpoint)
    saved = checkpoint.load(path)
    if "model" in saved and "about" in saved:
        for flag in ("backbone", "pretrained", "quick_gelu", "image_size", "layers", "grid"):
            if getattr(args, flag) != saved["args"][flag]:
                raise UserError(f"{path} was fitted with --{flag} {saved['args'][flag]}")
        subjects = saved["about"]["subjects"]
        tower = Tower(args, saved["about"]["tower"])
        model = Encoder(tower, {name: facts["voxels"] for name, facts in subjects.items()})
        checkpoint.load_weights(model, saved["model"], path)
        return model.to(distributed.device()), subjects

    weights = checkpoint.strip_wrappers(saved.get("network", {}))
    if set(weights) != {"linear.weight", "linear.bias"}:
        raise UserError(f"{path} is neither a checkpoint of this script nor a published .chkpt")
    weight, bias = weights["linear.weight"], weights["linear.bias"]
    name = f"subj{(args.subject_id or [1])[0]:02d}"
    subjects = saved.get("subjects", {name: {"voxels": len(bias), "regions": {}}})
    tower = Tower(args)
    if "tower" in saved and saved["tower"] != tower.fingerprint():
        raise UserError(
            f"{path} was fitted on other features than --backbone {args.backbone} gives"
        )
    model = Encoder(tower, dict.fromkeys(subjects, len(bias)))
    checkpoint.load_weights(model.linear, {"weight": weight, "bias": bias}, path)
    model.usable = weight.isfinite().all(1) & bias.isfinite()
    return model.to(distributed.device()), subjects


def training_tower(args: Namespace) -> Tower:
    """A resumed run takes its tower from the checkpoint, and so needs no download."""
    tower = restore(args, args.resume_from)[0].tower if args.resume_from else Tower(args)
    weights = "" if args.pretrained else ", with random weights"
    log.info(f"{tower.width} features from {args.backbone}{weights}")
    if not args.pretrained and "backbone" in args.given and "pretrained" not in args.given:
        log.warn(f"{args.backbone} has random weights. For its trained ones, pass --pretrained 1.")
    return tower


def standardise(model: Encoder, study: Study, args: Namespace) -> None:
    for subject in study.subjects:
        own = model.columns[subject.name]
        std, mean = torch.std_mean(torch.from_numpy(subject.train.responses), dim=0)
        std, mean, usable = std.to(model.spread), mean.to(model.centre), model.usable[own]
        size = float(torch.hypot(mean, std)[usable].median())
        if args.zscore:
            model.centre[own], model.spread[own] = mean.where(usable, 0), std.where(usable, 1)
        elif not 0.2 < size < 2:
            log.warn(
                f"the recipe expects z-scores, and {subject.name}'s responses are of size "
                f"{size:.3g}. Pass --zscore, or --solver ridge."
            )


# ----------------------------------------------------------------------------------------- loss


def squared_error(predicted: Tensor, target: Tensor, voxels: int) -> Tensor:
    """The mean over images and usable voxels. A target of NaN costs nothing."""
    error = torch.where(target.isnan(), 0, predicted - target)
    return error.square().sum() / (len(target) * voxels)


def learning_rate(epoch: int, args: Namespace) -> float:
    """As published, the first epoch (0) has already decayed."""
    return args.lr_init * args.lr_decay ** ((epoch + 1) / args.epochs)


# ----------------------------------------------------------------------------------- evaluation


def evaluate(
    model: Encoder, subjects: list[Subject], features: Tensor
) -> tuple[dict[str, float], dict[str, Scores]]:
    """The means over all voxels, and each subject's scores. Every rank finds the same."""
    scores, images, readable = {}, 0, features[:, 0].isfinite().numpy()
    for subject in subjects:
        val = subject.val.take(readable[subject.val.images])
        if len(val.images) < 3:
            raise UserError(f"fewer than 3 of {subject.name}'s scored images can be read")
        predicted = model.respond(subject.name, features[val.images])
        scores[subject.name] = score_voxels(
            predicted, torch.from_numpy(val.responses), subject.ceiling
        )
        images += len(val.images)
    names = [name for name in scores[subjects[0].name] if all(name in s for s in scores.values())]
    joined = {name: np.concatenate([own[name] for own in scores.values()]) for name in names}
    metrics = {name: finite_mean(values) for name, values in joined.items()}
    if len(subjects) > 1:
        metrics |= {f"r_{name}": finite_mean(own["r"]) for name, own in scores.items()}
    return {**metrics, "voxels": int(np.isfinite(joined["r"]).sum()), "images": images}, scores


class Targets:
    """What gets a contact sheet: each region's mean read-out, and `voxels` or else the best."""

    def __init__(
        self, model: Encoder, subject: str, facts: dict[str, Any], voxels: list[int] | None = None
    ) -> None:
        weight, bias = model.read_out(subject)
        usable = bias.isfinite().cpu().numpy()
        r = facts["r"].numpy() if "r" in facts else np.full(len(bias), np.nan)
        if bad := [v for v in voxels or [] if not (0 <= v < len(bias) and usable[v])]:
            raise UserError(f"--voxels: {some(bad)} not among {subject}'s {len(bias)} or unusable")
        best = [v for v in np.argsort(-r, kind="stable") if usable[v]][:8]
        groups = {f"region {name}": members for name, members in facts["regions"].items()}
        groups |= {f"voxel {voxel}": [voxel] for voxel in voxels or best}
        groups = {name: [v for v in members if usable[v]] for name, members in groups.items()}
        self.names = [name for name in groups if groups[name]]
        self.r = [finite_mean(r[groups[name]]) for name in self.names]
        self.weight = torch.stack([weight[groups[name]].mean(0) for name in self.names])
        self.bias = torch.stack([bias[groups[name]].mean() for name in self.names])


def pictures(targets: Targets, stimuli: Stimuli, top: np.ndarray) -> list[Picture]:
    """A sheet for each target, of the stimuli in its row of `top`."""
    result = []
    for name, r, images in zip(targets.names, targets.r, top, strict=True):
        sheet = contact_sheet([stimuli.read(image) for image in images])
        result.append(Picture(sheet, name if np.isnan(r) else f"{name}, held-out r {r:.2f}"))
    return result


def distributions(subjects: dict[str, Any]) -> list[Picture]:
    return [
        histogram(name, facts["r"].numpy(), facts["r_shuffled"].numpy())
        for name, facts in subjects.items()
        if "r" in facts
    ]


def validate(
    run: Run, model: Encoder, study: Study, features: Tensor, about: dict[str, Any]
) -> None:
    """Score the model, and put the result in the checkpoint, the tables and the report."""
    metrics, scores = evaluate(model, study.subjects, features)
    if distributed.is_main():
        for subject in study.subjects:
            name, facts = subject.name, about["subjects"][subject.name]
            facts |= {key: torch.tensor(scores[name][key]) for key in ("r", "r_shuffled")}
            penalties = {"alpha": facts["alpha"].double().numpy()} if "alpha" in facts else {}
            write_scores(run.folder / "scores" / name, scores[name] | penalties, subject.regions)
            images = subject.val.images[features[subject.val.images, 0].isfinite().numpy()]
            targets = Targets(model, name, facts)
            predicted = F.linear(features[images].to(targets.bias), targets.weight, targets.bias)
            top = images[predicted.topk(min(9, len(images)), dim=0).indices.T.cpu().numpy()]
            sheets = pictures(targets, study.stimuli, top)
            run.show(f"{name}: held-out images with the highest predictions", sheets)
        run.show("Distribution of r", distributions(about["subjects"]))
    run.log_eval(metrics, score=metrics["r"])


def eval_checkpoint(args: Namespace) -> None:
    study = read_validation_data(args)
    model, known = restore(args)
    subjects = [subject for subject in study.subjects if subject.name in known]
    if not subjects or (len(subjects) < len(study.subjects) and "subject_id" in args.given):
        theirs = some(subject.name for subject in study.subjects)
        raise UserError(f"the model is of {some(known)}, the data of {theirs}: set --subject_id")
    for subject in subjects:
        facts, shape = known[subject.name], subject.val.responses.shape
        if facts["voxels"] != shape[1]:
            raise UserError(
                f"{args.checkpoint} has {facts['voxels']} voxels, but {subject.name}'s responses "
                f"have shape {shape}"
            )
        if "trained_on" not in facts:
            log.warn(f"{args.checkpoint} does not list its training images: overlap is not checked")
        study.refuse_overlap(subject, set(facts.get("trained_on", [])))
    metrics, scores = evaluate(model, subjects, extract(model, study.stimuli, study.keys, args))
    if args.output and distributed.is_main():
        for subject in subjects:
            regions = subject.regions or known[subject.name]["regions"]
            write_scores(Path(args.output, subject.name), scores[subject.name], regions)
    print_metrics(metrics)


# ----------------------------------------------------------------------------- ridge regression


def fit_subject(model: Encoder, subject: Subject, features: Tensor, args: Namespace) -> Tensor:
    """Fill in one read-out, and return its penalties. With --layers, cross-validation also picks
    each voxel's features: where one kind is of no use, a shared penalty cannot silence it."""
    data = subject.train.take(features[subject.train.images, 0].isfinite().numpy())
    x, y = features[data.images].to(distributed.device()), torch.from_numpy(data.responses)
    alphas = sorted(set(args.alphas or np.logspace(-2, 4, 13)))
    choices, split = {"all features": slice(None)}, model.tower.embedding_width
    if args.layers:
        choices |= {"the embedding alone": slice(split), "the layers alone": slice(split, None)}

    own = model.columns[subject.name]
    weight, bias, usable = model.linear.weight[own], model.linear.bias[own], model.usable[own]
    alpha, r2, chosen = (torch.full_like(bias, value) for value in (torch.nan, -torch.inf, -1))
    for number, columns in enumerate(choices.values()):
        fit = fit_ridge(x[:, columns], y, alphas, torch.from_numpy(data.repeats), args.cv)
        better = usable & (fit.r2 > r2)
        weight[better] = 0
        weight[better, columns], bias[better] = fit.weight[better], fit.bias[better]
        alpha[better], r2[better], chosen[better] = fit.alpha[better], fit.r2[better], number
    counts = [f"{(chosen == number).sum()} on {name}" for number, name in enumerate(choices)]
    log.info(f"{subject.name}: median penalty {alpha.nanmedian():.3g}; voxels: {some(counts)}")
    check_penalties(subject.name, alpha[usable], r2[usable], alphas)
    return alpha.cpu()


def check_penalties(subject: str, chosen: Tensor, r2: Tensor, alphas: list[float]) -> None:
    """Noise rightly takes the largest penalty, so only predictable voxels count, if any are."""
    chosen = chosen[r2 > 0.01] if (r2 > 0.01).any() else chosen
    for end, alpha in (("smallest", alphas[0]), ("largest", alphas[-1])):
        count = int((chosen == alpha).sum())
        if len(alphas) > 1 and count > 0.05 * len(chosen):
            log.warn(
                f"{subject}: {count} of the {len(chosen)} best predicted voxels take the {end} "
                f"penalty, {alpha:g}. Extend --alphas beyond it."
            )


def train_ridge(
    model: Encoder, study: Study, features: Tensor, about: dict[str, Any], args: Namespace
) -> None:
    """The closed form is a run of one step."""
    with Run(args, study.describe(), model=model.requires_grad_(False), about=about) as run:
        if run.step:
            log.info("this run is already complete")
        else:
            for subject in study.subjects:
                alpha = fit_subject(model, subject, features, args)
                about["subjects"][subject.name]["alpha"] = alpha
            run.step = 1
            validate(run, model, study, features, about)
    show_next_steps(study, args)


# ----------------------------------------------------------------------------------------- loop


def train(args: Namespace) -> None:
    study = read_training_data(args)
    subjects = {
        subject.name: {
            "voxels": subject.train.responses.shape[1],
            "regions": subject.regions,
            "hemispheres": subject.hemispheres,
            "trained_on": [study.keys[image] for image in subject.train.images],
        }
        for subject in study.subjects
    }
    tower = training_tower(args)
    model = Encoder(tower, {s.name: s.train.responses.shape[1] for s in study.subjects})
    model.usable = torch.from_numpy(np.concatenate([s.train.usable() for s in study.subjects]))
    model.to(distributed.device())
    # Inside a Run, a signal would wait for the end of this. The cache keeps what is finished.
    features = extract(model, study.stimuli, study.keys, args)
    about = {"tower": tower.spec, "subjects": subjects}
    if args.solver == "ridge":
        return train_ridge(model, study, features, about, args)

    voxels, augments = int(model.usable.sum()), args.gain or args.shift or args.noise
    loader = TrainLoader(Samples(study, args, None if augments else features), args)
    standardise(model, study, args)
    net = distributed.wrap(model, args.compile)
    optimizer = adamw(model, args.lr_init, args.weight_decay, decay_all=True)
    optimizer = shard(optimizer, args.shard_optimizer)
    count = count_parameters(model, trainable=True)
    log.info(f"{count:,} trainable parameters; first learning rate {learning_rate(0, args):.3g}")

    with Run(args, study.describe(), model=model, optimizer=optimizer, about=about) as run:
        for batch in run.batches(loader):
            inputs = augmented(batch, tower, args) if augments else batch["features"]
            with run.forward(net):
                predicted = net(inputs)
            loss = squared_error(predicted, (batch["target"] - model.centre) / model.spread, voxels)
            if run.backward(loss):
                lr = learning_rate(run.epoch, args)
                set_lr(optimizer, lr)
                optimizer.step()
                run.log(lr=lr, grad_norm=run.grad_norm)
            run.log(loss=loss)
            if run.eval_due:
                validate(run, model, study, features, about)
    show_next_steps(study, args)


def show_next_steps(study: Study, args: Namespace) -> None:
    bank = "PHOTOS" if args.image_path else study.stimuli.names[-1].parent
    paths = ["--checkpoint", args.out_dir, "--bank", bank, "--output", f"{args.out_dir}/interpret"]
    log.info(f"scores of each voxel and region: {args.out_dir}/scores")
    log.info(f"to see what voxels prefer: {command_line('--mode', 'interpret', *paths)}")


# ------------------------------------------------------------------------ prediction and export


def predict(args: Namespace) -> None:
    """Write the responses to a folder of images or, for the Algonauts folder, a submission."""
    source = flags.path(args.input)
    if folders := algonauts_subjects(source):
        return write_submission(folders, args)
    stimuli = Stimuli(list_images(source, "--input"))
    model, subjects = restore(args)
    paths = output_paths(args, list(subjects), ".npy")
    for path in paths.values():  # measured responses can be called subj01.npy too
        rows = path.with_suffix(".images.csv")
        if path.exists() and not rows.exists():
            raise UserError(f"--output: {path} exists, and is no prediction. Choose another name.")
        output_file(rows, rows.name, signature=b"row,image")
    features = extract(model, stimuli, stimuli.content_keys(), args)
    for name, path in paths.items():
        responses = model.respond(name, features).cpu().numpy()
        rows = path.with_suffix(".images.csv")
        write_array(path, responses)
        write_csv(rows, ["row", "image"], enumerate(map(str, stimuli.names)))
        log.info(f"wrote {path}, of shape {responses.shape}; {rows.name} names the rows")


def write_submission(folders: dict[str, Path], args: Namespace) -> None:
    model, subjects = restore(args)
    names = [name for name in subjects if name in folders and subjects[name].get("hemispheres")]
    if not names:
        raise UserError(f"a submission needs a model trained with --algonauts on {some(folders)}")
    for name in names:
        stimuli = Stimuli(algonauts_images(folders[name], "test"))
        responses = model.respond(name, extract(model, stimuli, stimuli.content_keys(), args))
        halves = responses.cpu().split(subjects[name]["hemispheres"], dim=1)
        for side, half in zip(HEMISPHERES, halves, strict=True):
            write_array(Path(args.output, name, f"{side}_pred_test.npy"), half.numpy())
        log.info(f"wrote the predictions for {len(stimuli)} images to {Path(args.output, name)}")


def output_paths(args: Namespace, subjects: list[str], suffix: str) -> dict[str, Path]:
    """--output is a folder, or the file of a model's only subject."""
    paths = {name: output_file(args.output, name + suffix) for name in subjects}
    if len(set(paths.values())) < len(paths):
        raise UserError(f"--output must be a folder, since the model has {len(paths)} subjects")
    inputs = [*(args.responses or []), *(args.val_responses or []), args.checkpoint]
    inputs = [Path(name).resolve() for name in inputs]
    if taken := [path for path in paths.values() if path.resolve() in inputs]:
        raise UserError(f"--output would overwrite {taken[0]}. Choose another name.")
    return paths


def export(args: Namespace) -> None:
    """Write each subject's read-out as a published .chkpt, which has it under "network". The other
    entries let this script find and check the tower again."""
    model, subjects = restore(args)
    ours = {"format": 1, "args": stored_args(args), "tower": model.tower.fingerprint()}
    for name, path in output_paths(args, list(subjects), ".chkpt").items():
        weight, bias = model.read_out(name)
        network = {"linear.weight": weight.cpu(), "linear.bias": bias.cpu()}
        checkpoint.save(path, {"network": network, "subjects": {name: subjects[name]}, **ours})
        log.info(f"wrote {path}")
    if args.layers or model.tower.width != 512 or model.tower.spec["name"] != CLIP:
        log.warn("the published code cannot use this read-out: it has CLIP ViT-B/32 features only")


# ------------------------------------------------------------------------------- interpretation


class Projection:
    """For each row of `weight`, a softmax blend of a bank's embeddings, and the bank's top images.

    The bank passes through in pieces of any size. The sums are kept relative to the largest logit
    so far, and rescaled when a larger one comes.
    """

    def __init__(self, weight: Tensor, bias: Tensor, width: int, scale: float, top: int) -> None:
        self.weight, self.bias, self.scale, self.top = weight, bias, scale, top
        self.norm = weight.norm(dim=1, keepdim=True)  # 0 gives NaN: that voxel prefers nothing
        self.peak = torch.full_like(self.norm, -torch.inf)
        self.mass, self.square_mass, self.length = weight.new_zeros(3, len(weight), 1)
        self.direction = weight.new_zeros(len(weight), width)
        self.top_responses = weight.new_empty(len(weight), 0)
        self.top_images = self.top_responses.long()

    def add(self, features: Tensor, embeddings: Tensor, images: Tensor) -> None:
        """`features` are what the weights apply to, and the raw `embeddings` are blended."""
        drive = self.weight @ features.T
        logits = self.scale * drive / self.norm
        peak = torch.maximum(self.peak, logits.amax(1, keepdim=True))
        shares, fade = (logits - peak).exp(), (self.peak - peak).exp()
        self.peak = peak
        self.mass = fade * self.mass + shares.sum(1, keepdim=True)
        self.square_mass = fade**2 * self.square_mass + shares.square().sum(1, keepdim=True)
        self.length = fade * self.length + shares @ embeddings.norm(dim=1, keepdim=True)
        self.direction.mul_(fade).addmm_(shares, F.normalize(embeddings, dim=1))

        responses = torch.cat([self.top_responses, drive + self.bias[:, None]], dim=1)
        images = torch.cat([self.top_images, images.expand_as(drive)], dim=1)
        self.top_responses, places = responses.topk(min(self.top, responses.shape[1]), dim=1)
        self.top_images = images.gather(1, places)

    def result(self) -> tuple[Tensor, Tensor]:
        """The blends, whose length and direction are averaged apart, and the effective number of
        images in each."""
        blends = self.length / self.mass * F.normalize(self.direction, dim=1)
        return blends, (self.mass**2 / self.square_mass)[:, 0]


def interpret(args: Namespace) -> None:
    if Path(args.output, "config.yaml").exists():
        raise UserError(
            f"--output: {args.output} is a run folder. Name a new folder, or one in it."
        )
    bank = Stimuli(list_images(args.bank, "--bank"))
    model, subjects = restore(args)
    tower, projections = model.tower, {}
    targets = {name: Targets(model, name, facts, args.voxels) for name, facts in subjects.items()}
    for name, own in targets.items():  # rows: every voxel, then the targets
        weight, bias = model.read_out(name)
        weight, bias = torch.cat([weight, own.weight]), torch.cat([bias, own.bias])
        width = tower.embedding_width
        projections[name] = Projection(weight, bias, width, args.logit_scale, args.top)

    with tqdm(total=len(bank), unit="image", disable=None, leave=False) as progress:
        for batch in EvalLoader(Images(bank, args, crop=True), args):
            with evaluating(tower, args):
                parts = tower.parts(tower.normalise(batch["image"]))
            for projection in projections.values():
                projection.add(tower.join(parts), parts[0], batch["index"])
            progress.update(len(batch["index"]))

    sections = {"Distribution of r": distributions(subjects)}
    for name, projection in projections.items():
        sheets = write_interpretation(Path(args.output, name), projection, targets[name], bank)
        sections[f"{name}: the bank's images with the highest predictions"] = sheets
    sections = {title: section for title, section in sections.items() if section}
    write_page(Path(args.output), f"What the voxels prefer in {args.bank}", sections)
    log.info(f"report: {Path(args.output, 'report.html')}")


def write_interpretation(
    folder: Path, projection: Projection, targets: Targets, bank: Stimuli
) -> list[Picture]:
    voxels = len(projection.weight) - len(targets.names)
    blends, blended = (values.cpu().numpy() for values in projection.result())
    top, responses = projection.top_images.cpu().numpy(), projection.top_responses.cpu().numpy()
    write_array(folder / "projection.npy", blends[:voxels])
    write_array(folder / "blended_images.npy", blended[:voxels])
    names = [*(f"voxel {voxel}" for voxel in range(voxels)), *targets.names]
    row_of = {name: row for row, name in enumerate(names)}  # a voxel with a sheet is there twice
    rows = [
        [name, place + 1, bank.names[image] if np.isfinite(response) else "", response]
        for name, row in row_of.items()
        for place, (image, response) in enumerate(zip(top[row], responses[row], strict=True))
    ]
    write_csv(folder / "top_images.csv", ["target", "rank", "image", "prediction"], rows)
    sheets = pictures(targets, bank, top[voxels:])
    for name, picture, count in zip(targets.names, sheets, blended[voxels:], strict=True):
        picture.caption += f"\nits projection blends {count:.1f} images"
        stem = quote(name.replace(" ", "_", 1), safe=" ")  # a label must not become a path
        with write_atomically(folder / "sheets" / f"{stem}.png") as path:
            assert isinstance(picture.image, Image.Image)
            picture.image.save(path, "png")
    return sheets


def main() -> None:
    modes = {"eval": eval_checkpoint, "predict": predict, "export": export, "interpret": interpret}
    launch(parse_args, train=train, **modes)


if __name__ == "__main__":
    main()
