"""A study, from its flags to each subject's training and scored responses, split by stimulus."""

import copy
from argparse import Namespace
from collections.abc import Collection
from dataclasses import dataclass

import numpy as np

from common import flags, log
from common.cli import Parser
from common.data import demo
from common.data.files import digest
from common.errors import UserError, some
from common.methods.neural.demo import write_simulated_voxels
from common.methods.neural.layouts import (
    _read_algonauts,
    _read_hdf5,
    _read_plain,
    _Recording,
    _Trials,
)
from common.methods.neural.stimuli import Stimuli

_PLAIN = ["images", "responses", "stimulus_ids", "val_images", "val_responses", "val_stimulus_ids"]
_PLAIN += ["regions", "noise_ceiling"]
_HDF5 = ["neural_activity_path", "image_path", "double_mask_path", "volume_functional_path"]
_HDF5 += ["early_visual_path"]
DATA_FLAGS = [*_PLAIN, "algonauts", *_HDF5]
_NEEDS = [
    ("images", "responses"),
    ("responses", "images"),
    ("val_images", "val_responses"),
    ("val_responses", "val_images"),
    ("stimulus_ids", "images"),
    ("val_stimulus_ids", "val_images"),
    ("neural_activity_path", "image_path"),
    ("image_path", "neural_activity_path"),
    ("early_visual_path", "volume_functional_path"),
    ("volume_functional_path", "early_visual_path"),
]


def add_data_flags(parser: Parser) -> None:
    one, each = {"type": flags.path}, {"type": flags.path, "nargs": "+"}
    add = parser.group("data (several files are several subjects)", modes=["train", "eval"])
    add("--images", None, "folder of stimuli, in natural order: img2 before img10", **one)
    add("--responses", None, ".npy or CSV of shape (images, voxels)", **each)
    add("--stimulus_ids", None, "each row's image name, for repeats or another order", **each)
    add("--val_images", None, "the stimuli to score on", **one)
    add("--val_responses", None, "their responses", **each)
    add("--val_stimulus_ids", None, "their rows' image names", **each)
    add("--val_share", 0.1, "of the stimuli, held out if there are no others", type=flags.share)
    add("--regions", None, "a label for each voxel; 0 is none", **each)
    add("--noise_ceiling", None, "each voxel's explainable share of variance, 0 to 1", **each)
    add = parser.group("data in other layouts", modes=["train", "eval"])
    add("--algonauts", None, "the Algonauts 2023 folder, or one subject's", **one)
    add("--subject_id", None, "as in 1,2; by default all in --algonauts, or 1", nargs="+")
    add("--neural_activity_path", None, "HDF5 responses, as in cortex_subj_{}.npy", **one)
    add("--image_path", None, "HDF5 images, as in image_data.h5py", **one)
    add("--double_mask_path", None, "the voxels to model, as in double_mask_HCP.pkl", **one)
    add("--volume_functional_path", None, "the same as volumes: volume_to_functional.pkl", **one)
    add("--early_visual_path", None, "voxels to drop: subj0{}/prf-visualrois.nii.gz", **one)


@dataclass
class Split:
    """One row for each stimulus, with its repeats averaged."""

    images: np.ndarray  # places in the study's stimuli
    responses: np.ndarray  # float32 [images, voxels]
    repeats: np.ndarray

    def take(self, rows: np.ndarray) -> "Split":
        if rows.all():
            return self
        return Split(self.images[rows], self.responses[rows], self.repeats[rows])

    def usable(self) -> np.ndarray:
        """The voxels that are finite and not constant."""
        low, high = self.responses.min(0), self.responses.max(0)
        return np.isfinite(low) & np.isfinite(high) & (low < high)


@dataclass
class Subject:
    name: str
    train: Split  # empty if only the scored set was read
    val: Split
    regions: dict[str, list[int]]
    ceiling: np.ndarray | None
    hemispheres: list[int] | None


