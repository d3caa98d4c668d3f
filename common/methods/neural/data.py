"""A study, from its flags to each subject's training and scored responses, split by stimulus."""

import copy
from argparse import Namespace
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from torch import Tensor

from common import flags, log
from common.cli import Parser
from common.data.demo import demo_folder
from common.data.files import digest
from common.errors import UserError, refuse_if, some
from common.methods.neural.demo import write_simulated_voxels
from common.methods.neural.hdf5 import read_hdf5
from common.methods.neural.layouts import Recording, Trials, read_algonauts, read_plain
from common.methods.neural.moves import BLANK_KEYS, keep_blank_keys, keep_subject_names
from common.methods.neural.stimuli import Stimuli

_PLAIN = ["images", "responses", "stimulus_ids", "val_images", "val_responses", "val_stimulus_ids"]
_PLAIN += ["regions", "noise_ceiling"]
_HDF5 = ["neural_activity_path", "image_path", "double_mask_path", "volume_functional_path"]
_HDF5 += ["early_visual_path"]
DATA_FLAGS = [*_PLAIN, "algonauts", *_HDF5]
_PAIRS = [("images", "responses"), ("val_images", "val_responses")]  # each needs the other
_PAIRS += [("neural_activity_path", "image_path"), ("early_visual_path", "volume_functional_path")]
_NEEDS = dict(_PAIRS) | {second: first for first, second in _PAIRS}
_NEEDS |= {"stimulus_ids": "images", "val_stimulus_ids": "val_images"}


def add_data_flags(parser: Parser) -> None:
    path = {"type": flags.path}
    paths = {"type": flags.path, "nargs": "+"}
    add = parser.group("data (several files are several subjects)", modes=["train", "eval"])
    add("--images", None, "folder of stimuli, in natural order: img2 before img10", **path)
    add("--responses", None, ".npy or CSV of shape (images, voxels)", **paths)
    add("--stimulus_ids", None, "each row's image name, for repeats or another order", **paths)
    add("--val_images", None, "folder of the stimuli to score on", **path)
    add("--val_responses", None, "the responses to --val_images", **paths)
    add("--val_stimulus_ids", None, "the image name of each row of --val_responses", **paths)
    add("--val_share", 0.1, "share of stimuli held out if there is no scored set", type=flags.share)
    add("--regions", None, "a region label for each voxel; 0 is no region", **paths)
    add("--noise_ceiling", None, "each voxel's explainable share of variance, 0 to 1", **paths)

    add = parser.group("data in other layouts", modes=["train", "eval"])
    add("--algonauts", None, "the Algonauts 2023 folder, or one subject's folder in it", **path)
    add("--subject_id", None, "subjects, as in 1,2; by default all in --algonauts, or 1", nargs="+")
    add("--neural_activity_path", None, "HDF5 responses, as in cortex_subj_{}.npy", **path)
    add("--image_path", None, "HDF5 images, as in image_data.h5py", **path)
    add("--double_mask_path", None, "the voxels to model, as in double_mask_HCP.pkl", **path)
    help = "the modelled voxels' places in the volume, as in volume_to_functional.pkl"
    add("--volume_functional_path", None, help, **path)
    add("--early_visual_path", None, "voxels to drop, as in subj0{}/prf-visualrois.nii.gz", **path)


@dataclass
class Split:
    """One row for each stimulus, with its repeats averaged."""

    images: np.ndarray  # indices into the study's stimuli
    responses: np.ndarray  # float32 [images, voxels]
    repeats: np.ndarray  # how many trials each row averages

    def take(self, rows: np.ndarray) -> "Split":
        """The rows where the mask `rows` is true."""
        if rows.all():
            return self
        return Split(self.images[rows], self.responses[rows], self.repeats[rows])

    def readable(self, features: Tensor) -> "Split":
        """The rows whose image could be read. The others have NaN in the study's `features`."""
        return self.take(features[self.images, 0].isfinite().numpy())

    def usable(self) -> np.ndarray:
        """The voxels that are finite and not constant."""
        low, high = self.responses.min(0), self.responses.max(0)
        return np.isfinite(low) & np.isfinite(high) & (low < high)


