"""A voxel-wise encoder: from an image to a brain's response, by a read-out of frozen features.

    bash launch.sh train_neural.py                          # the demo: simulated voxels, on a CPU
    bash launch.sh train_neural.py --images stimuli/ --responses betas.npy
    bash launch.sh train_neural.py --mode interpret --checkpoint RUN --bank photos/ --output out/

--preset paper and the projection are BrainSCUBA's: Luo, Henderson, Tarr, Wehbe, arXiv:2310.04420.
The manual is docs/neural.md.
"""

from argparse import Namespace
from collections.abc import Iterable, Iterator
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from common import augment, checkpoint, cli, distributed, flags, log, optim, precision, predictor
from common.backbones import CLIP, is_timm_name, path_or_name
from common.data import files, images, outputs, splits, tables
from common.errors import refuse_if, some
from common.launch import launch
from common.loader import Batch, TrainLoader
from common.methods.neural import data, layouts, published, report, ridge, scores
from common.methods.neural import model as towers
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
SMALL = {"solver": "ridge", "folds": "auto", "layers": ["auto"], "blend": True}
ADAMW_FLAGS = "epochs lr_init lr_decay weight_decay gain shift noise zscore"
ADAMW_FLAGS += " gradient_accumulation_steps shard_optimizer"
PAPER_IMAGES = 8000  # each of the paper's subjects saw more


def preset_for(args: Namespace) -> tuple[str, str]:
    """The recipe of a new run that names none, and the reason."""
    typed = sorted(args.given & {*ADAMW_FLAGS.split()}) if args.solver == "adamw" else []
    if typed := typed or sorted(args.given & {"solver", "neural_activity_path"}):
        return "paper", f"--{typed[0]}. Ridge on inner layers is --preset small"
    flag = "algonauts" if args.algonauts else "images"
    if args.features or not (folder := getattr(args, flag)):
        return "small", "your own features. The published recipe is --preset paper"
    count = files.count_files(folder, images.IMAGE_SUFFIXES, f"--{flag}", PAPER_IMAGES)
    if count < PAPER_IMAGES:
        return "small", f"{count:,} images. The published recipe is --preset paper"
    return "paper", f"{count:,} images or more. Ridge on inner layers is --preset small"


