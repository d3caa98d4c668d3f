"""A study: its stimuli, each subject's responses, and which of them are trained on and scored.

Trials of one run, or close in time, can be alike in their features and also in their responses.
A fit to the neighbours of a scored trial would then predict it, with no signal at all.
"""

from argparse import Namespace
from collections.abc import Callable, Collection
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import scipy
import torch
from PIL import Image
from torch import Tensor

from common import cache, checkpoint, distributed, loader, log
from common.data import hold_out, splits
from common.data.demo import demo_folder
from common.data.files import PathList
from common.data.fingerprints import digest, hashes
from common.data.images import Levels, find_white, read_image
from common.errors import Unreadable, UserError, refuse_if, some
from common.methods.neural import demo, layouts, matrices, spaces
from common.methods.neural.layouts import Recording, Trials
from common.row_cache import RowCache

_PLAIN = ["images", "responses", "stimulus_ids", "val_images", "val_responses", "val_stimulus_ids"]
_PLAIN += ["regions", "noise_ceiling", "features", "val_features", "mask"]
_HDF5 = ["neural_activity_path", "image_path", "double_mask_path", "volume_functional_path"]
_HDF5 += ["early_visual_path"]
DATA_FLAGS = [*_PLAIN, "algonauts", *_HDF5]
GROUP_WORDS = ("none", "time")
# Flags that leave an image's features alone, or show in the weights. A copy's own might not.
_NOT_IN_CACHE = """row_order groups group_by val_share subject_id voxel_order transposed seed preset
    epochs gradient_accumulation_steps batch_size lr_init lr_decay weight_decay gain shift noise
    zscore solver alphas cv folds blend backbone pretrained quick_gelu layers grid""".split()
_NO_BYTES = (0, 0xE3B0C44298FC1C14)  # the hashes of unreadable and of empty files
_RUN = "run "  # before the name of a group that is a run or a session
_UNRELATED = 0.05  # an autocorrelation
_COLUMNS = 1000  # enough to tell how the rows are related
_LEAST_BLOCKS = 6


@dataclass
class Stimuli:
    """`names` are paths, images in memory or, with an HDF5 `archive`, its uint8 [H, W, 3] datasets.
    `keys` stand for their content, and by default are the files' hashes."""

    names: Any
    white: Levels = None
    keys: Any = ()
    archive: str | None = None

    def __post_init__(self) -> None:
        self.white = find_white(self.names, self.white)

    def __len__(self) -> int:
        return len(self.names)

    def read(self, index: int, least_side: int | None = None) -> Image.Image:
        if self.archive is None:
            return read_image(self.names[index], least_side, self.white)
        try:
            with matrices.open_hdf5(self.archive) as file:
                return read_image(file[str(self.names[index])][()])
        except (KeyError, OSError, UserError) as error:
            raise Unreadable(f"{self.names[index]} in {self.archive}", error) from error


def cached(images: Any, row: tuple, what: str, compute: Callable, args: Namespace) -> RowCache:
    """A `row`, given as its type and shape, for each of the script's `images`. `compute` makes
    those that the cache lacks, and `what` stands for its work."""
    fixed = {name for name, kind in args._flags.kinds.items() if kind in ("model", "fixed")}
    chosen = [(x, getattr(args, x)) for x in sorted(fixed - {*DATA_FLAGS, *_NOT_IN_CACHE})]
    identity = [what, chosen, *(images.stimuli.keys or hashes(images.stimuli.names))]
    folder = cache.cache_folder("features", args.cache_dir)
    rows = RowCache(folder, np.dtype(row), identity, [images.load])
    rows.fill(loader.EvalLoader(images, args), compute)
    return rows


def _content_keys(names: list[str], archive: str | None, root: str) -> list[str]:
    """Of each image's bytes. If it has none, of its name below `root`: the loader will count it."""
    if not archive:
        found = zip((name.removeprefix(root) for name in names), hashes(names), strict=True)
        return [digest([name]) if key in _NO_BYTES else f"{key:016x}" for name, key in found]

    def key_of(name: str) -> str:
        try:
            pixels = np.asarray(Stimuli([name], archive=archive).read(0))
        except Unreadable:
            return digest([name])
        return digest([pixels.shape, pixels])

    return distributed.shared_map(key_of, names)


