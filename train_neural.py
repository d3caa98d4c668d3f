"""A voxel-wise encoder: from an image to a brain's response, by a read-out of frozen features.

    bash launch.sh train_neural.py                          # the demo: simulated voxels, on a CPU
    bash launch.sh train_neural.py --images stimuli/ --responses betas.npy
    bash launch.sh train_neural.py --features gabors.npy --responses betas.nii.gz \\
        --mask brain.nii.gz --solver ridge --folds 5
    bash launch.sh train_neural.py --mode compare --checkpoint RUN --against OTHER --output out/
    bash launch.sh train_neural.py --algonauts algonauts_2023/ --solver ridge --layers 3,7
    bash launch.sh train_neural.py --mode predict --checkpoint RUN --input new/ --output out/
    bash launch.sh train_neural.py --mode interpret --checkpoint RUN --bank photos/ --output out/

The recipe and the projection are BrainSCUBA's: Luo, Henderson, Tarr and Wehbe, arXiv:2310.04420.
The manual is docs/neural.md.
"""

from argparse import Namespace
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from common import checkpoint, distributed, flags, log
from common.augment import shift
from common.data import splits
from common.data.images import list_images, to_tensor
from common.data.outputs import claim
from common.data.parallel import shared_by_ranks
from common.data.tables import write_csv
from common.errors import RunError, UserError
from common.launch import command_line, launch
from common.loader import Batch, EvalLoader, TrainLoader
from common.methods.neural import (
    checks,
    data,
    interpretation,
    layouts,
    published,
    report,
    ridge,
    splitting,
)
from common.methods.neural import predict as prediction
from common.methods.neural.augment import clip_crop, smooth_resize
from common.methods.neural.features import (
    FeatureScaler,
    as_features,
    cached,
    check_given,
    scaler_for,
)
from common.methods.neural.model import CLIP, Tower, is_local, name_or_path
from common.methods.neural.results import RUN_FILES, claim_results, compare, write_results
from common.methods.neural.significance import upper_tail
from common.methods.neural.stimuli import Inputs, KeptImages, Stimuli
from common.optim import adamw, count_parameters, set_lr, shard
from common.precision import evaluating, full_precision
from common.predictor import Predictor, loading
from common.row_cache import RowCache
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


