"""A tagged image set, from its flags to its training, validation and test labels."""

import gc
import os
from argparse import Namespace
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain
from typing import Any

import numpy as np

from common import flags, log
from common.cli import Parser
from common.data import demo, splits
from common.data.files import natural_key
from common.data.images import thumbnail
from common.data.tags.label_files import Record, read_records
from common.errors import UserError, refuse_if, some
from common.loader import check_bad_share
from common.methods.tagger.demo import write_tagged_digits
from common.methods.tagger.labels import (
    Labels,
    build_vocabulary,
    narrow,
    number_classes,
    read_vocabulary,
    warn_of_unknown,
    without,
)


def add_data_flags(parser: Parser) -> None:
    add = parser.group("data", modes=["train", "eval"])
    add("--imgs_train", None, "folder of training images", type=flags.path)
    add("--label_train", None, "CSV or JSON of training tags, if not sidecars", type=flags.path)
    add("--val_share", 0.1, "share to hold out if there is no validation set", type=flags.share)
    add("--imgs_val", None, "folder of validation images; by default --imgs_train", type=flags.path)
    add("--label_val", None, "CSV or JSON of validation tags, if not sidecars", type=flags.path)
    add("--path_column", None, "the label file's column of images; by default, detected")
    add("--tag_column", None, "its column or columns of tags; by default, detected", nargs="+")
    add("--tag_separator", None, "the mark between tags in a cell or sidecar; by default, detected")
    add("--min_confidence", None, "least score of a scored label; 0 keeps all", type=flags.share)
    add("--drop_untagged", False, "leave out images that have no tag", type=flags.boolean)
    add = parser.group("data", modes=["train"])
    add("--min_count", 1, "training images that a tag needs", type=flags.positive_int)
    add("--num_classes", None, "number of tags; by default, all", type=flags.positive_int)
    add = parser.group("data")
    add("--class_map", None, "the tags in output order: JSON, CSV or one a line", type=flags.path)
    add("--sidecar_suffix", ".txt", "suffix of the tag files beside the images", type=_suffix)
    splits.add_flags(parser)
    parser.ignore("--hold_out_by", "images are held out by their content, or by --group_by")


def _suffix(text: str) -> str:
    return "." + text.lstrip(".")


@dataclass
class Sets:
    train: Labels
    val: Labels
    test: Labels | None
    seen: dict[str, Any]  # for `Run`

    def describe(self) -> dict[str, int | str]:
        test = self.test.describe("test") if self.test else {}
        return self.train.describe("training") | self.val.describe("validation") | test


@dataclass
class _Side:
    records: list[Record]
    hashes: np.ndarray
    keys: np.ndarray
    source: str  # what messages call it


def read_training_data(args: Namespace, tags: Sequence[str] | None) -> Sets:
    """Labels over `tags`, --class_map or else the training tags, less those of --exclude_tags."""
    excluded = args.exclude_tags or []
    if tags is None and args.class_map:
        tags = read_vocabulary(args.class_map)
    train, val, test, seen = _read_sides(args, tags or ())
    everything = train.records + val.records + test.records
    if tags is None:
        # Class indices, unlike names, count in the scored sets too.
        indexed = any(isinstance(tag, int) for record in train.records for tag in record.tags[:1])
        records = everything if indexed else train.records
        tags = build_vocabulary(records, args.min_count, args.num_classes, excluded)
    kept = without(tags, excluded)
    if args.num_classes and args.num_classes not in (len(tags), len(kept)):
        raise UserError(f"--num_classes {args.num_classes}: --class_map or --ckpt has {len(tags)}")
    if excluded:
        used = {str(tag) for record in everything for tag in record.tags}
        warn_of_unknown(excluded, [*tags, *used])
        if not args.class_map:  # then they go last, to be read without a warning
            found = sorted(used.difference(without(used, excluded)))
            tags = [*tags, *without(found, tags)]

    sets = Sets(_labels(args, train, tags, kept), _labels(args, val, tags, kept), None, seen)
    if any(record.tags for record in test.records):
        sets.test = _labels(args, test, tags, kept)
    elif test.records:
        log.info(f"{test.source} has no tags, so it cannot be scored")
    log.info(
        f"{len(sets.train)} training images, {len(sets.val)} validation images, {len(kept)} tags"
    )
    return sets


def read_validation_data(args: Namespace, about: dict[str, Any]) -> Labels:
    """The set that the command line names, or else the one that the run was validated on, less
    what the model was trained on. `about` has the model's tags."""
    all_tags = about.get("all_tags") or about["tags"]
    images, labels = args.imgs_val, args.label_val
    if images or labels:
        if images and "imgs_val" in args.given and "label_val" not in args.given:
            labels = None  # the run's label file describes other images
        records, files = _read(args, images, labels, "val", all_tags)
        unseen = splits.unseen(files, args)
        records = [records[index] for index in unseen]
        val = _Side(records, files.hashes[unseen], files.keys[unseen], labels or images)
    elif args.demo and args.preset != "tiny":
        raise UserError("--mode eval needs --imgs_val, and --label_val unless it has sidecars")
    else:
        if {"imgs_train", "label_train"} & args.given:
            log.warn("only the validation part is scored. To score a whole set, give --imgs_val.")
        _, val, _, _ = _read_sides(args, all_tags)
    return _labels(args, val, all_tags, about["tags"])


