"""A study: its stimuli, and each subject's responses to them. `splitting` makes the sets."""

import copy
from argparse import Namespace
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from common import checkpoint, log
from common.data.demo import demo_folder
from common.data.fingerprints import digest
from common.errors import UserError, refuse_if, some
from common.methods.neural.demo import write_simulated_voxels
from common.methods.neural.layouts import Recording, Trials, read_algonauts, read_hdf5
from common.methods.neural.plain import read_plain, read_runs
from common.methods.neural.rows import Split, usable_voxels
from common.methods.neural.spaces import Space
from common.methods.neural.stimuli import Stimuli

BLANK_KEYS = "the list of stimuli without content"  # its name in a run's description of its data
_FOLDER_FLAGS = ("images", "val_images", "algonauts")
_PLAIN = ["images", "responses", "stimulus_ids", "val_images", "val_responses", "val_stimulus_ids"]
_PLAIN += ["regions", "noise_ceiling", "features", "val_features", "mask"]
_HDF5 = ["neural_activity_path", "image_path", "double_mask_path", "volume_functional_path"]
_HDF5 += ["early_visual_path"]
DATA_FLAGS = [*_PLAIN, "algonauts", *_HDF5]
GROUP_WORDS = ("none", "time")
_NEEDS = {  # one of these
    "images": ["responses"],
    "features": ["responses"],
    "responses": ["images", "features"],
    "stimulus_ids": ["images", "features"],
    "val_images": ["val_responses"],
    "val_features": ["val_responses"],
    "val_responses": ["val_images", "val_features"],
    "val_stimulus_ids": ["val_images", "val_features"],
    "neural_activity_path": ["image_path"],
    "image_path": ["neural_activity_path"],
    "early_visual_path": ["volume_functional_path"],
    "volume_functional_path": ["early_visual_path"],
}


@dataclass
class Subject:
    name: str
    train: Split  # empty if only the scored set was read
    val: Split  # with --folds, the same rows again
    regions: dict[str, list[int]]  # each region's voxels
    ceiling: np.ndarray | None  # each voxel's explainable share of variance
    hemispheres: list[int] | None  # their sizes, if the voxels are left then right
    space: Space | None = None  # where the voxels lie
    estimated_ceiling: np.ndarray | None = None  # from repeats, if no ceiling was given
    cross_validated: Any = None  # the folds' predictions, once they are fitted
    null_r: np.ndarray | None = None  # [refits, voxels] with shuffled stimuli, beside the folds

    def ceiling_for_scores(self) -> np.ndarray | None:
        """An estimate of 0 becomes NaN, or any positive r would score 100."""
        estimate = self.estimated_ceiling
        return self.ceiling if estimate is None else np.where(estimate > 0, estimate, np.nan)


@dataclass
class Study:
    sources: Namespace  # the flags that name its files
    recordings: list[Recording]  # until `splitting.split` turns them into subjects
    stimuli: Stimuli  # of all subjects, each once
    keys: list[str]  # a fingerprint of each stimulus's content
    blank_keys: dict[str, str]  # of the files that have no bytes
    ids: list[str]  # like keys, but the same for any --features
    features: Tensor | None  # float32 [stimuli, D], from --features
    has_images: bool
    subjects: list[Subject] = field(default_factory=list)
    tests: list[Subject] = field(default_factory=list)  # their `val` is the test/ folder

    def describe(self) -> dict[str, Any]:
        """For `Run`, which refuses to resume on other data."""
        described: dict[str, Any] = {"the stimuli's checksum": digest(self.keys)}
        described[BLANK_KEYS] = self.blank_keys
        if self.features is not None:
            described["the features' checksum"] = digest(self.features.numpy())
        for subject in self.subjects:
            for role, split in (("training", subject.train), ("scored", subject.val)):
                checksum = digest([split.images, *split.responses])
                described[f"{subject.name}'s {role} set"] = f"{split.responses.shape}, {checksum}"
            checksums = {
                "repeats": digest([subject.train.repeats, subject.val.repeats]),
                "regions": digest([subject.regions, subject.hemispheres]),
                "noise ceilings": digest([subject.ceiling]),
            }
            for what, checksum in checksums.items():
                described[f"the checksum of {subject.name}'s {what}"] = checksum
        return described

    def facts(self, subject: Subject) -> dict[str, Any]:
        """What checkpoints and exports store about a subject."""
        return {
            "voxels": subject.train.responses.shape[1],
            "regions": subject.regions,
            "hemispheres": subject.hemispheres,
            "space": subject.space and subject.space.describe(),
            "trained_on": [self.keys[image] for image in subject.train.images],
            "trained_groups": sorted(set(subject.train.named_groups()) - {""}),
            "gap": subject.train.gap,
        }