def parse_args(argv: list[str] | None = None) -> Namespace:
    modes = ["train", "eval", "predict", "export", "interpret", "compare"]
    parser = published.PublishedParser(
        __doc__, method="neural", presets={"tiny": TINY}, data_flags=data.DATA_FLAGS, modes=modes
    )
    parser.set_defaults(epochs=100, batch_size=32)
    parser.parallel_modes.append("predict")
    parser.run_files += RUN_FILES

    path = {"type": flags.path}
    paths = {"type": flags.path, "nargs": "+"}
    add = parser.group("data (several files are several subjects)", modes=["train", "eval"])
    add("--images", None, "the folder of stimuli", **path)
    add("--features", None, "your own (stimuli, features), in place of a backbone", **path)
    help = "(images, voxels), or a volume or surface for each; FILE:NAME picks an array"
    add("--responses", None, help, **paths)
    help = "each row's image name, for repeats or another order; FILE:COLUMN picks a column"
    add("--stimulus_ids", None, help, **paths)
    help = "what rows without ids follow, if several fit; natural has img2 before img10"
    add("--row_order", None, help, choices=["natural", "sorted", "trials"])
    help = "FILE[:COLUMN] with each row's run or session; none for independent rows; or time"
    add("--groups", None, help, type=lambda x: x if x in data.GROUP_WORDS else flags.path(x))
    add("--mask", None, "a map of the voxels to model: those above 0", **paths)
    add("--val_images", None, "folder of the stimuli to score on", **path)
    add("--val_features", None, "the features of the stimuli to score on", **path)
    add("--val_responses", None, "the responses to --val_images", **paths)
    add("--val_stimulus_ids", None, "the image name of each row of --val_responses", **paths)
    add("--val_share", 0.1, "share of stimuli held out if there is no scored set", type=flags.share)
    add("--regions", None, "a region label for each voxel, or an atlas; 0 is no region", **paths)
    help = "each voxel's explainable share of variance, 0 to 1; by default from the repeats"
    add("--noise_ceiling", None, help, **paths)
    splits.add_flags(parser)

    add = parser.group("data in other layouts", modes=["train", "eval"])
    add("--algonauts", None, "the Algonauts 2023 folder, or one subject's folder in it", **path)
    add("--subject_id", None, "subjects, as in 1,2; by default all in --algonauts, or 1", nargs="+")
    add("--neural_activity_path", None, "HDF5 responses, as in cortex_subj_{}.npy", **path)
    add("--image_path", None, "HDF5 images, as in image_data.h5py", **path)
    add("--double_mask_path", None, "the voxels to model, as in double_mask_HCP.pkl", **path)
    help = "the modelled voxels' places in the volume, as in volume_to_functional.pkl"
    add("--volume_functional_path", None, help, **path)
    add("--early_visual_path", None, "voxels to drop, as in subj0{}/prf-visualrois.nii.gz", **path)

    add = parser.group("features")
    help = "a timm name, a Hugging Face name or folder, CLIP weights, or one of our runs or exports"
    add("--backbone", CLIP, help, type=name_or_path)
    add("--pretrained", True, "0 keeps random weights, as a control", type=flags.boolean)
    add("--quick_gelu", None, "0 for local CLIP weights trained with GELU", type=flags.boolean)
    add("--layers", None, "inner maps to add: layer2,layer3, or ViT blocks from 0: 3,7", nargs="+")
    add("--grid", 3, "pool each inner map to this many cells a side", type=flags.positive_int)
    add = parser.group("features", kind="free")  # the backbone may choose it, so `restore` checks
    add("--image_size", 224, "images are squashed to this square", type=flags.positive_int)
    add = parser.group("machine", kind="machine")
    add("--cache_dir", None, "where features are cached; by default in ~/.cache", type=flags.path)

    add = parser.group("training", modes=["train"])
    add("--solver", "adamw", "adamw is published; ridge is far faster", choices=["adamw", "ridge"])

    add = parser.group("--solver adamw", modes=["train"])
    add("--lr_init", 3e-4, "learning rate at the start", type=flags.positive_float)
    add("--lr_decay", 0.5, "the last learning rate over --lr_init", type=flags.positive_float)
    add("--weight_decay", 0.015, "decay of weights and biases", type=flags.non_negative_float)
    add("--gain", 0.05, "largest relative change of brightness", type=flags.share)
    add("--shift", 4, "largest shift, in pixels", type=flags.non_negative_int)
    add("--noise", 0.05, "standard deviation of the pixel noise", type=flags.non_negative_float)
    add("--zscore", False, "standardise each voxel; outputs keep your units", type=flags.boolean)

    add = parser.group("--solver ridge", modes=["train"])
    help = "penalties to try; by default 13, from 0.01 to 10000"
    add("--alphas", None, help, type=flags.positive_float, nargs="+")
    help = "how penalties are cross-validated: loo is leave-one-out, gcv its fast approximation"
    add("--cv", "auto", help, choices=["auto", "loo", "gcv"])
    add("--folds", None, "score every stimulus, by cross-validation in so many folds", type=int)

    add = parser.group("interpretation", kind="action", modes=["interpret"])
    add("--bank", None, "a folder of images to describe the voxels with", type=flags.path)
    add("--voxels", None, "voxels to show, from 0; by default the best 8", type=int, nargs="+")
    add("--top", 9, "top images to list and show for a voxel or region", type=flags.positive_int)
    add("--logit_scale", 150.0, "multiplies the cosines in the softmax", type=flags.positive_float)

    add = parser.group("the bank's tags, read as by the tagger", kind="action", modes=["interpret"])
    add("--bank_tags", None, "a table or JSON file of tags, if not sidecars", type=flags.path)
    add("--sidecar_suffix", ".txt", "suffix of the tag files beside the images")
    add("--tag_separator", None, "the mark between tags in a cell or sidecar; by default, detected")
    add("--path_column", None, "the table's column of images; by default, detected")
    add("--tag_column", None, "its column or columns of tags; by default, detected", nargs="+")
    add("--min_confidence", None, "least score of a scored tag; 0 keeps all", type=flags.share)

    add = parser.group("comparison", kind="action", modes=["compare"])
    add("--against", None, "the run to compare --checkpoint with", type=flags.path)
    add("--scores", "scores", "the folder of scores in both runs, such as --mode eval writes")

    args = published.resolve(parser, argv)
    if args.mode == "train":
        parser.inherit(args, None, ["groups"])  # a run that goes on keeps its split
    if is_local(args.backbone) and "pretrained" not in args.given:
        args.pretrained = True  # a path or a hub's name overrides a preset's random ones
    checks.check_flags(args)
    return args


