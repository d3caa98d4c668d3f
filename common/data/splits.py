"""Which files are trained on and which are scored: one rule for all scripts (docs/runs.md).

    files = splits.Files(paths, root, args)
    split = splits.split(files, args, args.val_share, images.thumbnail)
    train_paths = [paths[index] for index in split.train]  # and so for split.val and split.test
    with Run(args, data, model=model, seen=split.seen()) as run: ...

Checkpoints and exports hold `seen`. It has the hashes of the files and groups that the run
"trained" on, whether that was "with_labels", the files that it "held_out", and what the runs that
it started from were trained on: "inherited" with labels, and "pretrained" without.
"""

import base64
import functools
import os
import re
import unicodedata
from argparse import ArgumentTypeError, Namespace
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from common import backbones, checkpoint, flags, log, upgrade
from common.cli import Parser
from common.data import fingerprints, hold_out, split_folders
from common.data.tables import as_seen
from common.errors import UserError, refuse_if

Thumbnail = Callable[[Path], np.ndarray]
_UCF101_GROUP = r"(?:^|/)([^/]*_g\d\d)_c\d\d(?!\d)"
_FATES = {"val": "scored during training", "test": "scored once, at the end"}
_FATES |= {"mask": "masks, not photos", "unused": "not used"}
_ON_PURPOSE = "--allow_overlap scores files that were trained on."


def add_flags(parser: Parser) -> None:
    modes = [*parser.train_modes, "eval"]
    add = parser.group("data", modes=modes)
    about = "a regular expression; paths that give the same match stay on one side of the split"
    add("--group_by", None, about, type=_pattern, metavar="PATTERN")
    add = parser.group("data", kind="machine", modes=modes)  # so that eval does not inherit it
    add("--allow_overlap", False, "score files that were trained on, too", type=flags.boolean)


def _pattern(text: str) -> str:
    try:
        return re.compile(text).pattern
    except re.error as error:
        raise ArgumentTypeError(f"{text!r} is no regular expression: {error}") from error


class Files:
    """The files of one folder or table, in natural order. All ranks build this.

    `listed` and `groups` hold each file's split and group in a table, or None. `spelled` are the
    table's own names. Give `hashes` if you have them, or if a sample is not one file.
    """

    def __init__(
        self,
        paths: Sequence[str | Path],
        root: str | Path,
        args: Namespace,
        listed: Sequence[str | None] | None = None,
        groups: Sequence[str | None] | None = None,
        spelled: Sequence[str] | None = None,
        hashes: np.ndarray | None = None,
    ) -> None:
        self.paths = [os.fspath(path) for path in paths]
        self.root = os.fspath(root)
        if not all(path.startswith(self.root + "/") for path in self.paths):
            self.root = os.path.commonpath([os.path.dirname(path) for path in self.paths])
        self.names = [path.removeprefix(self.root).lstrip("/") for path in self.paths]
        self.listed = listed or [None] * len(paths)
        self.spelled = spelled or self.names
        sides, self.classes = split_folders.read(self.names)
        self.sides = [own or side for own, side in zip(self.listed, sides, strict=True)]

        self.hashes = fingerprints.hashes(self.paths) if hashes is None else hashes
        self.keys = self.hashes.copy()  # of each file's group. A file without one is its own.
        for index, name in enumerate(self.names):
            found = re.search(args.group_by or _UCF101_GROUP, unicodedata.normalize("NFC", name))
            matched = found and "/".join(found.groups("") or [found[0]])  # its brackets, or all
            if group := (groups[index] if groups else None) or matched:
                self.keys[index] = int(fingerprints.digest(["group", as_seen(group)]), 16)
        self.has_groups = bool((self.keys != self.hashes).any())


def check_pattern(files: Files, args: Namespace) -> None:
    problem = f"--group_by matches no path below {files.root}, such as {files.names[0]}"
    refuse_if(args.group_by and "group_by" in args.given and not files.has_groups, problem)


@dataclass
class Split:
    """Indices into the files, and after those into the `named` ones. You may narrow `train`."""

    train: np.ndarray
    val: np.ndarray
    test: np.ndarray
    hashes: np.ndarray
    keys: np.ndarray
    record: dict[str, Any]

    def seen(self) -> dict[str, Any]:
        return self.record | {"trained": pack(self.hashes[self.train], self.keys[self.train])}