def read_study(args: Namespace) -> Study:
    """All ranks call this. With --mode eval, it reads no more than it needs to score."""
    training = args.mode != "eval"
    sources = choose_sources(args)
    if sources.algonauts:
        recordings = read_algonauts(sources.algonauts, sources.subject_id, training)
    elif sources.neural_activity_path:
        recordings = read_hdf5(sources)
    else:
        recordings = read_plain(sources, training)
    keep_subject_names(recordings, sources)
    if "val_share" in args.given and not args.config and all(each.val for each in recordings):
        log.warn("--val_share has no effect, since the data has its own set to score on")

    for recording in recordings:
        _check_voxels(recording)
        # --groups names the runs of the training rows, or of a new set to score.
        trials = recording.train if sources.are_own else recording.val or recording.train
        if trials and sources.groups not in (None, *GROUP_WORDS):
            trials.runs = read_runs(sources.groups, len(trials.images))
    return _gather_stimuli(recordings, sources)


def _check_voxels(recording: Recording) -> None:
    """Warn of unusable voxels, and refuse a file that has no others."""
    name, train, val = recording.name, recording.train, recording.val
    if train and val and train.responses.shape[1] != val.responses.shape[1]:
        raise UserError(
            f"{name}'s training responses have shape {train.responses.shape} and the scored ones "
            f"{val.responses.shape}. They need the same voxels."
        )
    for what, trials in (("responses", train), ("scored responses", val)):
        if trials and len(unusable := np.flatnonzero(~usable_voxels(trials.responses))):
            not_finite = (~np.isfinite(trials.responses[:, unusable])).any(0).sum()
            problem = (
                f"{name}'s {what} have {not_finite} voxels with NaN or infinity and "
                f"{len(unusable) - not_finite} constant ones"
            )
            refuse_if(len(unusable) == recording.voxels, f"{problem}, and no others")
            log.warn(f"{problem}; they stay NaN: {some(unusable)}")
    if recording.ceiling is not None and (count := np.sum(recording.ceiling == 0)):
        log.warn(f"{count} ceilings of {name} are 0: any positive r scores 100 there")


def _gather_stimuli(recordings: list[Recording], sources: Namespace) -> Study:
    """Stimuli are known by content, so two names may be one."""
    sets = [trials for each in recordings for trials in (each.train, each.val) if trials]
    has_images = not sets[0].keys
    blank_keys = {}
    if has_images:
        names = list(dict.fromkeys(name for trials in sets for name in trials.images))
        keys = Stimuli(names, sources.image_path).content_keys()
        blank_keys = keep_blank_keys(names, keys, sources)
        key_of = dict(zip(names, keys, strict=True))
        for trials in sets:
            trials.keys = [key_of[name] for name in trials.images]

    name_of = {key: name for each in sets for key, name in zip(each.keys, each.images, strict=True)}
    keys = list(name_of)
    ids = keys if has_images else [digest([name]) for name in name_of.values()]
    stimuli = Stimuli(name_of.values(), sources.image_path)
    features = _join_features(sets, keys)
    return Study(sources, recordings, stimuli, keys, blank_keys, ids, features, has_images)


def _join_features(sets: list[Trials], keys: list[str]) -> Tensor | None:
    rows: dict[str, np.ndarray] = {}
    for trials in sets:
        if trials.features is None:
            return None
        rows |= zip(trials.keys, trials.features, strict=True)
    widths = [str(width) for width in dict.fromkeys(map(len, rows.values()))]
    refuse_if(len(widths) > 1, f"--features and --val_features have {' and '.join(widths)} columns")
    return torch.from_numpy(np.stack([rows[key] for key in keys]))


# ------------------------------------------------- what a run carries over when its data moves


def keep_subject_names(recordings: list[Recording], args: Namespace) -> None:
    """A run's subjects keep their names, whatever their folders are called now.

    `Run` compares each subject's responses under that name.
    """
    is_whole_folder = args.algonauts and args.are_own and "subject_id" not in args.given
    if args.mode == "eval" and not is_whole_folder:
        return
    names = list(args.saved.get("about", {}).get("subjects", []))
    if len(names) != len(recordings):
        refuse_if(
            bool(names) and args.mode != "eval",
            f"the data has changed since {args.resume_from}: its subjects were {some(names, 8)}, "
            f"and now there are {len(recordings)}. Restore it, or use another --out_dir.",
        )
        return
    for recording, name in zip(recordings, names, strict=True):
        recording.name = name