# -------------------------------------------------------------------------------------- samples

# In shapes, B is the batch, S is --image_size, D counts features and V all subjects' voxels.
# A study has the stimuli (the images that were shown) and subjects. A subject's `train` and `val`
# splits each have `images`, as indices into the stimuli, and `responses` [images, voxels].

NOISE_UNIT = 30  # noise is stored as int8, in which this is one standard deviation


class Images:
    """Stimuli squashed to a square. With `crop` they are cropped to one, as CLIP does."""

    def __init__(self, stimuli: Stimuli, args: Namespace, crop: bool = False) -> None:
        self.stimuli = stimuli
        stimuli.least_side = args.image_size  # a large JPEG is then decoded at a reduced scale
        self.side = args.image_size
        self.crop = crop

    def __len__(self) -> int:
        return len(self.stimuli)

    def load(self, index: int, rng: np.random.Generator) -> dict[str, Any]:
        image = self.stimuli.read(index)
        if self.crop:
            return {"image": to_tensor(clip_crop(image, self.side))}  # uint8 [3, S, S]
        return {"image": smooth_resize(to_tensor(image), self.side)}  # float32 [3, S, S], 0 to 255


class Samples:
    """The training stimuli. Bytes reach the device four times as fast as floats, so a batch holds:

        image   uint8 [B, 3, S, S]  pixels from 0 to 255, neither augmented nor normalised yet
        gain    float32 [B]         a factor on the brightness
        offset  int64 [B, 2]        a shift (dy, dx) in pixels
        noise   int8 [B, 3, S, S]   standard normal noise, times NOISE_UNIT
        target  float32 [B, V]      NaN where a subject did not see the image or a voxel is unusable

    Given the stimuli's `features`, a batch holds only those, as float32 [B, D], and the target.
    """

    def __init__(self, study: data.Study, args: Namespace, features: Tensor | None = None) -> None:
        self.args = args
        self.images = Images(study.stimuli, args)
        self.features = features
        if features is None:
            self.kept = KeptImages(len(study.stimuli), args.image_size)
        self.splits = [subject.train for subject in study.subjects]
        self.usable = np.concatenate([split.usable() for split in self.splits])  # bool [V]

        # Each stimulus's row in each subject's responses, or -1 if that subject did not see it.
        self.rows = np.full((len(study.stimuli), len(self.splits)), -1)
        for subject, split in enumerate(self.splits):
            self.rows[split.images, subject] = np.arange(len(split.images))
        is_shown = (self.rows >= 0).any(1)
        if features is not None:
            is_shown &= features[:, 0].isfinite().numpy()  # NaN if the image cannot be read
        self.shown = np.flatnonzero(is_shown)

    def __len__(self) -> int:
        return len(self.shown)

    def load(self, index: int, rng: np.random.Generator) -> dict[str, Any]:
        args = self.args
        stimulus = self.shown[index]
        responses = [
            split.responses[row] if row >= 0 else np.full_like(split.responses[0], np.nan)
            for split, row in zip(self.splits, self.rows[stimulus], strict=True)
        ]
        target = np.where(self.usable, np.concatenate(responses), np.float32("nan"))  # [V]
        if self.features is not None:
            return {"features": self.features[stimulus], "target": target}

        def resized() -> Tensor:  # kept after its first use, so nothing in it may be random
            return self.images.load(stimulus, rng)["image"].round().to(torch.uint8)

        # The augmentation is drawn here, and `augmented` applies it on the device.
        pixels = self.kept.get(stimulus, resized)  # [3, S, S]
        noise = NOISE_UNIT * torch.randn(pixels.shape)
        return {
            "image": pixels,
            "gain": np.float32(rng.uniform(1 - args.gain, 1 + args.gain)),
            "offset": rng.integers(-args.shift, args.shift + 1, size=2),
            "noise": noise.round().clamp(-127, 127).to(torch.int8),
            "target": target,
        }