def parse_args(argv: list[str] | None = None) -> Namespace:
    modes = ["train", "eval", "predict", "export", "interpret", "compare"]
    parser = cli.Parser(__doc__, "neural", {"tiny": TINY, "small": SMALL}, data.DATA_FLAGS, modes)
    parser.set_defaults(epochs=100, batch_size=32)
    parser.run_files += scores.RUN_FILES
    parser.most_needed = "--images --responses --stimulus_ids --groups --mask --regions --backbone"
    parser.most_needed += " --features --out_dir --mode --checkpoint --bank --output"

    path = {"type": flags.path}
    paths = {"type": flags.path, "nargs": "+"}
    add = parser.group("data (several files are several subjects)", "fixed", ["train", "eval"])
    add("--images", None, "the folder of the images that were shown", **path)
    add("--features", None, "a matrix (stimuli, features) to use in place of a backbone", **path)
    add("--responses", None, "a matrix (trials, voxels), a 4D volume or a surface file", **paths)
    add("--stimulus_ids", None, "a list or table of each trial's image, as FILE[:COLUMN]", **paths)
    help = "what rows without ids follow, if several fit; natural has img2 before img10"
    add("--row_order", None, help, choices=["natural", "sorted", "trials"])
    help = "each trial's run, as FILE[:COLUMN]; time for a series; none for independent trials"
    add("--groups", None, help, type=lambda x: x if x in data.GROUP_WORDS else flags.path(x))
    add("--mask", None, "a volume, surface or list: only voxels above 0 are modelled", **paths)
    help = "how flat files list a volume: C as NumPy's volume[mask], F as MATLAB's volume(mask)"
    add("--voxel_order", None, help, choices=["C", "F"])
    add("--val_images", None, "folder of the stimuli to score on", **path)
    add("--val_features", None, "the features of the stimuli to score on", **path)
    add("--val_responses", None, "the responses to --val_images", **paths)
    add("--val_stimulus_ids", None, "the image name of each row of --val_responses", **paths)
    add("--val_share", 0.1, "share to hold out, without a scored set or folds", type=flags.share)
    add("--regions", None, "a region label for each voxel, or an atlas; 0 is no region", **paths)
    add("--noise_ceiling", None, "each voxel's explainable share of variance, 0 to 1", **paths)
    splits.add_flags(parser)
    flags.add_white(parser)
    add = parser.group("a square MATLAB or HDF5 matrix", "fixed", ["train", "eval", "predict"])
    add("--transposed", None, "1 if it has a column for each trial; 0 if a row", type=flags.boolean)

    add = parser.group("data in other layouts", "fixed", ["train", "eval"])
    add("--algonauts", None, "the Algonauts 2023 folder, or one subject's folder in it", **path)
    add("--subject_id", None, "subjects, as in 1,2; by default all in --algonauts, or 1", nargs="+")
    add("--neural_activity_path", None, "HDF5 responses, as in cortex_subj_{}.npy", **path)
    add("--image_path", None, "HDF5 images, as in image_data.h5py", **path)
    add("--double_mask_path", None, "the voxels to model, as in double_mask_HCP.pkl", **path)
    add("--volume_functional_path", None, "their places, as in volume_to_functional.pkl", **path)
    add("--early_visual_path", None, "voxels to drop, as in subj0{}/prf-visualrois.nii.gz", **path)

    add = parser.group("features")
    help = "a timm name, a Hugging Face name or folder, CLIP weights, or one of our runs or exports"
    add("--backbone", CLIP, help, type=path_or_name)
    add("--pretrained", True, "0 keeps random weights, as a control", type=flags.boolean)
    add("--quick_gelu", None, "0 for local CLIP weights trained with GELU", type=flags.boolean)
    help = "inner maps to add: layer2,layer3; ViT blocks from 0: 3,7; all; auto for four; or none"
    add("--layers", None, help, nargs="+")
    add("--grid", 3, "pool each inner map to this many cells a side", type=flags.positive_int)
    add("--image_size", 224, "images are squashed to this square", type=flags.positive_int)
    add = parser.group("machine", kind="machine")
    add("--cache_dir", None, "where features are cached; by default in ~/.cache", type=flags.path)

    add = parser.group("training", kind="fixed", modes=["train"])
    add("--solver", "adamw", "adamw is published; ridge is far faster", choices=["adamw", "ridge"])

    add = parser.group("--solver adamw", kind="fixed", modes=["train"])
    add("--lr_init", 3e-4, "learning rate at the start", type=flags.positive_float)
    add("--lr_decay", 0.5, "the last learning rate over --lr_init", type=flags.positive_float)
    add("--weight_decay", 0.015, "decay of weights and biases", type=flags.non_negative_float)
    add("--gain", 0.05, "largest relative change of brightness", type=flags.share)
    add("--shift", 4, "largest shift, in pixels", type=flags.non_negative_int)
    add("--noise", 0.05, "standard deviation of the pixel noise", type=flags.non_negative_float)
    add("--zscore", None, "standardise each voxel; by default, if needed", type=flags.boolean)

    add = parser.group("--solver ridge", kind="fixed", modes=["train"])
    add("--alphas", None, "penalties; by default 0.01 to 1e4", type=flags.positive_float, nargs="+")
    add("--cv", "auto", "loo is leave-one-out, gcv is faster", choices=["auto", "loo", "gcv"])
    help = "score every stimulus, in so many folds; auto is 5, unless there is a set to score"
    add("--folds", None, help, type=lambda x: x if x == "auto" else int(x))
    add("--blend", False, "fit each layer alone, and weigh them for each voxel", type=flags.boolean)

    add = parser.group("interpretation", kind="action", modes=["interpret"])
    add("--bank", None, "for interpret: a folder of images to rank for each voxel", type=flags.path)
    add("--voxels", None, "voxels to show, from 0; by default the best 8", type=int, nargs="+")
    add("--top", 9, "top images to list and show for a voxel or region", type=flags.positive_int)
    add("--logit_scale", 150.0, "multiplies the cosines in the softmax", type=flags.positive_float)
    add("--phrases", None, "a file of words or sentences to rank, one a line", type=flags.path)
    help = "a CLIP or SigLIP that matches them with the top images; by default, the backbone"
    add("--text_model", None, help, type=path_or_name)

    add = parser.group("the bank's tags, read as by the tagger", kind="action", modes=["interpret"])
    add("--bank_tags", None, "a table or JSON file of tags, if not sidecars", type=flags.path)
    add("--sidecar_suffix", ".txt", "suffix of the tag files", type=lambda x: "." + x.lstrip("."))
    add("--tag_separator", None, "the mark between tags in a cell or sidecar; by default, detected")
    add("--path_column", None, "the table's column of images; by default, detected")
    add("--tag_column", None, "its column or columns of tags; by default, detected", nargs="+")
    add("--min_confidence", None, "least score of a scored tag; 0 keeps all", type=flags.share)

    add = parser.group("comparison", kind="action", modes=["compare"])
    add("--against", None, "the run to compare --checkpoint with", type=flags.path)
    add("--scores", "scores", "the folder of scores in both runs, such as --mode eval writes")

    published.add_spellings(parser)
    args = parser.resolve(published.translate(parser.read(argv)))
    if args.folds and "folds" in args.given:
        cli.derive(args, {"solver": "ridge"})
    if args.needs_preset:
        parser.choose_preset(args, *preset_for(args))
    if args.solver == "adamw" or "val_share" in args.given:
        cli.derive(args, {"folds": None})
    if args.layers in (["all"], ["auto"]):
        cli.derive(args, {"blend": True})

    needs = {"predict": "output", "interpret": "output bank", "compare": "output against"}
    for name in needs.get(args.mode, "").split():
        refuse_if(not getattr(args, name), f"--mode {args.mode} needs --{name}")
    refuse_if(args.text_model and not args.phrases, "--text_model needs --phrases")
    typed = set() if args.config else args.given
    if args.mode == "eval" and typed & {"images", "features", "responses", "stimulus_ids", "folds"}:
        parser.error("--mode eval scores the run's own set or folds, or else --val_responses")
    refuse_if(typed & {"grid", "blend"} and not args.layers, "--grid and --blend need --layers")
    if "backbone" in args.given and not args.backbone.startswith("test_"):  # timm's toys
        cli.derive(args, {"pretrained": True})  # whatever the preset says
    if not is_timm_name(args.backbone):
        refuse_if(not args.pretrained, "--pretrained 0 needs a timm name as --backbone")
    refuse_if(args.folds and args.solver != "ridge", "--folds needs --solver ridge")
    refuse_if(args.folds not in (None, "auto") and args.folds < 2, "--folds: expected at least 2")
    if args.folds or args.val_responses:
        cli.note_idle(args, "val_share", "with --folds or --val_responses")
    idle = {"ridge": f"{ADAMW_FLAGS} compile stop_after *_every", "adamw": "alphas cv blend"}
    cli.note_idle(args, idle[args.solver], f"with --solver {args.solver}")
    if args.features:
        refuse_if(args.mode == "interpret", "--mode interpret needs a backbone, not --features")
        names = "backbone pretrained quick_gelu layers grid image_size cache_dir gain shift noise"
        cli.note_idle(args, f"{names} blend", "with --features")
    return args


