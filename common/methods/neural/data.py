"""A study, from its flags to each subject's training and scored responses, split by stimulus."""

from argparse import Namespace
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from common import log
from common.data.fingerprints import digest
from common.errors import UserError, refuse_if, some
from common.methods.neural.ceilings import estimate_ceiling
from common.methods.neural.hdf5 import read_hdf5
from common.methods.neural.layouts import Recording, Trials, read_algonauts
from common.methods.neural.moves import BLANK_KEYS, keep_blank_keys, keep_subject_names
from common.methods.neural.plain import read_plain
from common.methods.neural.sources import DATA_FLAGS as DATA_FLAGS
from common.methods.neural.sources import add_data_flags as add_data_flags
from common.methods.neural.sources import choose_sources
from common.methods.neural.spaces import Space
from common.methods.neural.stimuli import Stimuli


@dataclass
class Split:
    """One row for each stimulus, with its repeats averaged."""

    images: np.ndarray  # indices into the study's stimuli
    responses: np.ndarray  # float32 [images, voxels]
    repeats: np.ndarray  # how many trials each row averages
    folds: np.ndarray | None = None  # each row's fold, if the set is cross-validated

    def take(self, rows: np.ndarray) -> "Split":
        """The rows where the mask `rows` is true."""
        if rows.all():
            return self
        folds = None if self.folds is None else self.folds[rows]
        return Split(self.images[rows], self.responses[rows], self.repeats[rows], folds)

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
    stimuli: Stimuli  # of all subjects, each once
    keys: list[str]  # a fingerprint of each stimulus's content
    subjects: list[Subject]
    blank_keys: dict[str, str] = field(default_factory=dict)  # of the files that have no bytes
    ids: list[str] = field(default_factory=list)  # like keys, but the same for any --features
    features: Tensor | None = None  # float32 [stimuli, D], from --features
    has_images: bool = True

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

    def refuse_overlap(self, subject: Subject, trained_on: Collection[str]) -> None:
        scored = [self.keys[index] for index in subject.val.images]
        if len({key.rpartition(":")[0] for key in [*scored, *trained_on]}) > 1:
            log.warn(
                f"{subject.name}'s scored stimuli cannot be checked against the training ones. "
                "Give images to both sets, or ids to both, or neither to either."
            )
        if subject.val.folds is not None:  # each stimulus is scored by a fit that never saw it
            return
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
    sources = choose_sources(args, training)
    if sources.algonauts:
        recordings = read_algonauts(sources.algonauts, sources.subject_id, training)
    elif sources.neural_activity_path:
        recordings = read_hdf5(sources)
    else:
        recordings = read_plain(sources, training)
    keep_subject_names(recordings, sources)
    if "val_share" in args.given and not args.config and all(each.val for each in recordings):
        log.warn("--val_share has no effect, since the data has its own set to score on")

    study = _gather_stimuli(recordings, sources)
    while recordings:  # one at a time, so that only one subject's responses are held twice
        subject = _split(recordings.pop(0), study, sources, training)
        study.refuse_overlap(subject, {study.keys[index] for index in subject.train.images})
        study.subjects.append(subject)
        if subject.ceiling is not None and (subject.ceiling == 0).any():
            count = (subject.ceiling == 0).sum()
            log.warn(f"{count} ceilings of {subject.name} are 0: any positive r scores 100 there")
    return study


def _gather_stimuli(recordings: list[Recording], sources: Namespace) -> Study:
    """A study without subjects yet. Stimuli are known by content, so two names may be one."""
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
    return Study(stimuli, keys, [], blank_keys, ids, _join_features(sets, keys), has_images)


def _join_features(sets: list[Trials], keys: list[str]) -> Tensor | None:
    rows: dict[str, np.ndarray] = {}
    for trials in sets:
        if trials.features is None:
            return None
        rows |= zip(trials.keys, trials.features, strict=True)
    widths = [str(width) for width in dict.fromkeys(map(len, rows.values()))]
    refuse_if(len(widths) > 1, f"--features and --val_features have {' and '.join(widths)} columns")
    return torch.from_numpy(np.stack([rows[key] for key in keys]))