def augmented(batch: Batch, tower: Tower, args: Namespace) -> Tensor:
    """The model's input: the batch's images shifted, scaled, normalised and with noise added."""
    pixels = shift(batch["image"], batch["offset"])  # uint8 [B, 3, S, S]
    pixels = pixels * batch["gain"].view(-1, 1, 1, 1)  # float32 from here on
    images = tower.normalise(pixels)
    return images.add_(batch["noise"], alpha=args.noise / NOISE_UNIT)


# ---------------------------------------------------------------------------------------- model


class Encoder(nn.Module):
    """A frozen image model (the tower), and a linear read-out of its features for each voxel.

    The features are the tower's embedding and the pooled maps of --layers, joined to unit length.
    `forward` predicts (response - centre) / spread. Scores and predictions call it on cached
    features. Export and interpretation need a linear model, whose weights `read_out` gives.
    """

    usable: Tensor  # bool [V], false for a voxel that is constant or not finite in training
    centre: Tensor  # [V], 0 unless --zscore is given
    spread: Tensor  # [V], 1 unless --zscore is given

    def __init__(self, tower: Tower, voxels: dict[str, int]) -> None:
        super().__init__()
        self.tower = tower
        self.columns: dict[str, slice] = {}  # each subject's part of the V outputs
        total = 0
        for subject, count in voxels.items():
            self.columns[subject] = slice(total, total + count)
            total += count
        self.linear = nn.Linear(tower.width, total)
        self.register_buffer("usable", torch.ones(total, dtype=torch.bool))
        self.register_buffer("centre", torch.zeros(total))
        self.register_buffer("spread", torch.ones(total))

    def forward(self, x: Tensor) -> Tensor:
        """Normalised images [B, 3, S, S], or their features [B, D] -> [B, V]."""
        features = self.tower(x) if x.ndim == 4 else x  # [B, D]
        with full_precision(x.device):
            return self.linear(features)

    def read_out(self, subject: str) -> tuple[Tensor, Tensor]:
        """One subject's weights and biases in the responses' units, NaN for unusable voxels."""
        columns = self.columns[subject]
        spread = self.spread[columns].where(self.usable[columns], torch.nan)
        weight = self.linear.weight.detach()[columns]  # [voxels, D]
        bias = self.linear.bias.detach()[columns]  # [voxels]
        return weight * spread[:, None], bias * spread + self.centre[columns]

    def respond(self, subject: str, features: Tensor) -> Tensor:
        """Features [images, D] -> one subject's responses [images, voxels], in their own units."""
        columns = self.columns[subject]
        spread = self.spread[columns].where(self.usable[columns], torch.nan)
        outputs = spread.new_empty(len(features), len(spread))
        # Small chunks keep [images, V] of all subjects out of memory.
        with evaluating(self, Namespace(precision="fp32")):
            for chunk, part in zip(features.split(256), outputs.split(256), strict=True):
                part[:] = self.forward(chunk.to(spread.device))[:, columns]
        return outputs.mul_(spread).add_(self.centre[columns])


def encode(tower: Tower, batch: Batch, args: Namespace) -> Tensor:
    """A batch of `Images` -> features [B, D], without augmentation."""
    with evaluating(tower, args):
        return tower(tower.normalise(batch["image"]))