@dataclass
class Subject:
    name: str
    train: Split  # empty if only the scored set was read
    val: Split
    regions: dict[str, list[int]]  # each region's voxels
    ceiling: np.ndarray | None  # each voxel's explainable share of variance
    hemispheres: list[int] | None  # their sizes, if the voxels are left then right


@dataclass
class Study:
    stimuli: Stimuli  # of all subjects, each once
    keys: list[str]  # a fingerprint of each stimulus's content
    subjects: list[Subject]
    blank_keys: dict[str, str] = field(default_factory=dict)  # of the files that have no bytes

    def describe(self) -> dict[str, Any]:
        """For `Run`, which refuses to resume on other data."""
        described: dict[str, Any] = {"the stimuli's checksum": digest(self.keys)}
        described[BLANK_KEYS] = self.blank_keys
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

    def refuse_overlap(self, subject: Subject, trained_on: Collection[str]) -> None:
        both = [self.stimuli.names[i] for i in subject.val.images if self.keys[i] in trained_on]
        if both:
            raise UserError(
                f"{len(both)} scored images of {subject.name} are training images too, which "
                f"would inflate the scores: {some(both)}. Remove them from one of the sets."
            )


def read_training_data(args: Namespace) -> Study:
    """All ranks call this. Files with the same bytes are one stimulus."""
    return _read_study(args, training=True)


def read_validation_data(args: Namespace) -> Study:
    """The scored sets alone: those that the command line names, or else the run's own."""
    return _read_study(args, training=False)


def _read_study(args: Namespace, training: bool) -> Study:
    sources = _sources(args, training)
    if sources.algonauts:
        recordings = read_algonauts(sources.algonauts, sources.subject_id, training)
    elif sources.neural_activity_path:
        recordings = read_hdf5(sources)
    else:
        recordings = read_plain(sources, training)
    keep_subject_names(recordings, sources)
    if "val_share" in args.given and not args.config and all(each.val for each in recordings):
        log.warn("--val_share has no effect, since the data has its own set to score on")

    # Number the stimuli by their content, so that two names for the same image share an index.
    sets = (trials for each in recordings for trials in (each.train, each.val) if trials)
    names = list(dict.fromkeys(name for trials in sets for name in trials.images))
    keys = Stimuli(names, sources.image_path).content_keys()
    blank_keys = keep_blank_keys(names, keys, sources)
    name_of_key = dict(zip(keys, names, strict=True))
    index_of_key = {key: index for index, key in enumerate(name_of_key)}
    index_of = {name: index_of_key[key] for name, key in zip(names, keys, strict=True)}
    stimuli = Stimuli(name_of_key.values(), sources.image_path)
    study = Study(stimuli, list(name_of_key), [], blank_keys)

    while recordings:  # one at a time, so that only one subject's responses are held twice
        subject = _split(recordings.pop(0), index_of, study.keys, args.val_share, training)
        study.refuse_overlap(subject, {study.keys[index] for index in subject.train.images})
        study.subjects.append(subject)
        if subject.ceiling is not None and (subject.ceiling == 0).any():
            count = (subject.ceiling == 0).sum()
            log.warn(f"{count} ceilings of {subject.name} are 0: any positive r scores 100 there")
    return study