def keep_blank_keys(names: list[str], keys: list[str], args: Namespace) -> dict[str, str]:
    """A file without bytes is keyed by its path, and keys decide which stimuli are held out. So
    put back in `keys` those that the run first had. Return them, by their place in the data."""
    blank = [index for index, name in enumerate(names) if keys[index] == digest([name])]
    if not blank:
        return {}
    saved = args.saved
    known = saved.get("data", {}).get(BLANK_KEYS, {})
    kept = {}
    for index in blank:
        path = Path(names[index])
        for flag in _FOLDER_FLAGS:
            folder = getattr(args, flag)
            if folder and path.is_relative_to(folder):
                relative = path.relative_to(folder)
                old_folder = saved.get("args", {}).get(flag) or folder
                place = f"--{flag} {relative}"
                kept[place] = known.get(place, digest([old_folder / relative]))
                keys[index] = kept[place]
                break
    return kept


# ---------------------------------------------------------------- which data flags go together


def choose_sources(args: Namespace) -> Namespace:
    """A copy of `args` whose data flags name one whole layout: the demo's, if they named none.

    It also has the run that is resumed or scored, as `saved`, and whether the data `are_own`.
    """
    sources = copy.copy(args)
    given = args.given
    training = args.mode != "eval"

    # Data on the command line of --mode eval replaces the run's own.
    new_sets = {"val_images", "val_features", "algonauts", "neural_activity_path"} & given
    sources.are_own = training or not new_sets
    if not sources.are_own:
        inherited = _HDF5 if "neural_activity_path" in given else []
        inherited = ["mask"] if "val_responses" in given else inherited
        for name in {*DATA_FLAGS, "folds", "groups", "row_order"} - {*given, *inherited}:
            setattr(sources, name, None)
    elif not training and {"images", "features", "responses", "stimulus_ids"} & given:
        problem = "--mode eval takes the set to score as --val_images and --val_responses"
        refuse_if(not args.config, f"{problem}, or --val_features")

    source = args.resume_from if training else args.checkpoint
    sources.saved = checkpoint.load(checkpoint.find(source), verify=False) if source else {}
    own = sources.saved if sources.are_own else {}
    sources.is_older = own.get("seen", {}).get("is_older", False)
    is_regrouped = not training and "groups" in given
    sources.own_facts = {} if is_regrouped else own.get("about", own).get("subjects", {})

    if not any(getattr(sources, name) for name in DATA_FLAGS):
        if not training and args.preset != "tiny":
            raise UserError("--mode eval needs data: --val_images and --val_responses, or a layout")
        real_flags = "--images FOLDER --responses FILE.npy [--solver ridge], or --algonauts FOLDER"
        folder = demo_folder("simulated-voxels-1", write_simulated_voxels, real_flags)
        sources.images, sources.responses = folder / "train", [folder / "train.npy"]
        sources.val_images, sources.val_responses = folder / "val", [folder / "val.npy"]
        sources.regions = [folder / "regions.txt"]
        sources.noise_ceiling = [folder / "ceiling.npy"]
    _check_layout([name for name in DATA_FLAGS if getattr(sources, name)], training)
    problem = "--groups FILE needs rows, and --neural_activity_path holds its trials by name"
    refuse_if(sources.neural_activity_path and sources.groups not in (None, *GROUP_WORDS), problem)
    return sources


def _check_layout(given: list[str], training: bool) -> None:
    first_flags = []  # one for each layout that is in use
    for layout in (_PLAIN, ["algonauts"], _HDF5):
        first_flags += [f"--{name}" for name in given if name in layout][:1]
    mixed = " and ".join(first_flags)
    refuse_if(len(first_flags) > 1, f"{mixed} belong to different layouts. Give one of them.")
    for flag, needed in _NEEDS.items():
        is_alone = flag in given and not set(needed) & set(given)
        refuse_if(is_alone, f"--{flag} needs --{' or --'.join(needed)}")

    if "responses" in given and "val_responses" in given:
        for flag in ("images", "features"):
            is_alone = (flag in given) != (f"val_{flag}" in given)
            refuse_if(
                is_alone, f"with a set to score, give both --{flag} and --val_{flag}, or none"
            )
    has_plain_files = "responses" in given or ("val_responses" in given and not training)
    if not (has_plain_files or "algonauts" in given or "neural_activity_path" in given):
        raise UserError(f"--{given[0]} needs data too: give --images and --responses, or a layout")