def cache_features(tower: Tower, stimuli: Stimuli, keys: list[Any], args: Namespace) -> RowCache:
    """`encode` each image once. The cache goes by the images' `keys`, and by this code."""
    loader = EvalLoader(Images(stimuli, args), args)
    return cached(lambda batch: encode(tower, batch, args), tower.width, tower, loader, keys)


def extract(tower: Tower, study: data.Study, args: Namespace) -> Tensor:
    """All the features [stimuli, D], with NaN in the rows of images that cannot be read."""
    return cache_features(tower, study.stimuli, study.keys, args).floats(range(len(study.keys)))


def restore(args: Namespace, source: str | None = None) -> tuple[Encoder, dict[str, Any]]:
    """The model in `source` or --checkpoint, and the stored facts about each of its subjects."""
    path = checkpoint.find(source or args.checkpoint)
    saved = checkpoint.load(path)
    if "model" in saved and "about" in saved:
        checks.check_tower_flags(args, saved["args"], path)
        subjects = saved["about"]["subjects"]
        spec = saved["about"]["tower"]
        tower = FeatureScaler(spec["width"]) if spec.get("is_given") else Tower(args, spec)
        model = Encoder(tower, {name: facts["voxels"] for name, facts in subjects.items()})
        checkpoint.load_weights(model, saved["model"], path)
        checks.check_moved_backbone(args, saved["args"], tower, path)
    else:  # a published .chkpt holds only a read-out, so its tower comes from the flags
        weight, bias, subjects = published.read_chkpt(saved, path, args.subject_id)
        if saved.get("args", {}).get("features"):
            tower = FeatureScaler(weight.shape[1])  # an export's weights are for unscaled features
        else:
            tower = checks.tower_for_read_out(Tower, args, saved.get("tower"), path)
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


def standardise(model: Encoder, study: data.Study, args: Namespace) -> None:
    """With --zscore, set each voxel's centre and spread. Without it, warn if they are needed."""
    for subject in study.subjects:
        columns = model.columns[subject.name]
        usable = model.usable[columns]
        responses = torch.from_numpy(subject.train.responses)  # [images, voxels]
        std, mean = torch.std_mean(responses, dim=0)
        std, mean = std.to(model.spread), mean.to(model.centre)
        size = float(torch.hypot(mean, std)[usable].median())  # 1 for z-scores
        if args.zscore:
            model.centre[columns] = mean.where(usable, 0)
            model.spread[columns] = std.where(usable, 1)
        elif not 0.2 < size < 2:
            log.warn(
                f"the recipe expects z-scores, and {subject.name}'s responses are of size "
                f"{size:.3g}. Pass --zscore, or --solver ridge."
            )


# ----------------------------------------------------------------------------------------- loss


def squared_error(predicted: Tensor, target: Tensor, voxels: int) -> Tensor:
    """The mean squared error over images and `voxels` usable voxels. A NaN target adds nothing."""
    error = torch.where(target.isnan(), 0, predicted - target)  # [B, V]
    return error.square().sum() / (len(target) * voxels)


def learning_rate(epoch: int, args: Namespace) -> float:
    """Exponential decay. As published, the rate of the first epoch (0) has already decayed once."""
    return args.lr_init * args.lr_decay ** ((epoch + 1) / args.epochs)


# ----------------------------------------------------------------------------------- evaluation