def _labels(args: Namespace, side: _Side, tags: Sequence[str], kept: Sequence[str]) -> Labels:
    if args.class_map:  # without one, the order of `tags` is ours, and no number can refer to it
        number_classes(side.records, tags, side.source, args.class_map)
    labels = Labels(side.records, side.hashes, side.keys, tags, side.source)
    if len(kept) < len(tags):
        narrow(labels, kept, args.drop_untagged, side.source)
    return labels


def _read_sides(args: Namespace, tags: Sequence[str]) -> tuple[_Side, _Side, _Side, dict[str, Any]]:
    """The training, validation and test records, and what a run on them has seen."""
    images, labels = args.imgs_train, args.label_train
    val_images, val_labels = args.imgs_val, args.label_val
    if args.demo:
        if val_images or val_labels:
            raise UserError("--imgs_val and --label_val need training data too: give --imgs_train")
        real_flags = "--imgs_train FOLDER [--label_train FILE] [--imgs_val FOLDER --label_val FILE]"
        folder = demo.demo_folder("tagged-digits-1", write_tagged_digits, real_flags)
        images, val_images = str(folder / "train"), str(folder / "val")
    listed = tags if args.class_map else ()
    records, files = _read(args, images, labels, "train", listed)
    uses = Counter(chain.from_iterable(record.tags for record in records))

    named, rarest = None, None
    if val_images or val_labels:
        known = sorted({*map(str, uses), *listed})
        val_records, named = _read(args, val_images, val_labels, "val", known)
        records += val_records
    else:
        rarest = [min(record.tags, key=uses.__getitem__, default="") for record in records]
    backbone = args.model_name if args.pretrained and os.path.exists(args.model_name) else None
    parents = [args.model_path, args.ckpt, backbone]
    split = splits.split(files, args, args.val_share, thumbnail, named, rarest, parents=parents)

    def side(indices: np.ndarray, source: str) -> _Side:
        chosen = [records[index] for index in indices]
        return _Side(chosen, split.hashes[indices], split.keys[indices], source)

    source = labels or images
    val = side(split.val, val_labels or val_images or f"the held-out part of {source}")
    test = side(split.test, f"the test part of {source}")
    return side(split.train, source), val, test, split.seen()


@contextmanager
def _collector_paused() -> Iterator[None]:
    """Python's garbage collector would search a million new lists for cycles, again and again."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@_collector_paused()
def _read(
    args: Namespace, images: str | None, labels: str | None, role: str, known: Sequence[str]
) -> tuple[list[Record], splits.Files]:
    """The records that have their files, in natural order, and those files."""
    # The flags describe the training labels, unless they are typed for this evaluation.
    typed = args.given if args.mode == "eval" else set()
    for_other_file = role == "val" and not {"path_column", "tag_column", "min_confidence"} & typed
    separator = args.tag_separator
    if not labels and (args.label_train or args.label_val) and "tag_separator" not in typed:
        separator = None  # it is the table's, and these are sidecars
    records = read_records(
        images,
        labels,
        flags=("--imgs_val", "--label_val") if role == "val" else ("--imgs_train", "--label_train"),
        sidecar_suffix=args.sidecar_suffix,
        separator=separator,
        known_tags=known,
        fallback_folders=[args.imgs_train or "."],
        path_column=args.path_column,
        tag_columns=args.tag_column or (),
        min_confidence=args.min_confidence,
        for_other_file=for_other_file,
    )
    if role == "val" and any(record.split for record in records):
        split = "val" if any(record.split == "val" for record in records) else "test"
        records = [record for record in records if record.split == split]
        if not records:
            raise UserError(f"--label_val: {labels} has a split column, but no val or test rows")
    if missing := [record.name for record in records if record.path is None]:
        problem = f"for {labels or images} are missing"
        problem += f" from {images}" if labels and images else ""
        check_bad_share(missing, len(records), problem, args)
        log.warn(f"{len(missing)} files {problem}: {some(missing, 20)}")
    records = [each for each in records if each.path and (each.tags or not args.drop_untagged)]
    refuse_if(not records, f"--drop_untagged leaves no image of {labels or images}")
    records.sort(key=lambda record: natural_key(str(record.path)))

    paths = [str(record.path) for record in records]
    folders = [folder for folder in (images, labels and os.path.dirname(labels)) if folder]
    roots = [root for root in folders if all(path.startswith(f"{root}/") for path in paths)]
    listed, groups = [each.split for each in records], [each.group for each in records]
    return records, splits.Files(paths, (roots or folders)[0], args, listed, groups)
