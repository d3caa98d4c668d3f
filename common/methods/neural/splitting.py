"""Which stimuli are trained on, and which are scored.

Trials of one run, or close in time, can be alike in their features and also in their responses.
A fit to the neighbours of a scored trial would then predict it, with no signal at all.
"""

from argparse import Namespace
from dataclasses import replace
from typing import Any

import numpy as np
from torch import Tensor

from common import log
from common.data import hold_out, splits
from common.data.fingerprints import digest
from common.errors import UserError, refuse_if
from common.loader import check_bad_share
from common.methods.neural.data import Study, Subject
from common.methods.neural.layouts import Recording, Trials
from common.methods.neural.rows import RUN, Split, estimate_ceiling, members, memory, some_columns

_ON_PURPOSE = "--allow_overlap scores stimuli that were trained on."


def split(study: Study, features: Tensor) -> None:
    """Fill in the study's subjects. `features` [stimuli, D] show how the trials are related."""
    while study.recordings:  # one at a time, so that only one subject's responses are held twice
        recording = study.recordings.pop(0)
        subject, test = _split(recording, study, features.numpy())
        study.subjects.append(subject)
        study.tests += [test] if test else []
    for subject in [*study.subjects, *study.tests]:
        images = subject.val.images
        unread = [study.stimuli.names[i] for i in images[features[images, 0].isnan().numpy()]]
        problem = f"that {subject.name} is scored on cannot be read"
        check_bad_share(list(map(str, unread)), len(images), problem, study.sources)


def seen(study: Study) -> dict[str, Any]:
    """For `Run`. What another script may take from it is the backbone, which saw no labels."""
    keys = [study.keys[image] for subject in study.subjects for image in subject.train.images]
    return {"trained": splits.pack(_numbers(keys)), "with_labels": False}


def _split(
    recording: Recording, study: Study, features: np.ndarray
) -> tuple[Subject, Subject | None]:
    """The subject and, if it has a test/ folder, the same with that as its set to score."""
    args, name = study.sources, recording.name
    training = args.mode != "eval"
    trials = recording.train
    rows = Split(np.zeros(0, int), np.zeros((0, recording.voxels), np.float32), np.zeros(0, int))
    train, val, test = rows, rows, rows
    if trials:
        # A run keeps its gap, which another device's features might round differently.
        gap = args.own_facts.get(name, {}).get("gap")
        rows, sides = _rows_of(trials, study, features, name, gap)
        train = rows.take(rows.apart_from(sides != "train"))
        val, test = rows.take(sides == "val"), rows.take(sides == "test")
    if recording.val:
        val, _ = _rows_of(recording.val, study, features, f"{name}'s scored set")
    if not (args.allow_overlap or args.is_older):
        train = _without(train, [val, test], study, name)

    ceiling = recording.ceiling
    if args.folds and (training or not len(val.images)):
        if len(val.images):
            log.warn(
                f"--folds scores {name}'s training stimuli. The separate set, and any noise "
                "ceilings that came with it, are left for --mode eval."
            )
            ceiling = None
        val = replace(train, folds=_folds(train, study, name))
    elif not len(val.images):
        is_scored = _held_out(train, study, name)
        train, val = train.take(train.apart_from(is_scored)), train.take(is_scored)
    else:
        trials = recording.val or trials
    _check_sizes(name, train, val, training)

    subject = Subject(name, train, val, recording.regions, ceiling, recording.hemispheres)
    subject.space = recording.space
    if ceiling is None:
        subject.estimated_ceiling = _from_repeats(name, trials, val)
    if not (training and len(test.images)):
        return subject, None
    log.info(f"{name}: {len(test.images)} stimuli in test folders are scored once, at the end")
    refuse_if(len(test.images) < 3, f"{name} has too few stimuli in test folders: r needs 3")
    estimate = _from_repeats(name, recording.train, test)
    return subject, replace(subject, val=test, ceiling=None, estimated_ceiling=estimate)


# ------------------------------------------------------------------------- runs, groups and time