def settle(args: Namespace) -> None:
    """An --image_size that nobody gave becomes the nearest that suits a local backbone."""
    if not (is_timm_name(args.backbone) or args.is_stored):
        cli.derive(args, {"image_size": towers.suitable_size(args.backbone, args.image_size)})


# -------------------------------------------------------------------------------------- samples

# In shapes, B is the batch, S is --image_size, D counts features and V all subjects' voxels.
# A study has the stimuli (the images that were shown) and subjects. A subject's `train` and `val`
# splits each have `images`, as indices into the stimuli, and `responses` [images, voxels].

NOISES = 2**22  # how many different images of noise there are


class Images:
    """Stimuli squashed to a square. With `crop` they are cropped to one, as CLIP does."""

    def __init__(self, stimuli: data.Stimuli, args: Namespace, crop: bool = False) -> None:
        self.stimuli = stimuli
        self.side = args.image_size
        self.crop = crop

    def __len__(self) -> int:
        return len(self.stimuli)

    def load(self, index: int, rng: np.random.Generator) -> dict[str, Any]:
        image = self.stimuli.read(index, self.side)
        if self.crop:
            from torchvision.transforms import functional as TF  # which is slow to import

            most = 10 * min(image.size)  # a longer strip would be enlarged only to be cut off
            image = TF.center_crop(image, [min(image.height, most), min(image.width, most)])
            image = TF.resize(image, self.side, TF.InterpolationMode.BICUBIC)
            return {"image": TF.pil_to_tensor(TF.center_crop(image, self.side))}  # uint8 [3, S, S]
        image = image.reduce((1 + image.width // 2**16, 1 + image.height // 2**16))  # long strips
        return {"image": data.smooth_resize(np.asarray(image), self.side)}  # float32, 0 to 255


class Samples:
    """The training stimuli. Bytes reach the device four times as fast as floats, so a batch holds:

        image   uint8 [B, 3, S, S]  pixels from 0 to 255, neither augmented nor normalised yet
        gain    float32 [B]         a factor on the brightness
        offset  int64 [B, 2]        a shift (dy, dx) in pixels
        noise   int64 [B]           which image of `noise_images` to add
        target  float32 [B, V]      NaN where a subject did not see the image

    Given the stimuli's `features`, a batch holds only those, as float32 [B, D], and the target.
    """

    def __init__(self, study: data.Study, args: Namespace, features: Tensor | None = None) -> None:
        self.args = args
        self.features = features
        if features is None:
            dataset, row = Images(study.stimuli, args), (np.uint8, (3, *[args.image_size] * 2))
            self.resized = data.cached(dataset, row, "resized", lambda x: x["image"].round(), args)
        self.splits = [subject.train for subject in study.subjects]

        # Each stimulus's row in each subject's responses, or -1 if that subject did not see it.
        self.rows = np.full((len(study.stimuli), len(self.splits)), -1)
        for subject, split in enumerate(self.splits):
            self.rows[split.images, subject] = np.arange(len(split.images))
        is_read = self.resized.has_row if features is None else features[:, 0].isfinite().numpy()
        self.shown = np.flatnonzero((self.rows >= 0).any(1) & is_read)

    def __len__(self) -> int:
        return len(self.shown)

    def load(self, index: int, rng: np.random.Generator) -> dict[str, Any]:
        args, stimulus = self.args, self.shown[index]
        responses = [
            split.responses[row] if row >= 0 else np.full_like(split.responses[0], np.nan)
            for split, row in zip(self.splits, self.rows[stimulus], strict=True)
        ]
        target = np.concatenate(responses)  # [V]
        if self.features is not None:
            return {"features": self.features[stimulus], "target": target}

        # The augmentation is drawn here, and `augmented` applies it on the device.
        return {
            "image": torch.from_numpy(self.resized[stimulus].copy()),
            "gain": np.float32(rng.uniform(1 - args.gain, 1 + args.gain)),
            "offset": rng.integers(-args.shift, args.shift + 1, size=2),
            "noise": rng.integers(NOISES),
            "target": target,
        }


@cache
def noise_images(size: int, device: torch.device) -> Tensor:
    """Standard normal [NOISES, size], as windows into one fixed series that stays on the device.
    Noise that the device drew for a whole batch would depend on how the samples are batched."""
    series = np.random.default_rng(0).standard_normal(NOISES + size - 1, np.float32)
    return torch.from_numpy(series).to(device).unfold(0, size, 1)


def augmented(batch: Batch, tower: towers.Tower, args: Namespace) -> Tensor:
    """The model's input: the batch's images shifted, scaled, normalised and with noise added."""
    pixels = augment.shift(batch["image"], batch["offset"])  # uint8 [B, 3, S, S]
    pixels = pixels * batch["gain"].view(-1, 1, 1, 1)  # float32 from here on
    noise = noise_images(pixels[0].numel(), pixels.device)[batch["noise"]].view(pixels.shape)
    return tower.normalise(pixels).add_(noise, alpha=args.noise)


# ---------------------------------------------------------------------------------------- model


class Encoder(nn.Module):
    """A frozen image model (the tower), and a linear read-out of its features for each voxel.

    The features are the tower's embedding and the pooled maps of --layers, joined to unit length.
    `forward` predicts (response - centre) / spread. Scores and predictions call it on cached
    features. Export and interpretation need a linear model, whose weights `read_out` gives.
    """

    usable: Tensor  # bool [V], false for a voxel that is constant or not finite in training
    centre: Tensor  # [V], 0 unless `standardise` sets it
    spread: Tensor  # [V], 1 unless `standardise` sets it

    def __init__(self, tower: towers.Tower, voxels: dict[str, int]) -> None:
        super().__init__()
        self.tower = tower
        ends = np.cumsum([0, *voxels.values()]).tolist()
        self.columns = dict(zip(voxels, map(slice, ends, ends[1:]), strict=True))  # by subject
        self.linear = nn.Linear(tower.width, ends[-1])
        self.register_buffer("usable", torch.ones(ends[-1], dtype=torch.bool))
        self.register_buffer("centre", torch.zeros(ends[-1]))
        self.register_buffer("spread", torch.ones(ends[-1]))

    def forward(self, x: Tensor) -> Tensor:
        """Normalised images [B, 3, S, S], or their features [B, D] -> [B, V]."""
        features = self.tower(x) if x.ndim == 4 else x  # [B, D]
        with precision.full_precision(x.device):
            return self.linear(features)

    def read_out(self, subject: str) -> tuple[Tensor, Tensor]:
        """One subject's weights and biases in the responses' units, NaN for unusable voxels."""
        columns = self.columns[subject]
        spread = self.spread[columns].where(self.usable[columns], torch.nan)
        weight = self.linear.weight.detach()[columns] * spread[:, None]  # [voxels, D]
        bias = self.linear.bias.detach()[columns] * spread + self.centre[columns]  # [voxels]
        features = F.normalize(torch.randn(4, weight.shape[1], device=weight.device), dim=1)
        expected = F.linear(features, weight, bias).nan_to_num()  # [4, voxels]
        error = (self.respond(subject, features).nan_to_num() - expected).abs().max()
        problem = "export, interpret and --folds need a linear model: match `read_out` to `forward`"
        refuse_if(error > 0.01 * expected.abs().max(), problem)
        return weight, bias

    def respond(self, subject: str, features: Tensor) -> Tensor:
        """Features [images, D] -> one subject's responses [images, voxels], in their own units."""
        columns = self.columns[subject]
        spread = self.spread[columns].where(self.usable[columns], torch.nan)
        result = spread.new_empty(len(features), len(spread))
        # Small chunks keep [images, V] of all subjects out of memory.
        with precision.evaluating(self, Namespace(precision="fp32")):
            for chunk, part in zip(features.split(256), result.split(256), strict=True):
                part[:] = self.forward(chunk.to(spread.device))[:, columns]
        return result.mul_(spread).add_(self.centre[columns])


def encode(tower: towers.Tower, batch: Batch, args: Namespace) -> Tensor:
    """A batch of `Images` -> features [B, D], without augmentation."""
    with precision.evaluating(tower, args):
        return tower(tower.normalise(batch["image"]))


def extract(tower: towers.Tower, stimuli: data.Stimuli, args: Namespace) -> Tensor:
    """Features [stimuli, D] through the cache, with NaN for images that cannot be read."""
    what = f"{tower.fingerprint()} in {precision.chosen_for(tower, args)}"
    row = (np.float32, tower.width)
    rows = data.cached(Images(stimuli, args), row, what, lambda x: encode(tower, x, args), args)
    return rows.floats(range(len(stimuli)))


def restore(args: Namespace, source: str | None = None) -> tuple[Encoder, dict[str, Any]]:
    """The model in `source` or --checkpoint, and the stored facts about each of its subjects."""
    path = checkpoint.find(source or args.checkpoint)
    saved = checkpoint.load(path)
    if "model" in saved and "about" in saved:
        subjects = saved["about"]["subjects"]
        tower = towers.rebuild(saved, args, path)
        model = Encoder(tower, {name: facts["voxels"] for name, facts in subjects.items()})
        checkpoint.load_weights(model, saved["model"], path)
    else:  # a .chkpt holds only a read-out, so its tower comes from the flags
        settle(args)
        weight, bias, subjects = published.read_chkpt(saved, path, args.subject_id)
        tower = towers.for_read_out(saved, weight.shape[1], args, path)
        model = Encoder(tower, dict.fromkeys(subjects, len(bias)))
        checkpoint.load_weights(model.linear, {"weight": weight, "bias": bias}, path)
        model.usable = weight.isfinite().all(1) & bias.isfinite()
    return model.to(distributed.device()), subjects


def restore_as_published(args: Namespace) -> tuple[Encoder, dict[str, Any]]:
    """The same, but a blend of layers gives way to its read-out of the embedding alone."""
    model, subjects = restore(args)
    if alone := [facts.pop("embedding") for facts in subjects.values() if "embedding" in facts]:
        model.tower.layers, model.tower.width = [], model.tower.embedding_width
        for name in ("weight", "bias"):
            setattr(model.linear, name, nn.Parameter(torch.cat([fit.pop(name) for fit in alone])))
        for facts, fit in zip(subjects.values(), alone, strict=True):
            facts |= fit  # its own r and q
        r = torch.cat([fit["r"] for fit in alone]).nanmean()
        log.info(f"as published, this takes the read-out of the embedding alone: val/r {r:.3f}")
        log.info("to include the inner layers, train with --blend 0")
    return model.to(distributed.device()), subjects


def standardise(model: Encoder, study: data.Study, args: Namespace) -> None:
    """Set each voxel's centre and spread: the published learning rate suits z-scores only."""
    for subject in study.subjects:
        columns, responses = model.columns[subject.name], torch.from_numpy(subject.train.responses)
        std, mean = (each.to(model.spread) for each in torch.std_mean(responses, dim=0))
        usable = model.usable[columns]
        are_z_scores = (mean.abs() < std / 4) & (std > 0.3) & (std < 1.5)  # or means of some
        if args.zscore or (args.zscore is None and not are_z_scores[usable].all()):
            log.info(f"{subject.name}'s voxels are standardised. Outputs keep your units")
            model.centre[columns] = mean.where(usable, 0)
            model.spread[columns] = std.where(usable, 1)


# ----------------------------------------------------------------------------------------- loss


def squared_error(predicted: Tensor, target: Tensor, usable: Tensor) -> Tensor:
    """The mean squared error over images and `usable` voxels [V]. A NaN target adds nothing."""
    error = torch.where(usable & ~target.isnan(), predicted - target, 0)  # [B, V]
    return error.square().sum() / (len(target) * usable.sum())


def learning_rate(epoch: int, args: Namespace) -> float:
    """Exponential decay. As published, the rate of the first epoch (0) has already decayed once."""
    return args.lr_init * args.lr_decay ** ((epoch + 1) / args.epochs)


# ----------------------------------------------------------------------------------- evaluation

SCORES = {
    "r": "Pearson's r of predicted and measured held-out responses, averaged over the voxels",
    "r2": "The share of the held-out responses' variance that is predicted, averaged likewise",
    "score": "The square of r as a percentage of the noise ceiling, as in Algonauts 2023",
}


def evaluate(model: Encoder, subjects: list[data.Subject], features: Tensor) -> tuple[dict, list]:
    """The metrics, and an `Assessment` of each subject. Every rank computes all of them."""
    found = []
    for subject in subjects:
        predicted = subject.cross_validated  # with folds, as the model itself saw these stimuli
        if predicted is None:
            predicted = model.respond(subject.name, features[subject.val.images])
        found.append(scores.Assessment(subject, predicted))  # [images, voxels]

    # A metric is a score's mean over all voxels, if every subject has that score.
    metrics = {}
    for name in ("r", "r2", "r_shuffled", "score"):
        if all(name in own.voxels for own in found):
            metrics[name] = scores.finite_mean(np.hstack([own.voxels[name] for own in found]))
    voxels = [own.regions[0]["scored"] for own in found]
    resampled = np.dot(voxels, [own.resampled_r[0] for own in found]) / (sum(voxels) or np.nan)
    has_folds = any(subject.val.folds is not None for subject in subjects)
    metrics["r_low"], metrics["r_high"] = scores.interval(metrics["r"], resampled, has_folds)
    if len(subjects) > 1:
        metrics |= {f"r_{own.subject.name}": own.regions[0]["r_mean"] for own in found}
    if (null := ridge.null_of_mean_r(subjects)) is not None:  # a small study with --folds
        metrics |= {"r_null": null.mean(), "r_null_sd": null.std()}
        metrics["p"] = float(scores.upper_tail(metrics["r"], null))
    metrics |= {"voxels": sum(voxels), "images": sum(len(own.predicted) for own in found)}
    return metrics, found


def validate(run: Run, model: Encoder, study: data.Study, features: Tensor, about: dict) -> None:
    """Score the model, and put the result in the checkpoint (`about`), tables and the report."""
    metrics, found = evaluate(model, study.subjects, features)
    for own in found if distributed.is_main() else []:
        about["subjects"][own.subject.name] |= {x: torch.tensor(own.voxels[x]) for x in ("r", "q")}
        own.write(run.folder / "scores", study.stimuli)
        report.show(run, own, study)
    report.compare_with_chance(run, found, metrics, ridge.null_of_mean_r(study.subjects))
    run.log_eval(metrics, score=metrics["r"])
    if run.test_due and study.tests:
        run.log_test(evaluate(model, study.tests, features)[0])


@files.together()
def eval_checkpoint(args: Namespace) -> None:
    study = data.Study(args)
    model, fitted = restore(args)
    tower, given = model.tower, study.features
    problem = "a model that was fitted on --features needs --val_features, and no other takes them"
    refuse_if(isinstance(tower, towers.FeatureScaler) == (given is None), problem)
    study.keep_fitted(fitted)
    for recording in study.recordings if args.output else []:
        outputs.claim(scores.score_files(Path(args.output), recording))
    features = extract(tower, study.stimuli, args) if given is None else tower(given)
    study.split(features)
    for subject in study.subjects:
        if not args.allow_overlap:
            subject.leave_out_trained(fitted[subject.name])
        ridge.cross_validate(model, subject, features, args)  # on the run's own data, with --folds
    metrics, found = evaluate(model, study.subjects, features)
    for own in found if args.output and distributed.is_main() else []:
        own.write(Path(args.output), study.stimuli)
    print_metrics(metrics)


# ----------------------------------------------------------------------------------------- loop


def train(args: Namespace) -> None:
    if args.solver == "ridge":  # which accumulation would not make smaller
        args._flags.memory_advice = "Give a --mask, or lower --grid, --layers or --batch_size."
    study = data.Study(args)
    if study.features is None:
        settle(args)
        # A resumed run takes its tower from the checkpoint, and so needs no download.
        tower = restore(args, args.resume_from)[0].tower if args.resume_from else towers.Tower(args)
        args.white = study.stimuli.white
        log.info(report.model_in_words(tower, args))
        # The tower is frozen, so features are extracted once. That comes before the Run, so that a
        # stop signal need not wait for it: the cache keeps what is finished.
        features = extract(tower.to(distributed.device()), study.stimuli, args)  # [stimuli, D]
        study.split(features)
    else:
        study.split(study.features)
        trained = np.unique(np.hstack([subject.train.images for subject in study.subjects]))
        tower = towers.FeatureScaler(study.features.shape[1])
        tower.fit(study.features[trained])
        features = tower(study.features)

    subjects = {subject.name: subject.facts() for subject in study.subjects}
    model = Encoder(tower, {name: facts["voxels"] for name, facts in subjects.items()})
    model.usable = torch.tensor(np.hstack([data.usable(x.train.responses) for x in study.subjects]))
    model.to(distributed.device())
    about = {"tower": tower.spec, "subjects": subjects}  # saved in checkpoints, for `restore`
    state = {"model": model, "about": about, "seen": study.seen}
    if args.solver == "ridge":
        with Run(args, study.description, **state) as run:
            run.describe(report.model_in_words(tower, args), study.summary, SCORES)
            fit_ridge(run, model.requires_grad_(False), study, features, about)
        return report.suggest_next(run, study)

    # Without augmentation, training needs only the features and never runs the tower.
    is_tuned = bool(optim.count_parameters(tower, trainable=True))  # only in an edited copy
    augments = bool(args.gain or args.shift or args.noise or is_tuned) and not args.features
    loader = TrainLoader(Samples(study, args, None if augments else features), args)
    standardise(model, study, args)

    net = distributed.wrap(model, args.compile)  # the model, under DDP and torch.compile
    optimizer = optim.adamw(model, args.lr_init, args.weight_decay, decay_all=True)
    optimizer = optim.shard(optimizer, args.shard_optimizer)

    with Run(args, study.description, optimizer=optimizer, **state) as run:
        run.describe(report.model_in_words(tower, args), study.summary, SCORES)
        if run.step == 0:  # without a score, so that best.pt is never the untrained model
            run.log_eval(evaluate(model, study.subjects, features)[0])
        for batch in run.batches(loader):
            inputs = augmented(batch, tower, args) if augments else batch["features"]
            with run.forward(net):  # mixed precision
                predicted = net(inputs)  # [B, V]
            target = (batch["target"] - model.centre) / model.spread  # [B, V]
            loss = squared_error(predicted, target, model.usable)

            if run.backward(loss):  # true once the update's gradients are complete and finite
                lr = learning_rate(run.epoch, args)
                optim.set_lr(optimizer, lr)
                optimizer.step()  # `run` clears the gradients
                run.log(lr=lr, grad_norm=run.grad_norm)
            run.log(loss=loss)

            if run.eval_due:
                features = extract(tower, study.stimuli, args) if is_tuned else features
                validate(run, model, study, features, about)
    report.suggest_next(run, study)


def fit_ridge(run: Run, model: Encoder, study: data.Study, features: Tensor, about: dict) -> None:
    """Fit each subject's read-out in closed form, and record that as a run of one step."""
    if run.step:
        return log.info("this run is already complete")
    for subject in study.subjects:
        ridge.fit_subject(model, subject, features, run.args)
        ridge.cross_validate(model, subject, features, run.args)  # if it has folds
        if subject.embedding:  # of a blend, for `restore_as_published`
            about["subjects"][subject.name]["embedding"] = subject.embedding
    run.step, run.test_due = 1, True
    validate(run, model, study, features, about)


# ------------------------------------------------------------------------ prediction and export


class ResponsePredictor(predictor.Predictor):
    """What `load` gives."""

    model: Encoder

    @property
    def subjects(self) -> list[str]:
        return list(self.model.columns)

    def predict(self, images: Iterable[Any], subject: str | int | None = None) -> np.ndarray:
        """Responses float32 [images, voxels] in the units of the training data, with NaN for
        unusable voxels. An image is a path, a Pillow image, or a uint8 array or tensor, or else a
        row of --features. A model of several `subjects` needs one's name or number."""
        name = layouts.subject_name(subject) if isinstance(subject, int | np.integer) else subject
        name = name or (self.subjects[0] if len(self.subjects) == 1 else "")
        refuse_if(name not in self.subjects, f"predict needs a subject: {some(self.subjects, 8)}")
        tower = self.model.tower
        with self.running():
            if isinstance(tower, towers.FeatureScaler):
                features = tower(images)
            else:
                dataset = Images(data.Stimuli(self.listed(images), self.args.white), self.args)
                features = torch.empty(len(dataset), tower.width)  # [images, D]
                for batch in self.batches(dataset, self.args.batch_size):
                    features[batch["index"]] = encode(tower, batch, self.args).float().cpu()
            return self.model.respond(name, features).cpu().numpy()


def load(path: str | Path, device: str | torch.device | None = None) -> ResponsePredictor:
    """A run folder, a checkpoint or a .chkpt, for use in a program. A .chkpt needs its backbone.

    responses = load("runs/v4").predict(["a.jpg", "b.jpg"])  # [images, voxels]
    """
    with predictor.on_device(device):
        args = parse_args(predictor.argv(path))
        torch.default_generator.manual_seed(args.seed)  # for a .chkpt of a random backbone
        return ResponsePredictor(restore(args)[0], args)


def output_paths(args: Namespace, subjects: Iterable[str], suffix: str) -> dict[str, Path]:
    """Each subject's file, claimed. --output is a folder, or the file of a model's only subject."""
    paths = {name: files.output_file(args.output, name + suffix) for name in subjects}
    refuse_if(len(set(paths.values())) < len(paths), "several subjects need a folder as --output")
    return paths


def write_responses(parts: dict[Path, slice], model: Encoder, name: str, features: Tensor) -> None:
    """Each file gets its part of a subject's voxels. Only 256 images' are in memory at once."""
    for path, voxels in parts.items() if distributed.is_main() else []:
        files.write_rows(path, (model.respond(name, x)[:, voxels] for x in features.split(256)))
        log.info(f"wrote {path}, with {len(features)} rows")


@files.together()
def predict(args: Namespace) -> None:
    """Write the responses to images or features or, for the Algonauts folder, a submission."""
    model, subjects = restore(args)
    source, tower = flags.path(args.input), model.tower
    if folders := layouts.algonauts_subjects(source):
        for name, parts in layouts.submission_files(subjects, folders, args.output).items():
            stimuli = data.Stimuli(layouts.algonauts_images(folders[name], "test"), args.white)
            write_responses(parts, model, name, extract(tower, stimuli, args))
        return

    paths = output_paths(args, subjects, ".npy")
    if isinstance(tower, towers.FeatureScaler):
        features = tower(layouts.read_features(source, args.transposed).with_columns(tower.width))
    else:
        stimuli = data.Stimuli(files.PathList(images.list_images(source, "--input")), args.white)
        outputs.claim(lists := [path.with_suffix(".images.csv") for path in paths.values()])
        features = extract(tower, stimuli, args)
        for path in lists if distributed.is_main() else []:
            tables.write_csv(path, ["row", "image"], enumerate(map(str, stimuli.names)))
    for name, path in paths.items():
        write_responses({path: slice(None)}, model, name, features)


@files.together()
def export(args: Namespace) -> None:
    """Write a .chkpt for each subject. The published code reads its "network", and the other
    entries let `restore` build and check the tower again."""
    model, subjects = restore_as_published(args)
    stored = stored_args(args) | {"layers": model.tower.layers or None}
    extras = {"format": 1, "args": stored, "tower": model.tower.fingerprint()}
    extras["seen"] = splits.seen_by(args.checkpoint)
    for name, path in output_paths(args, subjects, ".chkpt").items():
        weight, bias = model.read_out(name)
        if isinstance(model.tower, towers.FeatureScaler):
            weight = weight / model.tower.std  # for the user's features as they are
            bias = bias - weight @ model.tower.mean
        network = {"linear.weight": weight.cpu(), "linear.bias": bias.cpu()}
        checkpoint.save(path, {"network": network, "subjects": {name: subjects[name]}, **extras})
        log.info(f"wrote {path}")


def project(weight: Tensor, bias: Tensor, bank: Iterable[Batch], args: Namespace) -> list[Tensor]:
    """For each row of `weight`: a softmax blend of the bank's embeddings, the effective number of
    images in it, the --top images, and their responses. Weights of 0 prefer nothing, and give NaN.

    An image counts by exp(logit - peak), where the peak is the largest logit so far. The sums are
    rescaled when a larger one comes.
    """
    norm = weight.norm(dim=1, keepdim=True)  # [rows, 1]
    peak = torch.full_like(norm, -torch.inf)
    mass = square_mass = length = direction = torch.zeros_like(norm)
    responses = weight.new_empty(len(weight), 0)
    top = responses.long()
    for batch in bank:
        features, embeddings = batch["row"].tensor_split([weight.shape[1]], dim=1)
        products = weight @ features.T  # [rows, images]
        logits = args.logit_scale * products / norm  # scaled cosines, as features have length 1
        new_peak = torch.maximum(peak, logits.amax(1, keepdim=True))
        rescale, peak = (peak - new_peak).exp(), new_peak
        shares = (logits - peak).exp()  # [rows, images]
        mass = rescale * mass + shares.sum(1, keepdim=True)
        square_mass = rescale**2 * square_mass + shares.square().sum(1, keepdim=True)
        # The embeddings' lengths and directions are averaged separately.
        length = rescale * length + shares @ embeddings.norm(dim=1, keepdim=True)
        direction = torch.addmm(rescale * direction, shares, F.normalize(embeddings, dim=1))

        # The new top images are the best of the old ones and this batch.
        responses = torch.cat([responses, products + bias[:, None]], dim=1)
        responses, places = responses.topk(min(args.top, responses.shape[1]), dim=1)
        top = torch.cat([top, batch["index"].expand_as(products)], dim=1).gather(1, places)
    blends = length / mass * F.normalize(direction, dim=1)  # [rows, embedding]
    return [blends, (mass**2 / square_mass)[:, 0], top, responses]


def encode_bank(tower: towers.Tower, bank: data.Stimuli, args: Namespace) -> Iterator[Batch]:
    """Each image's "index", and a "row" of its features and then its raw embedding."""

    def compute(batch: Batch) -> Tensor:
        with precision.evaluating(tower, args):
            parts = tower.parts(tower.normalise(batch["image"]))  # the embedding comes first
        return torch.cat([tower.join(parts), parts[0]], dim=1)

    row = (np.float32, tower.width + tower.embedding_width)
    what = f"bank {tower.fingerprint()} in {precision.chosen_for(tower, args)}"
    rows = data.cached(Images(bank, args, crop=True), row, what, compute, args)
    for indices in torch.tensor(np.flatnonzero(rows.has_row), device=tower.mean.device).split(256):
        yield {"index": indices, "row": rows.floats(indices.tolist()).to(indices.device)}


def contrast(words: towers.Phrases, bank: data.Stimuli, top: Tensor, args: Namespace) -> Tensor:
    """Images of the bank [rows, --top] -> each row's mean embedding by the image-text model, less
    the whole bank's. What fits every image cancels."""
    refuse_if(len(bank) <= args.top, "--phrases needs more images in --bank than --top")
    model, row = words.model, (np.float32, words.embeddings.shape[1])
    args = Namespace(**vars(args) | {"image_size": model.side})
    what = f"words {words.fingerprint} in {precision.chosen_for(model, args)}"
    dataset = Images(bank, args, crop=True)
    with precision.evaluating(model, args):
        rows = data.cached(dataset, row, what, lambda batch: model.images(batch["image"]), args)
    readable = np.flatnonzero(rows.has_row).tolist()
    mean = torch.tensor(sum(rows[index] for index in readable) / len(readable))
    return torch.stack([rows.floats(own).mean(0) - mean for own in top.tolist()])


def describe(words: towers.Phrases, facts: dict[str, Any], preferred: Tensor) -> dict:
    """The five best phrases for each significant voxel, by their cosines with its row of
    `preferred`. A region has the mean cosines of its significant voxels."""
    r, is_sure = facts["r"].numpy(), facts["q"].numpy() <= scores.SIGNIFICANT
    targets = report.targets_of(facts["regions"], r, is_sure, np.flatnonzero(is_sure).tolist())
    log.info(f"{is_sure.sum()} of {len(r)} voxels are predicted significantly, and get phrases")
    described = {}
    for name, voxels in targets.items():
        cosines = words.embeddings @ F.normalize(preferred[voxels], dim=1).mean(0)  # [phrases]
        best = cosines.topk(min(5, len(cosines))).indices.tolist()
        described[name] = [(words.texts[i], round(float(cosines[i]), 4)) for i in best]
    return described


@files.together()
def interpret(args: Namespace) -> None:
    """Show what each voxel and region prefers among the images in --bank."""
    bank = data.Stimuli(files.PathList(images.list_images(args.bank, "--bank")), args.white)
    model, subjects = restore_as_published(args)
    usable = {name: model.usable[columns].tolist() for name, columns in model.columns.items()}
    page = report.Page(bank, subjects, usable, args)
    words = towers.Phrases(model.tower, args) if args.phrases else None
    for name, facts in subjects.items():
        # There is a row for every voxel, and then one for each target: the mean of its voxels.
        weight, bias = model.read_out(name)
        weight = torch.vstack([weight, *(weight[x].mean(0) for x in page.targets[name].values())])
        bias = torch.hstack([bias, *(bias[x].mean() for x in page.targets[name].values())])
        found = project(weight, bias, encode_bank(model.tower, bank, args), args)
        if words and not words.meets_read_out:  # the top images then stand in for the read-out
            weight = contrast(words, bank, found[2], args)
        page.add(name, facts, found, describe(words, facts, weight.cpu()) if words else {})
    page.write()


def main() -> None:
    modes = {"eval": eval_checkpoint, "predict": predict, "export": export, "interpret": interpret}
    launch(parse_args, train=train, compare=report.compare, **modes)


if __name__ == "__main__":
    main()