def smooth_resize(pixels: np.ndarray, side: int) -> np.ndarray:
    """Squash [H, W, C] to float32 [C, side, side], with scikit-image's arithmetic: a Gaussian blur
    against aliasing, then linear interpolation, both with mirrored edges."""
    factors = np.array(pixels.shape[:2]) / side
    planes = pixels.transpose(2, 0, 1).astype(np.float32)
    planes = scipy.ndimage.gaussian_filter(planes, [0, *(factors - 1).clip(0) / 2], mode="mirror")
    linear = {"order": 1, "mode": "mirror", "grid_mode": True}
    return np.stack([scipy.ndimage.zoom(plane, 1 / factors, **linear) for plane in planes])


@dataclass
class Split:
    """One row for each stimulus, with its repeats averaged."""

    images: np.ndarray  # indices into the study's stimuli
    responses: np.ndarray  # float32 [images, voxels]
    repeats: np.ndarray  # how many trials each row averages
    keys: np.ndarray  # a fingerprint of each stimulus's content
    ids: np.ndarray  # like keys, but the same for any --features
    groups: np.ndarray  # each row's group by name, or "" if there are none; its rows lie together
    folds: np.ndarray | None = None  # each row's fold, if the set is cross-validated
    has_offsets: bool = False  # the rows of a group have more in common than others
    is_centred: bool = False  # the groups are runs, whose offsets have been removed
    gap: int = 0  # if not 0, the rows are in time, and those further apart are unrelated

    def take(self, rows: np.ndarray) -> "Split":
        """The rows with these indices, or those where this mask is true."""
        if rows.dtype == bool and rows.all():
            return self
        taken = {name: x[rows] for name, x in vars(self).items() if isinstance(x, np.ndarray)}
        return replace(self, **taken)

    def readable(self, features: Tensor) -> "Split":
        """The rows whose image could be read. The others have NaN in the study's `features`."""
        return self.take(features[self.images, 0].isfinite().numpy())

    def without(self, keys: Collection[str], groups: Collection[str]) -> "Split":
        """The rows that have none of these keys, and are of none of these groups."""
        return self.take(~(np.isin(self.keys, list(keys)) | np.isin(self.groups, list(groups))))

    def named_groups(self) -> list[str]:
        """The groups other than runs, whose names mean nothing in another file."""
        return sorted({name for name in self.groups.tolist() if name and not name.startswith(_RUN)})

    @property
    def are_independent(self) -> bool:
        return not (self.gap or self.has_offsets)

    @property
    def strata(self) -> np.ndarray:
        """The parts within which predictions and responses are centred before they correlate."""
        strata = self.groups if self.is_centred else self.folds
        return np.zeros(len(self.images)) if strata is None else strata

    def apart_from(self, scored: np.ndarray) -> np.ndarray:
        """The mask of the rows that may be trained on, if those in this mask are scored."""
        if self.has_offsets:
            scored = np.isin(self.groups, self.groups[scored])
        return ~(scipy.ndimage.maximum_filter1d(scored, 2 * self.gap + 1) if self.gap else scored)

    def shuffled(self, rng: np.random.Generator, strata: np.ndarray) -> np.ndarray:
        """A random order within each of the `strata`, in which related rows stay together."""
        order = np.arange(len(self.images))
        for rows in _members(strata):
            if self.are_independent:
                order[rows] = rng.permutation(rows)
            elif len(groups := _members(self.groups[rows])) > 1:
                order[rows] = rows[np.hstack([groups[i] for i in rng.permutation(len(groups))])]
            else:
                # The series goes round with its mirror image, as a jump from end to start would
                # narrow the null. In a long one, short shifts would keep a true signal.
                least = self.gap if len(rows) > 5 * self.gap else 0
                shift = rng.integers(least, 2 * len(rows) - least)
                order[rows] = np.roll(np.append(rows, rows[::-1]), shift)[: len(rows)]
        return order

    def blocks(self) -> np.ndarray | None:
        """The number of each row's block, which is resampled whole. None if each row is its own.

        Blocks in time follow the responses alone, so that two models of them have the same.
        """
        if self.are_independent:
            return None
        if self.has_offsets and len(set(self.groups)) > 1:
            return np.unique(self.groups, return_inverse=True)[1]
        rows = len(self.images)
        count = min(rows, max(_LEAST_BLOCKS, rows // (2 * _memory(self.responses))))
        return np.arange(rows) * count // rows


@dataclass
class Subject:
    name: str
    train: Split  # empty if only the scored set was read
    val: Split  # with --folds, the same rows again
    regions: dict[str, list[int]]  # each region's voxels
    hemispheres: list[int] | None = None  # their sizes, if the voxels are left then right
    space: spaces.Space | None = None  # where the voxels lie
    ceiling: np.ndarray | None = None  # each voxel's explainable share of variance
    estimated_ceiling: np.ndarray | None = None  # from repeats, if no ceiling was given
    penalties: np.ndarray | None = None  # those that ridge regression chose
    cross_validated: Tensor | None = None  # the folds' predictions, once they are fitted
    null_r: np.ndarray | None = None  # [refits, voxels] with shuffled stimuli, beside the folds
    layer_r: dict[str, np.ndarray] = field(default_factory=dict)  # of each part of a blend alone
    embedding: dict[str, Tensor] = field(default_factory=dict)  # a blend's first fit, r and q

    def __str__(self) -> str:
        scored, folds = len(self.val.images), self.val.folds
        stimuli = f"{len(self.train.images):,} training and {scored:,} held-out stimuli"
        stimuli = stimuli if folds is None else f"{scored:,} stimuli in {len(set(folds))} folds"
        return f"{self.name} has {self.val.responses.shape[1]:,} voxels, and {stimuli}"

    def leave_out_trained(self, facts: dict[str, Any]) -> None:
        """For --mode eval, given the `facts` that --checkpoint has. Folds are fitted anew."""
        if "trained_on" not in facts:
            log.warn("a published model does not list its training images: overlap is not checked")
        elif self.val.folds is None:
            total = len(self.val.images)
            self.val = self.val.without(facts["trained_on"], facts.get("trained_groups", []))
            left = len(self.val.images)
            count = f"the model was trained on {total - left} of {self.name}'s {total} stimuli"
            refuse_if(left < 3, f"{count}, or on their groups. --allow_overlap scores them anyway.")
            log.info(f"{count} or their groups, and is scored on the other {left}")

    def describe(self) -> dict[str, str]:
        """For `Run`, which refuses to resume on other data."""
        described, own = {}, f"the checksum of {self.name}'s"
        for role, rows in (("training", self.train), ("scored", self.val)):
            checksum = digest([rows.images, *rows.responses])
            described[f"{self.name}'s {role} set"] = f"{rows.responses.shape}, {checksum}"
        described[f"{own} repeats"] = digest([self.train.repeats, self.val.repeats])
        described[f"{own} regions"] = digest([self.regions, self.hemispheres])
        return described | {f"{own} noise ceilings": digest([self.ceiling])}

    def facts(self) -> dict[str, Any]:
        """What checkpoints and exports store about it."""
        return {
            "voxels": self.train.responses.shape[1],
            "regions": self.regions,
            "hemispheres": self.hemispheres,
            "space": self.space and self.space.describe(),
            "trained_on": self.train.keys.tolist(),
            "trained_groups": self.train.named_groups(),
            "gap": self.train.gap,
        }


class Study:
    """What the data flags name. --mode eval reads no more than it needs to score.

    `stimuli` are those of all subjects, each once, and `features` [stimuli, D] are from --features.
    `split` turns the `recordings` into `subjects`, and into `tests` that score a test/ folder.
    """

    def __init__(self, args: Namespace) -> None:
        source = args.checkpoint if args.mode == "eval" else args.resume_from
        saved = checkpoint.load(checkpoint.find(source), verify=False) if source else {}
        # Data on the command line of --mode eval replaces the run's own.
        new_sets = {"val_images", "val_features", "algonauts", "neural_activity_path"} & args.given
        is_own = args.mode != "eval" or not new_sets
        self._facts = saved.get("about", saved).get("subjects", {}) if is_own else {}
        self._args = args = _choose_sources(args, is_own)
        args.is_older = is_own and "is_older" in saved.get("seen", {})  # it keeps its reading
        if args.is_older:
            args.voxel_order, args.transposed = "C", False

        self.recordings = layouts.read(args)
        self.subjects: list[Subject] = []
        self.tests: list[Subject] = []
        # A run's subjects keep their names, whatever their Algonauts folders are called now.
        is_whole_folder = args.algonauts and "subject_id" not in args.given
        if is_whole_folder and "step" in saved and len(self._facts) == len(self.recordings):
            for recording, name in zip(self.recordings, self._facts, strict=True):
                recording.name = name
        for recording in self.recordings:
            _check_voxels(recording)
            # --groups names the runs of the training rows, or of a new set to score.
            trials = recording.train if is_own else recording.val or recording.train
            if trials and args.groups not in (None, *GROUP_WORDS):
                trials.runs = layouts.read_runs(args.groups, len(trials.names))
        self._gather_stimuli()

    def _gather_stimuli(self) -> None:
        """Stimuli are known by content, so two names may be one."""
        sets = [trials for each in self.recordings for trials in (each.train, each.val) if trials]
        archive = self._args.image_path
        self.has_images, self.root = not sets[0].keys, sets[0].root
        name_of: dict[str, str] = {}
        features_of: dict[str, np.ndarray] = {}
        for trials in sets:
            root = "" if self._args.is_older else trials.root
            trials.keys = trials.keys or _content_keys(trials.names, archive, root)
            name_of |= zip(trials.keys, trials.names, strict=True)
            if trials.features is not None:
                features_of |= zip(trials.keys, trials.features, strict=True)
        index_of = {key: index for index, key in enumerate(name_of)}
        for trials in sets:
            trials.shown = [index_of[key] for key in trials.keys]
            trials.ids = [key if self.has_images else digest([name_of[key]]) for key in trials.keys]
        self.stimuli = Stimuli(PathList(name_of.values()), self._args.white, list(name_of), archive)
        self.description = {"the stimuli's checksum": digest(name_of)}  # for `Run`
        self.features: Tensor | None = None
        if features_of:
            widths = {len(row) for row in features_of.values()}
            refuse_if(len(widths) > 1, f"--features and --val_features differ in width: {widths}")
            self.features = torch.from_numpy(np.stack(list(features_of.values())))
            self.description["the features' checksum"] = digest(self.features.numpy())

    def split(self, features: Tensor) -> None:
        """`features` [stimuli, D] show how the trials are related, and which images can be read."""
        while self.recordings:  # one at a time, so that only one subject's responses are held twice
            self._add_subject(self.recordings.pop(0), features.numpy())
        trained = splits.pack(*(_as_hashes(each.train.keys) for each in self.subjects))
        self.seen = {"trained": trained, "with_labels": False}  # for `Run`; the tower saw no labels
        for subject in [*self.subjects, *self.tests]:
            images, subject.val = subject.val.images, subject.val.readable(features)
            unread = [str(self.stimuli.names[i]) for i in np.setdiff1d(images, subject.val.images)]
            loader.check_bad_share(unread, len(images), "to score cannot be read", self._args)
            refuse_if(len(subject.val.images) < 3, f"each set of {subject.name} needs 3 images")
        self.summary = ". ".join(map(str, self.subjects))  # for the report

    def _add_subject(self, recording: Recording, features: np.ndarray) -> None:
        """If it has a test/ folder, the same subject with that as its set to score is a test."""
        args, name, ceiling = self._args, recording.name, recording.ceiling
        trials, training = recording.train or recording.val, args.mode != "eval"
        assert trials
        # A stored run keeps its gap, which another device's features might round differently.
        keeps_gap = recording.train and (training or "groups" not in args.given)
        gap = self._facts.get(name, {}).get("gap") if keeps_gap else None
        rows, sides = _rows_of(trials, features, name, args, gap)
        if not recording.train:  # --mode eval has read the scored set alone
            sides[:] = "val"
        train = rows.take(rows.apart_from(sides != "train"))
        val, test = rows.take(sides == "val"), rows.take(sides == "test")
        if recording.train and recording.val:
            val, _ = _rows_of(recording.val, features, f"{name}'s scored set", args)
        if not args.allow_overlap:
            count, keys = len(train.images), [*val.keys, *test.keys]
            if not (args.is_older or _are_comparable(*train.keys, *keys)):  # one set has no ids
                seen = {features[image].tobytes() for image in val.images}
                keys += list(train.keys[[features[i].tobytes() in seen for i in train.images]])
            train = train.without(keys, val.named_groups() + test.named_groups())
            if left := count - len(train.images):
                log.info(f"{name}: {left} stimuli leave training, since they are scored")

        if not len(val.images):
            train, val = _divided(train, name, args)
        elif training and args.folds not in (None, "auto"):
            log.warn(f"--folds leaves {name}'s separate set, and its ceilings, for --mode eval")
            (train, val), ceiling = _divided(train, name, args), None
        own = Subject(name, train, val, recording.regions, recording.hemispheres, recording.space)
        advice = "Add some, or change --val_share or --groups. --allow_overlap keeps those in both."
        is_small = len(val.images) < 3 or (training and len(train.images) < 3)
        refuse_if(is_small, f"{own}. It needs 3 of each. {advice}")
        log.info(str(own))

        if training and len(test.images):
            self.tests += [replace(own, val=test, estimated_ceiling=estimate_ceiling(trials, test))]
        scored = recording.val if recording.val and val.folds is None else trials
        estimate = estimate_ceiling(scored, val) if ceiling is None else None
        self.subjects.append(replace(own, ceiling=ceiling, estimated_ceiling=estimate))
        self.description |= self.subjects[-1].describe()

    def keep_fitted(self, fitted: dict[str, Any]) -> None:
        """For --mode eval: keep the recordings of the subjects that --checkpoint has `fitted`."""
        names = [each.name for each in self.recordings]
        self.recordings = [each for each in self.recordings if each.name in fitted]
        is_missed = "subject_id" in self._args.given and len(self.recordings) < len(names)
        problem = f"the model is of {some(fitted)}, and the data of {some(names)}: set --subject_id"
        refuse_if(is_missed or not self.recordings, problem)
        for recording in self.recordings:
            facts, space = fitted[recording.name], recording.space
            problem = f"the model has {facts['voxels']} voxels of {recording.name}, and the data"
            refuse_if(facts["voxels"] != recording.voxels, f"{problem} {recording.voxels}")
            if space and (then := facts.get("space")):
                is_same = space.describe()["places"] == then["places"]
                is_same &= spaces.are_aligned(space.affine, then["affine"])
                refuse_if(not is_same, f"{problem} as many, which lie elsewhere in the space")
            recording.regions = recording.regions or facts["regions"]
            if not (self._facts or self._args.allow_overlap):
                trained, val = facts.get("trained_on", []), recording.val
                if not ((trained or val) and _are_comparable(*trained, *(val.keys if val else []))):
                    problem = "the model does not list its training images as this data names them"
                    advice = "Give a set to score, with images and ids if its run had them"
                    raise UserError(f"{problem}. {advice}. --allow_overlap scores it anyway.")


def _are_comparable(*keys: str) -> bool:
    """Whether all stand for images, or all for features with ids, or all for features alone."""
    return len({key.rpartition(":")[0] for key in keys}) < 2


def _check_voxels(recording: Recording) -> None:
    """Warn of unusable voxels, and refuse a file that has no others."""
    voxels = recording.voxels  # which refuses two sets that differ
    for trials in filter(None, (recording.train, recording.val)):
        if len(unusable := np.flatnonzero(~usable(trials.responses))):
            problem = f"a set of {recording.name} has {len(unusable)} constant or NaN voxels"
            refuse_if(len(unusable) == voxels, f"{problem}, and no others")
            log.warn(f"{problem}, which stay NaN: {some(unusable)}")
    if (ceiling := recording.ceiling) is not None:
        is_bad = ceiling.shape != (voxels,) or (ceiling < 0).any() or (ceiling > 1).any()
        refuse_if(is_bad, f"expected {voxels} noise ceilings of 0 to 1. Divide percentages by 100.")


def _choose_sources(args: Namespace, is_own: bool) -> Namespace:
    """A copy of `args` whose data flags name one layout: the demo's, if they named none."""
    args = Namespace(**vars(args))
    if not is_own:
        inherited = _HDF5 if "neural_activity_path" in args.given else []
        inherited = ["mask"] if "val_responses" in args.given else inherited
        for name in {*DATA_FLAGS, "folds", "groups", "row_order"} - {*args.given, *inherited}:
            setattr(args, name, None)
    if not any(getattr(args, name) for name in DATA_FLAGS):
        refuse_if(args.mode == "eval" and args.preset != "tiny", "give --val_responses to score")
        real_flags = "--images FOLDER --responses FILE.npy, or --algonauts FOLDER"
        folder = demo_folder("simulated-voxels-1", demo.write_simulated_voxels, real_flags)
        args.images, args.responses = f"{folder}/train", [f"{folder}/train.npy"]
        args.val_images, args.val_responses = f"{folder}/val", [f"{folder}/val.npy"]
        args.regions, args.noise_ceiling = [f"{folder}/regions.txt"], [f"{folder}/ceiling.npy"]

    given = {name for name in DATA_FLAGS if getattr(args, name)}
    is_mixed = not any(given <= {*layout} for layout in (_PLAIN, ["algonauts"], _HDF5))
    refuse_if(is_mixed, f"--{', --'.join(sorted(given))} belong to different layouts. Give one.")
    return args


# ---------------------------------------------------- runs and time, the hold-out and ceilings


def usable(responses: np.ndarray) -> np.ndarray:
    """The mask of the voxels that are finite and not constant."""
    low, high = responses.min(0), responses.max(0)
    return np.isfinite(low) & np.isfinite(high) & (low < high)


def _members(labels: np.ndarray) -> list[np.ndarray]:
    """The rows of each label, in their order."""
    order = np.argsort(labels, kind="stable")
    return np.split(order, np.unique(labels[order], return_index=True)[1][1:])


def some_columns(values: np.ndarray) -> np.ndarray:
    """The indices of evenly spaced columns that are finite and vary."""
    kept = np.flatnonzero(usable(values))
    return kept[:: 1 + (len(kept) - 1) // _COLUMNS] if len(kept) else kept


def _memory(values: np.ndarray) -> int:
    """The lag at which the autocorrelation of [rows, columns] has died away; 1 if there is none."""
    columns = values[:, some_columns(values)].astype(np.float64)
    spectrum = np.abs(np.fft.rfft(columns - columns.mean(0), 2 * len(values), axis=0)) ** 2
    covariance = np.fft.irfft(spectrum.sum(1))
    return 1 + int(np.argmax(covariance[1:] <= _UNRELATED * covariance[0]))


def _rows_of(trials: Trials, features: Any, name: str, args: Namespace, gap: Any = None) -> tuple:
    """A `Split` with a row for each stimulus of one file, and the side that its folder gives it."""
    shown = np.array(trials.shown)
    sides, groups, is_centred = np.full(len(shown), "train"), None, False
    if not args.is_older:  # split folders and groups of stimuli, as all scripts read them
        paths = trials.names if trials.root else [f"/{name}" for name in trials.names]
        named = None if args.groups == "none" else trials.groups
        files = splits.Files(paths, trials.root, args, groups=named, hashes=_as_hashes(trials.keys))
        splits.check_pattern(files, args)
        sides, groups = np.array(files.sides), files.keys.astype(str) if files.has_groups else None
    if args.groups != "none" and len(set(trials.runs)) > 1:
        runs = np.array([_RUN + run for run in trials.runs])
        count = f"{name} has {len(set(trials.runs))} runs or sessions"
        is_read = np.isfinite(features[shown, 0])
        x = features[shown[is_read]]
        # With one category a run, centring would erase the signal.
        if _without_offsets(x, runs[is_read]).var(0).sum() < x.var(0).sum() / 2:
            refuse_if(groups is not None, f"{count} to keep whole, and groups too. Give one kind.")
            log.info(f"{count}. Features vary mostly between them, so each is scored as a whole")
            groups = runs
        else:
            log.info(f"{count}, and the responses are centred within each")
            trials.responses = _without_offsets(trials.responses, runs)
            lie_in_one = len(set(zip(shown, runs, strict=True))) == len(set(shown))
            if lie_in_one and groups is None:
                groups, is_centred = runs, True

    rows, first = _average_repeats(trials)
    in_time = np.argsort(first)
    if groups is not None:
        rows.groups, rows.is_centred, rows.has_offsets = groups[first], is_centred, not is_centred
        together = sorted(_members(rows.groups[in_time]), key=lambda each: each[0])
        in_time = in_time[np.hstack(together)]
    if args.groups != "none" and not rows.has_offsets:
        rows.gap = _gap(rows, in_time, features, args.groups == "time") if gap is None else gap
    if rows.gap:
        log.info(f"{name} is a time series, alike over {rows.gap} rows. If not, give --groups none")
    if rows.gap or groups is not None:
        rows = rows.take(in_time)

    side_of = np.full(len(features), "train")
    for side in ("val", "test"):  # a copy in a scored folder takes the stimulus there
        side_of[shown[sides == side]] = side
    return rows, side_of[rows.images]


def _average_repeats(trials: Trials) -> tuple[Split, np.ndarray]:
    """The rows, and each one's first trial."""
    images, first, rows = np.unique(trials.shown, return_index=True, return_inverse=True)
    repeats = np.bincount(rows)
    if len(images) == len(rows):
        images, first = np.array(trials.shown), np.arange(len(rows))
        means = np.require(trials.responses, requirements=["C", "W"])
    else:
        means = np.zeros((len(images), trials.responses.shape[1]), np.float32)
        for row, response in zip(rows, trials.responses, strict=True):
            means[row] += response
        means /= repeats[:, None]
    keys, ids = np.array(trials.keys)[first], np.array(trials.ids)[first]
    return Split(images, means, repeats, keys, ids, np.full(len(keys), "")), first


def _as_hashes(keys: Collection[str]) -> np.ndarray:
    return np.array([int(key.rpartition(":")[2], 16) for key in keys], np.uint64)


def _without_offsets(values: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """Every group gets the mean of all, so the values keep their units."""
    centred = np.empty_like(values)
    with np.errstate(invalid="ignore"):  # an unusable voxel gives NaN
        mean = values.mean(0, np.float64)
        for rows in _members(groups):
            centred[rows] = values[rows] - values[rows].mean(0, np.float64) + mean
    return centred


def _gap(rows: Split, in_time: np.ndarray, features: np.ndarray, is_forced: bool) -> int:
    """0 unless neighbours are alike in both their features and their responses."""
    in_time = in_time[np.isfinite(features[rows.images[in_time], 0])]
    x = _without_offsets(features[rows.images[in_time]], rows.groups[in_time])
    y = rows.responses[np.ix_(in_time, some_columns(rows.responses))]
    # If one is very alike, a slight likeness in the other is enough for a leak.
    is_alike = any(hold_out.Neighbours(len(x), each.__getitem__).are_alike() for each in (x, y))
    is_series = len(x) >= 3 and (is_forced or (is_alike and _memory(x) > 1 and _memory(y) > 1))
    return max(1, min(_memory(x), len(x) // 10)) if is_series else 0


def _divided(rows: Split, name: str, args: Namespace) -> tuple[Split, Split]:
    """The rows to train on and to score: all of them with --folds, or else a hold-out."""
    # A unit is a group, or else a stimulus. In time their numbers count up. Otherwise they follow
    # fingerprints, which depend on no seed, order or other subject.
    names = np.array([digest([group]) for group in rows.groups]) if any(rows.groups) else rows.ids
    in_time = np.cumsum(np.append(False, names[1:] != names[:-1]))
    units = in_time if rows.gap else np.unique(names, return_inverse=True)[1]
    stimuli, total = len(names), units.max(initial=0) + 1
    if count := 5 if args.folds == "auto" else args.folds:
        # Scores are centred within folds, which leaves nothing of a single stimulus.
        refuse_if(stimuli < 2 * count, f"--folds need 2 stimuli, so take {stimuli // 2} at most")
        refuse_if(total < 2, f"--folds: all the stimuli of {name} are of one group")
        count = min(count, max(2, total // 2) if rows.has_offsets else total)
        return rows, replace(rows, folds=units * count // total if rows.gap else units % count)

    count = round(args.val_share * stimuli)
    if count and rows.has_offsets:  # what varies between groups cannot be scored in one
        count = max(count, min(stimuli // 2, 2 * stimuli // total))
    how = "from the end" if rows.gap else "in whole groups" if any(rows.groups) else "at random"
    log.info(f"{name} has no set to score on, so stimuli are held out {how} (--val_share)")
    is_scored = hold_out.by_hash(-units if rows.gap else units, count)
    return rows.take(rows.apart_from(is_scored)), rows.take(is_scored)


def estimate_ceiling(trials: Trials, val: Split) -> np.ndarray | None:
    """Each voxel's explainable share of variance in the scored means, from the repeats among all
    `trials` of their file. It is the NSD's (Allen et al., Nature Neuroscience 25:116, 2022)."""
    responses = trials.responses  # [trials, voxels]
    repeated = [rows for rows in _members(np.array(trials.shown)) if len(rows) > 1]
    if not repeated or (val.has_offsets and not val.named_groups()):
        return None  # the offsets of runs would count as signal
    log.info(f"the noise ceilings are estimated from {len(repeated)} repeated stimuli")
    with np.errstate(invalid="ignore"):  # an unusable voxel gives NaN
        noise = sum(responses[rows].var(0, np.float64, ddof=1) for rows in repeated) / len(repeated)
        mean = responses.mean(0, np.float64)  # `var` would copy all the responses
        variance = sum((row - mean) ** 2 for row in responses) / (len(responses) - 1)
        signal = np.maximum(variance - noise, 0)
        return signal / (signal + noise * np.mean(1 / val.repeats))