def _rows_of(
    trials: Trials, study: Study, features: np.ndarray, name: str, gap: int | None = None
) -> tuple[Split, np.ndarray]:
    """A row for each stimulus of one file, and the side that its folder gives it."""
    args = study.sources
    index_of = {key: index for index, key in enumerate(study.keys)}
    shown = np.array([index_of[key] for key in trials.keys], np.int64)
    sides, groups = _sides_and_groups(trials, args)
    is_centred = False
    if args.groups != "none" and len(set(trials.runs)) > 1:
        runs = np.array([RUN + run for run in trials.runs])
        count = f"{name} has {len(set(trials.runs))} runs or sessions"
        if _vary_between(features[shown], runs):
            problem = f"{count}, which must stay whole, and other groups too. Keep one kind"
            refuse_if(groups is not None, problem)
            log.info(f"{count}. Features vary mostly between them, so each is scored as a whole")
            groups = runs
        else:
            log.info(f"{count}, and the responses are centred within each")
            trials.responses = _without_offsets(trials.responses, runs)
            lie_in_one = len(set(zip(shown, runs, strict=True))) == len(set(shown))
            if lie_in_one and groups is None:
                groups, is_centred = runs, True

    rows = _average_repeats(trials.responses, shown)
    first = np.zeros(len(study.keys), int)  # each stimulus's first trial
    first[shown[::-1]] = np.arange(len(shown))[::-1]
    in_time = np.argsort(first[rows.images])
    if groups is not None:
        rows.groups, rows.is_centred = groups[first[rows.images]], is_centred
        together = sorted(members(rows.groups[in_time]), key=lambda each: each[0])
        in_time = in_time[np.hstack(together)]
    if args.groups != "none" and not rows.has_offsets:
        rows.gap = _gap(rows, in_time, features, args.groups == "time") if gap is None else gap
    if rows.gap:
        log.info(
            f"{name}: neighbouring rows are alike, so they count as a time series, with a gap of "
            f"{rows.gap}. If the stimuli are merely sorted, give --groups none."
        )
    if rows.gap or groups is not None:
        rows = rows.take(in_time)

    side_of = np.full(len(study.keys), "train")
    for side in ("val", "test"):  # a copy in a scored folder takes the stimulus there
        side_of[shown[sides == side]] = side
    return rows, side_of[rows.images]


def _sides_and_groups(trials: Trials, args: Namespace) -> tuple[np.ndarray, np.ndarray | None]:
    """Each trial's split folder and group of stimuli, as all scripts read them."""
    if args.is_older:
        return np.full(len(trials.keys), "train"), None
    paths = trials.images if trials.root else [f"/{name}" for name in trials.images]
    named = None if args.groups == "none" else trials.groups
    files = splits.Files(paths, trials.root, args, groups=named, hashes=_numbers(trials.keys))
    splits.check_pattern(files, args)
    return np.array(files.sides), files.keys.astype(str) if files.has_groups else None


def _numbers(keys: list[str]) -> np.ndarray:
    return np.array([int(key.rpartition(":")[2], 16) for key in keys], np.uint64)