def _sources(args: Namespace, training: bool) -> Namespace:
    """A copy of `args` whose data flags name one whole layout: the demo's, if they named none."""
    sources = copy.copy(args)

    # Data on the command line of --mode eval replaces the run's own.
    if not training and {"val_images", "algonauts", "neural_activity_path"} & args.given:
        inherited = _HDF5 if "neural_activity_path" in args.given else []
        for name in set(DATA_FLAGS) - {*args.given, *inherited}:
            setattr(sources, name, None)
    elif not training and {"images", "responses", "stimulus_ids"} & args.given and not args.config:
        raise UserError("--mode eval takes the set to score as --val_images and --val_responses")

    if not any(getattr(sources, name) for name in DATA_FLAGS):
        if not training and args.preset != "tiny":
            raise UserError("--mode eval needs data: --val_images and --val_responses, or a layout")
        real_flags = "--images FOLDER --responses FILE.npy [--solver ridge], or --algonauts FOLDER"
        folder = demo_folder("simulated-voxels-1", write_simulated_voxels, real_flags)
        sources.images, sources.responses = folder / "train", [folder / "train.npy"]
        sources.val_images, sources.val_responses = folder / "val", [folder / "val.npy"]
        sources.regions = [folder / "regions.txt"]
        sources.noise_ceiling = [folder / "ceiling.npy"]

    given = [name for name in DATA_FLAGS if getattr(sources, name)]
    first_flags = []  # one for each layout that is in use
    for layout in (_PLAIN, ["algonauts"], _HDF5):
        first_flags += [f"--{name}" for name in given if name in layout][:1]
    mixed = " and ".join(first_flags)
    refuse_if(len(first_flags) > 1, f"{mixed} belong to different layouts. Give one of them.")
    for flag, needed in _NEEDS.items():
        refuse_if(flag in given and needed not in given, f"--{flag} needs --{needed}")
    has_plain_files = "images" in given or ("val_images" in given and not training)
    if not (has_plain_files or "algonauts" in given or "neural_activity_path" in given):
        raise UserError(f"--{given[0]} needs data too: give --images and --responses, or a layout")
    return sources


def _split(
    recording: Recording, index_of: dict[str, int], keys: list[str], share: float, training: bool
) -> Subject:
    """Average the repeats and, if the recording has no set to score on, hold out `share` of it."""
    name = recording.name
    no_trials = Trials([], np.empty((0, recording.voxels), np.float32))
    train = _average_repeats(recording.train or no_trials, index_of)
    if recording.val:
        val = _average_repeats(recording.val, index_of)
    else:
        log.info(f"{name} has no set to score on, so stimuli are held out (--val_share)")
        # Fingerprints are as good as random, and depend on no seed, name, order or other subject.
        order = sorted(train.images, key=lambda image: keys[image])
        scored = np.isin(train.images, order[: round(share * len(order))])
        train, val = train.take(~scored), train.take(scored)

    if train.responses.shape[1] != val.responses.shape[1]:
        raise UserError(
            f"{name}'s training responses have shape {train.responses.shape} and the scored ones "
            f"{val.responses.shape}. They need the same voxels."
        )
    sizes = f"{len(train.images)} training and {len(val.images)} scored stimuli"
    if len(val.images) < 3 or (training and len(train.images) < 3):
        raise UserError(f"{name} has {sizes}, and needs 3 of each. Add some or change --val_share.")
    trials = train.repeats.sum() + val.repeats.sum()
    log.info(f"{name}: {sizes} from {trials} rows, {recording.voxels} voxels")
    if len(train.images):
        _check_voxels(train, f"{name}'s training responses")
    _check_voxels(val, f"{name}'s scored responses")
    return Subject(name, train, val, recording.regions, recording.ceiling, recording.hemispheres)


def _check_voxels(split: Split, what: str) -> None:
    """Warn of unusable voxels, and refuse a set that has no others."""
    unusable = np.flatnonzero(~split.usable())
    if not len(unusable):
        return
    not_finite = (~np.isfinite(split.responses[:, unusable])).any(0).sum()
    constant = len(unusable) - not_finite
    problem = f"{what} have {not_finite} voxels with NaN or infinity and {constant} constant ones"
    refuse_if(len(unusable) == split.responses.shape[1], f"{problem}, and no others")
    log.warn(f"{problem}; they stay NaN: {some(unusable)}")


def _average_repeats(trials: Trials, index_of: dict[str, int]) -> Split:
    shown = np.array([index_of[name] for name in trials.images], np.int64)
    images, rows, repeats = np.unique(shown, return_inverse=True, return_counts=True)
    if len(images) == len(shown):
        return Split(shown, np.require(trials.responses, requirements=["C", "W"]), repeats)
    sums = np.zeros((len(images), trials.responses.shape[1]), np.float32)
    for row, response in zip(rows, trials.responses, strict=True):
        sums[row] += response
    sums /= repeats[:, None]
    return Split(images, sums, repeats)