@dataclass
class Study:
    stimuli: Stimuli  # of all subjects, each once
    keys: list[str]  # their content
    subjects: list[Subject]

    def describe(self) -> dict[str, str]:
        """For `Run`, which refuses to resume on other data."""
        described = {"the stimuli's checksum": digest(self.keys)}
        for subject in self.subjects:
            for role, split in (("training", subject.train), ("scored", subject.val)):
                checksum = digest([split.images, *split.responses])
                described[f"{subject.name}'s {role} set"] = f"{split.responses.shape}, {checksum}"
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
    args = _sources(args, training)
    if args.algonauts:
        recordings = _read_algonauts(args, training)
    else:
        recordings = _read_hdf5(args) if args.neural_activity_path else _read_plain(args, training)
    if "val_share" in args.given and not args.config and all(r.val for r in recordings):
        log.warn("--val_share has no effect, since the data has its own set to score on")
    shown = (trials.images for r in recordings for trials in (r.train, r.val) if trials)
    names = list(dict.fromkeys(name for images in shown for name in images))
    keys = Stimuli(names, args.image_path).content_keys()
    name_of = dict(zip(keys, names, strict=True))
    place = {key: index for index, key in enumerate(name_of)}
    places = {name: place[key] for name, key in zip(names, keys, strict=True)}
    study = Study(Stimuli(name_of.values(), args.image_path), list(name_of), [])

    while recordings:  # one at a time, so that only one subject's responses are held twice
        subject = _split(recordings.pop(0), places, study.keys, args.val_share, training)
        study.refuse_overlap(subject, {study.keys[index] for index in subject.train.images})
        study.subjects.append(subject)
        if subject.ceiling is not None and (count := (subject.ceiling == 0).sum()):
            log.warn(f"{count} ceilings of {subject.name} are 0: any positive r scores 100 there")
    return study


def _sources(args: Namespace, training: bool) -> Namespace:
    """The flags that say where the data is, checked, and with the demo's filled in."""
    args = copy.copy(args)
    if not training and {"val_images", "algonauts", "neural_activity_path"} & args.given:
        keep = {*args.given, *(_HDF5 if "neural_activity_path" in args.given else [])}
        for name in set(DATA_FLAGS) - keep:  # other data than the run's own
            setattr(args, name, None)
    elif not training and {"images", "responses", "stimulus_ids"} & args.given and not args.config:
        raise UserError("--mode eval takes the set to score as --val_images and --val_responses")
    if not any(getattr(args, name) for name in DATA_FLAGS):
        if not training and args.preset != "tiny":
            raise UserError("--mode eval needs data: --val_images and --val_responses, or a layout")
        real_flags = "--images FOLDER --responses FILE.npy [--solver ridge], or --algonauts FOLDER"
        folder = demo.demo_folder("simulated-voxels-1", write_simulated_voxels, real_flags)
        args.images, args.responses = folder / "train", [folder / "train.npy"]
        args.val_images, args.val_responses = folder / "val", [folder / "val.npy"]
        args.regions, args.noise_ceiling = [folder / "regions.txt"], [folder / "ceiling.npy"]
    layouts = [[n for n in names if getattr(args, n)] for names in (_PLAIN, ["algonauts"], _HDF5)]
    if len(mixed := [f"--{names[0]}" for names in layouts if names]) > 1:
        raise UserError(f"{' and '.join(mixed)} belong to different layouts. Give one of them.")
    for flag, other in _NEEDS:
        if getattr(args, flag) and not getattr(args, other):
            raise UserError(f"--{flag} needs --{other}")
    plain = args.images or (args.val_images and not training)
    if not (plain or args.algonauts or args.neural_activity_path):
        raise UserError(f"{mixed[0]} needs data too: give --images and --responses, or a layout")
    return args


def _split(
    recording: _Recording, places: dict[str, int], keys: list[str], share: float, training: bool
) -> Subject:
    name, nothing = recording.name, _Trials([], np.empty((0, recording.voxels), np.float32))
    train = _average_repeats(recording.train or nothing, places)
    if recording.val:
        val = _average_repeats(recording.val, places)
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
    for role, split in (("training", train), ("scored", val)):
        if len(split.images) and len(bad := np.flatnonzero(~split.usable())):
            broken = (~np.isfinite(split.responses[:, bad])).any(0).sum()
            problem = f"{broken} voxels with NaN or infinity and {len(bad) - broken} constant ones"
            if len(bad) == recording.voxels:
                raise UserError(f"{name}'s {role} responses have {problem}, and no others")
            log.warn(f"{name}'s {role} responses have {problem}; they stay NaN: {some(bad)}")
    return Subject(name, train, val, recording.regions, recording.ceiling, recording.hemispheres)


def _average_repeats(trials: _Trials, places: dict[str, int]) -> Split:
    shown = np.array([places[name] for name in trials.images], np.int64)
    images, rows, repeats = np.unique(shown, return_inverse=True, return_counts=True)
    if len(images) == len(shown):
        return Split(shown, np.require(trials.responses, requirements=["C", "W"]), repeats)
    sums = np.zeros((len(images), trials.responses.shape[1]), np.float32)
    for row, response in zip(rows, trials.responses, strict=True):
        sums[row] += response
    sums /= repeats[:, None]
    return Split(images, sums, repeats)