def _without_offsets(values: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """Every group gets the mean of all, so the values keep their units."""
    centred = np.empty_like(values)
    with np.errstate(invalid="ignore"):  # an unusable voxel gives NaN
        mean = values.mean(0, np.float64)
        for rows in members(groups):
            centred[rows] = values[rows] - values[rows].mean(0, np.float64) + mean
    return centred


def _vary_between(features: np.ndarray, runs: np.ndarray) -> bool:
    """As with one category a run. Centring would then erase the signal."""
    is_read = np.isfinite(features[:, 0])
    features = features[is_read]
    return bool(_without_offsets(features, runs[is_read]).var(0).sum() < features.var(0).sum() / 2)


def _gap(rows: Split, in_time: np.ndarray, features: np.ndarray, is_forced: bool) -> int:
    """0 unless neighbours are alike in both their features and their responses."""
    in_time = in_time[np.isfinite(features[rows.images[in_time], 0])]
    x = features[rows.images[in_time]]
    x = x if rows.groups is None else _without_offsets(x, rows.groups[in_time])
    y = rows.responses[np.ix_(in_time, some_columns(rows.responses))]
    if len(x) < 3:
        return 0
    # If one is very alike, a slight likeness in the other is enough for a leak.
    is_alike = any(hold_out.Neighbours(len(x), each.__getitem__).are_alike() for each in (x, y))
    if is_forced or (is_alike and memory(x) > 1 and memory(y) > 1):
        return max(1, min(memory(x), len(x) // 10))
    return 0


def _average_repeats(responses: np.ndarray, shown: np.ndarray) -> Split:
    images, rows, repeats = np.unique(shown, return_inverse=True, return_counts=True)
    if len(images) == len(shown):
        return Split(shown, np.require(responses, requirements=["C", "W"]), repeats)
    sums = np.zeros((len(images), responses.shape[1]), np.float32)
    for row, response in zip(rows, responses, strict=True):
        sums[row] += response
    sums /= repeats[:, None]
    return Split(images, sums, repeats)


# ------------------------------------------------------------------------ the hold-out and folds


def _units(rows: Split, study: Study) -> np.ndarray:
    """A number for each row's group, or else for its stimulus. In time they count up. Otherwise
    they follow fingerprints, which depend on no seed, order or other subject."""
    names = np.array(study.ids)[rows.images] if rows.groups is None else rows.groups
    if rows.gap:
        return np.cumsum(np.append(False, names[1:] != names[:-1]))
    keys = names if rows.groups is None else [digest([name]) for name in names]
    return np.unique(keys, return_inverse=True)[1]


def _held_out(rows: Split, study: Study, name: str) -> np.ndarray:
    units = _units(rows, study)
    count = round(study.sources.val_share * len(units))
    if count and rows.has_offsets:  # what varies between groups cannot be scored in one
        count = max(count, min(len(units) // 2, 2 * len(units) // (units.max() + 1)))
    how = "from the end" if rows.gap else "at random" if rows.groups is None else "in whole groups"
    log.info(f"{name} has no set to score on, so stimuli are held out {how} (--val_share)")
    return hold_out.by_hash(-units if rows.gap else units, count)


def _folds(rows: Split, study: Study, name: str) -> np.ndarray:
    units, count = _units(rows, study), study.sources.folds
    # Scores are centred within folds, which leaves nothing of a single stimulus.
    most = f"{name} has {len(units)} stimuli, and a fold needs 2: take {len(units) // 2}"
    refuse_if(len(units) < 2 * count, f"--folds: {most} at most")
    total = units.max() + 1
    refuse_if(total < 2, f"--folds: all the stimuli of {name} are of one group")
    if count > (possible := max(2, total // 2) if rows.has_offsets else total):
        log.info(f"{name} has {total} groups, so it gets {possible} folds and not {count}")
        count = possible
    return units * count // total if rows.gap else units % count


# -------------------------------------------------------------------------------------- overlap


def _without(train: Split, scored: list[Split], study: Study, name: str) -> Split:
    """A stimulus or group that is scored leaves the training set."""
    keys = [study.keys[image] for each in scored for image in each.images]
    groups = [group for each in scored for group in each.named_groups()]
    is_scored = _among(train, study, keys, groups)
    if is_scored.any():
        log.info(f"{name}: {is_scored.sum()} stimuli leave training, since they are scored")
    return train.take(~is_scored)


def leave_out_trained(subject: Subject, study: Study, facts: dict[str, Any]) -> None:
    """For --mode eval, given the `facts` that --checkpoint has about the subject."""
    path = study.sources.checkpoint
    if study.sources.allow_overlap or subject.val.folds is not None:  # folds are fitted anew
        return
    if "trained_on" not in facts:
        return log.warn(f"{path} does not list its training images: overlap is not checked")
    is_known = _among(subject.val, study, facts["trained_on"], facts.get("trained_groups", []))
    if is_known.any():
        count = f"{is_known.sum()} of {subject.name}'s {len(is_known)} stimuli"
        problem = f"{path} was trained on {count}, or on their groups"
        refuse_if(np.sum(~is_known) < 3, f"{problem}, and r needs 3 others. {_ON_PURPOSE}")
        log.info(f"{problem}, so those are not scored")
        subject.val = subject.val.take(~is_known)


def _among(rows: Split, study: Study, keys: list[str], groups: list[str]) -> np.ndarray:
    """The mask of the rows that have one of these keys, or are of one of these groups."""
    own = [study.keys[image] for image in rows.images]
    if len({key.rpartition(":")[0] for key in [*own, *keys]}) > 1:
        log.warn(
            "the scored stimuli cannot be checked against the training ones. "
            "Give images to both sets, or ids to both, or neither to either."
        )
    known = {*keys, *groups} - {""}
    pairs = zip(own, rows.named_groups(), strict=True)
    return np.array([key in known or group in known for key, group in pairs], bool)


# --------------------------------------------------------------------------------------- checks


def _check_sizes(name: str, train: Split, val: Split, training: bool) -> None:
    voxels = f"{val.responses.shape[1]} voxels"
    if val.folds is not None:
        return log.info(f"{name}: {len(val.images)} stimuli, {val.repeats.sum()} rows, {voxels}")
    sizes = f"{len(train.images)} training and {len(val.images)} scored stimuli"
    if len(val.images) < 3 or (training and len(train.images) < 3):
        raise UserError(
            f"{name} has {sizes}, and needs 3 of each. Add some, or change --val_share or "
            f"--groups. {_ON_PURPOSE}"
        )
    log.info(f"{name}: {sizes} from {train.repeats.sum() + val.repeats.sum()} rows, {voxels}")


def _from_repeats(name: str, trials: Trials | None, val: Split) -> np.ndarray | None:
    """The ceilings of the scored means, from all the `trials` of the file that they are in."""
    assert trials
    shown = np.array(trials.keys)
    repeated = (np.unique(shown, return_counts=True)[1] > 1).sum()
    if not repeated:
        return None
    if val.has_offsets and not any(val.named_groups()):
        log.info(f"{name} gets no noise ceilings: they would count its runs' offsets as signal")
        return None
    source = f"{name}'s noise ceilings are estimated from the repeats of {repeated} stimuli"
    if repeated < 10:
        log.warn(f"{source}, which are too few to trust them or val/score")
    else:
        log.info(source)
    return estimate_ceiling(trials.responses, shown, val.repeats)