def _split(recording: Recording, study: Study, sources: Namespace, training: bool) -> Subject:
    """Average the repeats, and choose the stimuli to score."""
    name = recording.name
    if sources.folds and training and recording.val:
        log.warn(
            f"--folds scores {name}'s training stimuli. The separate set, and any noise ceilings "
            "that came with it, are left for --mode eval."
        )
        recording = replace(recording, val=None, ceiling=None)
    index_of = {key: index for index, key in enumerate(study.keys)}
    no_trials = Trials([], np.empty((0, recording.voxels), np.float32))
    train = _average_repeats(recording.train or no_trials, index_of)

    # Fingerprints are as good as random, and depend on no seed, name, order or other subject.
    places = np.argsort(np.argsort([study.ids[image] for image in train.images]))
    if recording.val:
        val = _average_repeats(recording.val, index_of)
    elif sources.folds:
        # Scores are centred within folds, which leaves nothing of a single stimulus.
        most = f"{name} has {len(places)} stimuli, and a fold needs 2: take {len(places) // 2}"
        refuse_if(len(places) < 2 * sources.folds, f"--folds: {most} at most")
        val = replace(train, folds=places % sources.folds)
    else:
        log.info(f"{name} has no set to score on, so stimuli are held out (--val_share)")
        scored = places < round(sources.val_share * len(places))
        train, val = train.take(~scored), train.take(scored)
    _check_sets(name, train, val, training)

    subject = Subject(name, train, val, recording.regions, recording.ceiling, recording.hemispheres)
    subject.space = recording.space
    if recording.ceiling is None:
        subject.estimated_ceiling = _from_repeats(name, recording.val or recording.train, val)
    return subject


def _from_repeats(name: str, trials: Trials | None, val: Split) -> np.ndarray | None:
    """The ceilings of the scored means, from all the `trials` of the file that they are in."""
    assert trials
    shown = np.array(trials.keys)
    repeated = (np.unique(shown, return_counts=True)[1] > 1).sum()
    if not repeated:
        return None
    source = f"{name}'s noise ceilings are estimated from the repeats of {repeated} stimuli"
    if repeated < 10:
        log.warn(f"{source}, which are too few to trust them or val/score")
    else:
        log.info(source)
    return estimate_ceiling(trials.responses, shown, val.repeats)


def _check_sets(name: str, train: Split, val: Split, training: bool) -> None:
    if train.responses.shape[1] != val.responses.shape[1]:
        raise UserError(
            f"{name}'s training responses have shape {train.responses.shape} and the scored ones "
            f"{val.responses.shape}. They need the same voxels."
        )
    voxels = f"{val.responses.shape[1]} voxels"
    if val.folds is not None:
        log.info(f"{name}: {len(val.images)} stimuli from {val.repeats.sum()} rows, {voxels}")
        return _check_voxels(val, f"{name}'s responses")
    sizes = f"{len(train.images)} training and {len(val.images)} scored stimuli"
    if len(val.images) < 3 or (training and len(train.images) < 3):
        raise UserError(f"{name} has {sizes}, and needs 3 of each. Add some or change --val_share.")
    log.info(f"{name}: {sizes} from {train.repeats.sum() + val.repeats.sum()} rows, {voxels}")
    if len(train.images):
        _check_voxels(train, f"{name}'s training responses")
    _check_voxels(val, f"{name}'s scored responses")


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
    shown = np.array([index_of[key] for key in trials.keys], np.int64)
    images, rows, repeats = np.unique(shown, return_inverse=True, return_counts=True)
    if len(images) == len(shown):
        return Split(shown, np.require(trials.responses, requirements=["C", "W"]), repeats)
    sums = np.zeros((len(images), trials.responses.shape[1]), np.float32)
    for row, response in zip(rows, trials.responses, strict=True):
        sums[row] += response
    sums /= repeats[:, None]
    return Split(images, sums, repeats)