def split(
    files: Files,
    args: Namespace,
    share: float,
    thumbnail: Thumbnail,
    named: Files | None = None,
    classes: Sequence[Any] | None = None,
    balanced: bool = False,
    least: int = 1,
    with_labels: bool = True,
    parents: Sequence[str | Path | None] = (),
) -> Split:
    """The sides of a new run, or those of the run that is resumed or scored.

    `named` is a validation set that flags name. Without any, `share` of the training files are held
    out, and `least` at the least. Look-alike neighbours keep each of the `classes` on both sides,
    and with `balanced` any hold-out does. `parents` are the checkpoints that a new run starts from.
    """
    check_pattern(named if named and named.has_groups else files, args)
    is_eval = args.mode == "eval"
    saved = _load(args.checkpoint if is_eval else args.resume_from)
    record = saved.get("seen", {}) if saved or is_eval else _inherit(parents, files, named, args)
    record["with_labels"] = with_labels
    if is_eval and args.given & {"val_share", "val_images", "group_by"}:
        record.pop("held_out", None)

    is_older = record.get("is_older")
    sides = upgrade.sides(saved, args, files, named) if is_older else _named_sides(files, named)
    if not (is_older or named or "val" in sides):
        is_train = sides == "train"
        held_out = is_train & np.isin(files.hashes, unpack(record, "held_out"))
        if not (saved and held_out.any()):  # a new run adds to its parent's
            is_new = args.allow_overlap | ~_among(files, unpack(record, "inherited"))
            pool = np.flatnonzero(is_train & is_new & ~held_out)
            count = max(least - held_out.sum(), round(share * len(pool)))
            held_out[_hold_out(files, pool, count, thumbnail, classes, balanced)] = True
        sides[held_out] = "val"
        record["held_out"] = pack(files.hashes[held_out])

    hashes, keys = files.hashes, files.keys
    if named:
        sides = np.append(sides, np.where(np.array(named.sides) == "mask", "unused", "val"))
        hashes, keys = np.append(hashes, named.hashes), np.append(keys, named.keys)
    train, val, test = (np.flatnonzero(sides == side) for side in ("train", "val", "test"))
    if args.allow_overlap and not (len(val) or named):  # all are of one group
        val = train[:least]
    sets = Split(train, val, test, hashes, keys, record)
    if is_older:
        sets.record = sets.seen()

    # A file on both sides leaves training if it still can, and else it is not scored.
    if not args.allow_overlap and (is_eval or not is_older):
        scored = np.append(val, test)
        is_scored = _among(sets, np.append(hashes[scored], keys[scored]))[train]
        if (count := is_scored.sum()) and not is_eval:
            log.info(f"{count} files leave training: they, copies or their group are scored")
        sets.train = train[~is_scored]
        sets.val, sets.test = (_not_trained_on(sets, side, sets.record) for side in (val, test))

    if not (len(sets.train) or is_eval):
        problem = f"no file in {files.root} is left to train on: each is scored, as itself, a copy"
        raise UserError(f"{problem} or a group. Name the training folder itself. {_ON_PURPOSE}")
    if (least or named or (is_eval and not args.allow_overlap)) and not len(sets.val):
        problem = f"no file in {(named or files).root} is left to score: all are of one group"
        raise UserError(f"{problem}, or were trained on. Name a validation set. {_ON_PURPOSE}")
    return sets


def unseen(files: Files, args: Namespace) -> np.ndarray:
    """For --mode eval on a named set: the indices of those that --checkpoint was not trained on."""
    check_pattern(files, args)
    scored = np.flatnonzero(np.array(files.sides) != "mask")
    if args.allow_overlap or not args.checkpoint:
        return scored
    saved = _load(args.checkpoint)
    upgrade.refuse_training_folder(saved, files.root)
    _warn_if_unknown(saved.get("seen", {}), args.checkpoint)
    scored = _not_trained_on(files, scored, saved.get("seen", {}))
    problem = f"{args.checkpoint} was trained on all files in {files.root}, or on their groups"
    refuse_if(not len(scored), f"{problem}. {_ON_PURPOSE}")
    return scored


def is_older(args: Namespace) -> bool:
    """Whether the run that is resumed or scored is of an older release, and keeps its reading."""
    return "is_older" in seen_by(args.checkpoint if args.mode == "eval" else args.resume_from)


@functools.cache
def seen_by(path: str | Path | None) -> dict[str, Any]:
    """A checkpoint's `seen`, to store in its exports. A published model has none."""
    return _load(path).get("seen", {})


def pack(*hashes: np.ndarray) -> str:
    """As text, which a checkpoint and the header of a safetensors file can both hold."""
    return base64.b64encode(np.unique(np.concatenate(hashes)).astype("<u8").tobytes()).decode()