def evaluate(
    model: Encoder, subjects: list[data.Subject], features: Tensor
) -> tuple[dict[str, float], dict[str, report.Scores]]:
    """The metrics, and each subject's scores of single voxels. Every rank computes all of them."""
    scores = {}
    images = 0
    for subject in subjects:
        val = subject.val.readable(features)
        if len(val.images) < 3:
            raise UserError(f"fewer than 3 of {subject.name}'s scored images can be read")
        predicted = ridge.held_out(model, subject, features)  # [images, voxels]
        measured = torch.from_numpy(val.responses)
        ceiling = subject.ceiling_for_scores()
        scores[subject.name] = report.score_voxels(predicted, measured, ceiling, val.strata)
        images += len(val.images)

    # A metric is a score's mean over all voxels, if every subject has that score.
    metrics = {}
    for name in scores[subjects[0].name]:  # r, r2, r_shuffled and, with noise ceilings, score
        if all(name in own for own in scores.values()):
            values = np.concatenate([own[name] for own in scores.values()])  # [V]
            metrics[name] = report.finite_mean(values)
    if len(subjects) > 1:
        metrics |= {f"r_{name}": report.finite_mean(own["r"]) for name, own in scores.items()}
    if (null := ridge.null_of_mean_r(subjects)) is not None:  # a small study with --folds
        metrics["r_null"] = float(null.mean())
        metrics["r_null_sd"] = float(null.std())
        metrics["p"] = float(upper_tail(metrics["r"], null))
    metrics["voxels"] = sum(int(np.isfinite(own["r"]).sum()) for own in scores.values())
    metrics["images"] = images
    return metrics, scores


def validate(
    run: Run, model: Encoder, study: data.Study, features: Tensor, about: dict[str, Any]
) -> None:
    """Score the model, and put the result in the checkpoint (`about`), tables and the report."""
    metrics, scores = evaluate(model, study.subjects, features)
    if distributed.is_main():
        for subject in study.subjects:
            facts = about["subjects"][subject.name]
            table = scores[subject.name]
            facts["r"] = torch.tensor(table["r"])
            facts["r_shuffled"] = torch.tensor(table["r_shuffled"])
            if "alpha" in facts:  # the penalties that ridge regression chose
                table["alpha"] = facts["alpha"].double().numpy()
            write_results(run.folder / "scores", model, study, subject, features, table)
            show_subject(run, model, study, subject, features, table)
        run.show("Distribution of r", report.distributions(about["subjects"]))
    null = ridge.null_of_mean_r(study.subjects)
    report.compare_with_chance(run, scores, int(metrics["images"]), null)
    run.log_eval(metrics, score=metrics["r"])


def score_test_folder(run: Run, model: Encoder, study: data.Study, features: Tensor) -> None:
    if study.tests:
        metrics, _ = evaluate(model, study.tests, features)
        run.log_test(metrics)


def show_subject(
    run: Run,
    model: Encoder,
    study: data.Study,
    subject: data.Subject,
    features: Tensor,
    scores: report.Scores,
) -> None:
    if study.has_images:
        sheets = interpretation.held_out_sheets(model, subject, scores, study.stimuli, features)
        run.show(f"{subject.name}: held-out images with the highest predictions", sheets)
    if planes := report.slices(subject.name, scores["r"], subject.space):
        run.show(f"{subject.name}: r in the volume", planes)


def validate_start(run: Run, model: Encoder, study: data.Study, features: Tensor) -> None:
    """The curves' first points. They have no score, so best.pt is never the untrained model."""
    metrics, _ = evaluate(model, study.subjects, features)
    run.log_eval(metrics)


def eval_checkpoint(args: Namespace) -> None:
    study = data.read_study(args)
    model, fitted = restore(args)
    check_given(model.tower, study)
    study.recordings = checks.subjects_to_score(study.recordings, fitted, args)
    if args.output:
        claim_results(args.output, study.recordings)
    features = extract(model.tower, study, args) if study.features is None else study.features
    splitting.split(study, features)
    features = features if study.features is None else model.tower(features)
    for subject in study.subjects:
        splitting.leave_out_trained(subject, study, fitted[subject.name])
        ridge.cross_validate(model, subject, features, args)  # on the run's own data, with --folds
    metrics, scores = evaluate(model, study.subjects, features)
    if args.output and distributed.is_main():
        for subject in study.subjects:
            subject.regions = subject.regions or fitted[subject.name]["regions"]
            table = scores[subject.name]
            write_results(Path(args.output), model, study, subject, features, table)
    print_metrics(metrics)


# ----------------------------------------------------------------------------------------- loop