def unpack(record: dict[str, Any], *names: str) -> np.ndarray:
    return np.frombuffer(b"".join(base64.b64decode(record.get(name, "")) for name in names), "<u8")


def _load(path: str | Path | None) -> dict[str, Any]:
    """One of our checkpoints or exports. It is empty for a model's name or a published file."""
    if not (path and os.path.isabs(path)) or backbones.is_hub_folder(Path(path)):
        return {}
    saved = checkpoint.load(checkpoint.find(path), verify=False)
    return saved if "format" in saved else {}


def _warn_if_unknown(record: dict[str, Any], path: str | Path | None) -> None:
    if record and "trained" not in record:
        log.warn(f"{path} does not say what it was trained on, so check that none of it is scored")


def _inherit(
    parents: Sequence[str | Path | None], files: Files, named: Files | None, args: Namespace
) -> dict[str, Any]:
    record: dict[str, Any] = {}
    for path in parents:
        saved = _load(path)
        parent = saved.get("seen", {})
        if (sides := upgrade.sides_of_parent(saved, args, files, named)) is not None:
            parent = {"with_labels": True, "trained": pack(files.hashes[sides == "train"])}
            parent["held_out"] = pack(files.hashes[sides == "val"])
        _warn_if_unknown(parent, path)
        lineage = {"inherited": ["inherited"], "pretrained": ["pretrained"]}
        lineage["inherited" if parent.get("with_labels") else "pretrained"].append("trained")
        if parent.get("with_labels"):
            lineage["held_out"] = ["held_out"]
        for name, names in lineage.items():
            record[name] = pack(unpack(record, name), unpack(parent, *names))
    return record


def _named_sides(files: Files, named: Files | None) -> np.ndarray:
    """What lists and folders say. A validation set that flags name replaces theirs."""
    sides = np.array(files.sides, "U6")
    if named:
        sides[sides == "val"] = "unused"
    for side, fate in _FATES.items():
        if len(found := np.flatnonzero(sides == side)):
            log.info(f"{files.root}: {len(found)} files such as {files.names[found[0]]} are {fate}")
    return sides


def _hold_out(
    files: Files, pool: np.ndarray, count: int, thumbnail: Thumbnail, classes: Any, balanced: bool
) -> np.ndarray:
    """About `count` of the indices in `pool`."""
    if not (count and len(pool)):
        return pool[:0]
    labels = np.zeros(len(files.paths)) if classes is None else np.array(classes)
    balance = labels if balanced else np.zeros(len(labels))
    has_group = files.keys[pool] != files.hashes[pool]
    grouped, loose = pool[has_group], pool[~has_group]
    # Copies are alike wherever they lie, so each counts once here.
    distinct = loose[np.sort(np.unique(files.hashes[loose], return_index=True)[1])]
    paths = [files.paths[index] for index in distinct]
    neighbours = hold_out.Neighbours(len(paths), lambda place: thumbnail(Path(paths[place])))
    stretches, how = pool[:0], "in whole groups" if len(grouped) else "at random, by a hash"
    if neighbours.are_alike():  # then only the groups go by their hashes
        share, keys = count / len(pool), files.keys[distinct]
        names = [files.names[index] for index in distinct]
        by_order = hold_out.by_order(names, keys, share, labels[distinct], neighbours)
        stretches = loose[np.isin(files.keys[loose], keys[by_order])]
        pool, count = grouped, round(share * len(grouped))
        how = "in long stretches, since neighbours look alike. --group_by overrides that"
    held_out = np.append(stretches, pool[hold_out.by_hash(files.keys[pool], count, balance[pool])])
    log.info(f"{files.root} has no validation set, so {len(held_out)} files are held out, {how}")
    return held_out


def _not_trained_on(files: Files | Split, scored: np.ndarray, record: dict[str, Any]) -> np.ndarray:
    is_known = _among(files, unpack(record, "trained", "inherited"))[scored]
    if is_known.any():
        why = "the model was trained on them, on copies or on their group"
        log.info(f"{is_known.sum()} of {len(scored)} files are not scored: {why}")
    scored = scored[~is_known]
    if count := _among(files, unpack(record, "pretrained"))[scored].sum():
        log.info(f"{count} of {len(scored)} scored files were in pretraining, without labels")
    return scored


def _among(files: Files | Split, known: np.ndarray) -> np.ndarray:
    """The files that are known, or in a known group, or in one group with a known file."""
    return np.isin(files.keys, np.append(known, files.keys[np.isin(files.hashes, known)]))