def train(args: Namespace) -> None:
    study = data.read_study(args)
    if study.features is None:
        # The tower is frozen, so features are extracted once. That comes before the Run, so that a
        # stop signal need not wait for it: the cache keeps what is finished.
        tower = training_tower(args)
        features = extract(tower, study, args)  # [stimuli, D]
        splitting.split(study, features)
    else:
        splitting.split(study, study.features)
        tower = scaler_for(study)
        features = tower(study.features)

    subjects = {subject.name: study.facts(subject) for subject in study.subjects}
    model = Encoder(tower, {name: facts["voxels"] for name, facts in subjects.items()})
    usable = np.concatenate([subject.train.usable() for subject in study.subjects])  # bool [V]
    model.usable = torch.from_numpy(usable)
    model.to(distributed.device())
    about = {"tower": tower.spec, "subjects": subjects}  # saved in checkpoints, for `restore`
    if args.solver == "ridge":
        return train_ridge(model, study, features, about, args)

    # Without augmentation, training needs only the features and never runs the tower.
    augments = bool(args.gain or args.shift or args.noise) and not args.features
    with shared_by_ranks():
        loader = TrainLoader(Samples(study, args, None if augments else features), args)
    standardise(model, study, args)
    usable_voxels = int(usable.sum())

    net = distributed.wrap(model, args.compile)  # the model, under DDP and torch.compile
    optimizer = adamw(model, args.lr_init, args.weight_decay, decay_all=True)
    optimizer = shard(optimizer, args.shard_optimizer)
    if count_parameters(tower, trainable=True):
        log.warn("the tower is not frozen: `extract` its features again before each `validate`")
    count = count_parameters(model, trainable=True)
    log.info(f"{count:,} trainable parameters; first learning rate {learning_rate(0, args):.3g}")

    state = {"optimizer": optimizer, "about": about, "seen": splitting.seen(study)}
    with Run(args, study.describe(), model=model, **state) as run:
        claim_results(run.folder / "scores", study.subjects, is_run=True)
        if run.step == 0:
            validate_start(run, model, study, features)
        for batch in run.batches(loader):
            inputs = augmented(batch, tower, args) if augments else batch["features"]
            with run.forward(net):  # mixed precision
                predicted = net(inputs)  # [B, V]
            target = (batch["target"] - model.centre) / model.spread  # [B, V]
            loss = squared_error(predicted, target, usable_voxels)

            if run.backward(loss):  # true once the update's gradients are complete and finite
                lr = learning_rate(run.epoch, args)
                set_lr(optimizer, lr)
                optimizer.step()  # `run` clears the gradients
                run.log(lr=lr, grad_norm=run.grad_norm)
            run.log(loss=loss)

            if run.eval_due:
                validate(run, model, study, features, about)
            if run.test_due:
                score_test_folder(run, model, study, features)
    show_next_steps(study, args)


def train_ridge(
    model: Encoder, study: data.Study, features: Tensor, about: dict[str, Any], args: Namespace
) -> None:
    """Fit each subject's read-out in closed form, and record that as a run of one step."""
    model.requires_grad_(False)
    with Run(args, study.describe(), model=model, about=about, seen=splitting.seen(study)) as run:
        if run.step:
            log.info("this run is already complete")
        else:
            claim_results(run.folder / "scores", study.subjects, is_run=True)
            ridge.start_from_means(model, study.subjects)
            validate_start(run, model, study, features)
            for subject in study.subjects:
                penalties = ridge.fit_subject(model, subject, features, args)  # [voxels]
                about["subjects"][subject.name]["alpha"] = penalties
                ridge.cross_validate(model, subject, features, args)  # if --folds is given
            run.step = 1
            validate(run, model, study, features, about)
            score_test_folder(run, model, study, features)
    show_next_steps(study, args)


def show_next_steps(study: data.Study, args: Namespace) -> None:
    log.info(f"scores of each voxel and region: {args.out_dir}/scores")
    if study.features is not None:
        return
    bank = "PHOTOS" if args.image_path else study.stimuli.names[-1].parent
    paths = ["--checkpoint", args.out_dir, "--bank", bank, "--output", f"{args.out_dir}/interpret"]
    log.info(f"to see what voxels prefer: {command_line('--mode', 'interpret', *paths)}")


# ------------------------------------------------------------------------ prediction and export


class ResponsePredictor(Predictor):
    """What `load` gives."""

    model: Encoder

    @property
    def subjects(self) -> list[str]:
        return list(self.model.columns)

    def predict(self, images: Iterable[Any], subject: str | int | None = None) -> np.ndarray:
        """Responses float32 [images, voxels] in the units of the training data, with NaN for
        unusable voxels. An image is a path, a Pillow image, or a uint8 array or tensor.
        A model that was fitted on --features takes a row of those in place of each image.
        `subject` is one of `subjects`, or its number. A model of several subjects needs it."""
        name, tower = prediction.choose_subject(subject, self.subjects), self.model.tower
        with self.running():
            if isinstance(tower, FeatureScaler):
                return self.model.respond(name, tower(as_features(images))).cpu().numpy()
            dataset = Images(Inputs(self.listed(images)), self.args)
            features = torch.empty(len(dataset), tower.width)  # [images, D]
            for batch in self.batches(dataset, self.args.batch_size):
                features[batch["index"]] = encode(tower, batch, self.args).float().cpu()
            if not features.isfinite().all():
                raise RunError("the backbone's features are not finite")
            return self.model.respond(name, features).cpu().numpy()


def load(path: str | Path, device: str | torch.device | None = None) -> ResponsePredictor:
    """A run folder, a checkpoint or a .chkpt, for use in a program. A .chkpt needs its backbone.

    responses = load("runs/v4").predict(["a.jpg", "b.jpg"])  # [images, voxels]
    """
    with loading(parse_args, path, device) as args:
        torch.default_generator.manual_seed(args.seed)  # for a .chkpt of a random backbone
        model, _ = restore(args)
    return ResponsePredictor(model, args)


def predict(args: Namespace) -> None:
    """Write the responses to a folder of images or, for the Algonauts folder, a submission."""
    model, subjects = restore(args)
    source = flags.path(args.input)
    if folders := layouts.algonauts_subjects(source):
        for name, files in prediction.submission_files(subjects, folders, args.output).items():
            stimuli = Stimuli(layouts.algonauts_images(folders[name], "test"))
            features = cache_features(model.tower, stimuli, stimuli.hashes(), args)
            for path, voxels in files.items():
                prediction.write_responses(path, model, name, features, voxels)
    elif isinstance(model.tower, FeatureScaler):
        prediction.write_from_features(model, source, args)
    else:
        stimuli = Stimuli(list_images(source, "--input"))
        paths = prediction.output_paths(args, list(subjects), ".npy")
        tables = [path.with_suffix(".images.csv") for path in paths.values()]  # they name the rows
        claim(tables)
        features = cache_features(model.tower, stimuli, stimuli.hashes(), args)
        for name, path in paths.items():
            prediction.write_responses(path, model, name, features)
        for table in tables if distributed.is_main() else []:
            write_csv(table, ["row", "image"], enumerate(map(str, stimuli.names)))


def export(args: Namespace) -> None:
    """Write each subject's read-out as a published .chkpt."""
    model, subjects = restore(args)
    prediction.write_read_outs(model, subjects, args)


def interpret(args: Namespace) -> None:
    """Show what each voxel and region prefers among the images in --bank."""
    bank = Stimuli(list_images(args.bank, "--bank"))
    tags = interpretation.read_bank_tags(bank, args)
    model, subjects = restore(args)
    loader = EvalLoader(Images(bank, args, crop=True), args)
    interpretation.write_preferences(model, subjects, bank, loader, args, tags)


def main() -> None:
    modes = {"eval": eval_checkpoint, "predict": predict, "export": export, "interpret": interpret}
    launch(parse_args, train=train, compare=compare, **modes)


if __name__ == "__main__":
    main()
