"""A tagged image set, from its flags to its training and validation labels."""

import gc
import os
import unicodedata
from argparse import Namespace
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from common import checkpoint, flags, log
from common.cli import Parser
from common.data import demo
from common.data.fingerprints import digest
from common.data.tags.label_files import Record, read_records
from common.errors import UserError, some
from common.loader import check_bad_share
from common.methods.tagger.demo import write_tagged_digits
from common.methods.tagger.exclusion import narrow, warn_of_unknown, without
from common.methods.tagger.labels import Labels, build_vocabulary, number_classes, read_vocabulary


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
    add = parser.group("data", kind="free", modes=["train", "eval"])
    add("--hold_out_by", None, "split by path (the default) or name", choices=["path", "name"])


def _suffix(text: str) -> str:
    return "." + text.lstrip(".")


def read_training_data(args: Namespace, tags: Sequence[str] | None) -> tuple[Labels, Labels]:
    """Training and validation labels, over `tags`, --class_map or else the training tags, less
    those of --exclude_tags."""
    excluded = getattr(args, "exclude_tags", None) or []  # a script may lack the flag
    # For the run to store. Parsing is too early: the checkpoint to continue is not yet known.
    args.hold_out_by = _hold_out_rule(args)
    if tags is None and args.class_map:
        tags = read_vocabulary(args.class_map)
    train, val, (train_source, val_source) = _read_both(args, tags or ())
    if tags is None:
        # Class indices, unlike names, count in the validation set too.
        indexed = any(isinstance(tag, int) for record in train for tag in record.tags[:1])
        records = train + val if indexed else train
        tags = build_vocabulary(records, args.min_count, args.num_classes, excluded)
    kept = without(tags, excluded)
    if args.num_classes and args.num_classes not in (len(tags), len(kept)):
        raise UserError(f"--num_classes {args.num_classes}: --class_map or --ckpt has {len(tags)}")
    if excluded:
        used = {str(tag) for record in train + val for tag in record.tags}
        warn_of_unknown(excluded, [*tags, *used])
        if not args.class_map:  # then they go last, to be read without a warning
            found = sorted(used.difference(without(used, excluded)))
            tags = [*tags, *without(found, tags)]
    train_labels = _labels(args, train, tags, kept, train_source)
    val_labels = _labels(args, val, tags, kept, val_source)
    log.info(
        f"{len(train_labels)} training images, {len(val_labels)} validation images, "
        f"{len(kept)} tags"
    )
    return train_labels, val_labels


def read_validation_data(
    args: Namespace, tags: Sequence[str], all_tags: Sequence[str] | None = None
) -> Labels:
    """The set that the command line names, or else the one that the run was validated on.

    `all_tags` are the run's `tags` together with those that it excluded.
    """
    all_tags = all_tags or tags
    if not args.imgs_val and not args.label_val:
        if args.demo and args.preset != "tiny":
            raise UserError("--mode eval needs --imgs_val, and --label_val unless it has sidecars")
        if {"imgs_train", "label_train"} & args.given:
            log.warn("only the held-out part is scored. To score a whole set, give --imgs_val.")
        _, val, (_, source) = _read_both(args, all_tags)
        return _labels(args, val, all_tags, tags, source)

    images, labels = args.imgs_val, args.label_val
    if images and "imgs_val" in args.given and "label_val" not in args.given:
        labels = None  # the run's label file describes other images
    records = _read(args, images, labels, "val", all_tags)
    return _labels(args, records, all_tags, tags, str(labels or images))


def _labels(
    args: Namespace, records: list[Record], tags: Sequence[str], kept: Sequence[str], source: str
) -> Labels:
    if args.class_map:  # without one, the order of `tags` is ours, and no number can refer to it
        number_classes(records, tags, source, args.class_map)
    labels = Labels(records, tags, source)
    if len(kept) < len(tags):
        narrow(labels, kept, args.drop_untagged, source)
    return labels


def _read_both(
    args: Namespace, tags: Sequence[str] = ()
) -> tuple[list[Record], list[Record], tuple[str, str]]:
    """The training records, the validation records, and what messages call the two."""
    images, labels = args.imgs_train, args.label_train
    val_images, val_labels = args.imgs_val, args.label_val
    if args.demo:
        if val_images or val_labels:
            raise UserError("--imgs_val and --label_val need training data too: give --imgs_train")
        real_flags = "--imgs_train FOLDER [--label_train FILE] [--imgs_val FOLDER --label_val FILE]"
        folder = demo.demo_folder("tagged-digits-1", write_tagged_digits, real_flags)
        images, val_images = str(folder / "train"), str(folder / "val")
    source = labels or images
    listed = tags if args.class_map else ()
    records = _read(args, images, labels, "train", listed)
    train = [record for record in records if record.split in (None, "train")]
    val = [record for record in records if record.split == "val"]
    if not train:
        raise UserError(f"{source} has no training images")

    if val_images or val_labels:
        known = {str(tag) for record in train for tag in record.tags}
        val = _read(args, val_images, val_labels, "val", sorted({*known, *listed}))
        trained_on = {record.path for record in train}
        if both := [record.name for record in val if record.path in trained_on]:
            log.warn(f"{len(both)} validation images are training images too: {some(both)}")
    elif not val:
        folders = [images] if images else []
        folders += [os.path.dirname(labels)] if labels else []
        train, val = _hold_out(train, args.val_share, _hold_out_rule(args), folders)
        log.info(f"no validation set given: holding out {len(val)} training images (--val_share)")
    return train, val, (source, val_labels or val_images or f"the held-out part of {source}")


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
    args: Namespace, images: str | None, labels: str | None, role: str, known: Sequence[str] = ()
) -> list[Record]:
    """The records that have their files."""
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
        path_column=getattr(args, "path_column", None),  # a script may have data flags of its own
        tag_columns=getattr(args, "tag_column", None) or (),
        min_confidence=getattr(args, "min_confidence", None),
        for_other_file=for_other_file,
    )
    if role == "val" and any(record.split for record in records):
        split = "val" if any(record.split == "val" for record in records) else "test"
        records = [record for record in records if record.split == split]
        if not records:
            raise UserError(f"--label_val: {labels} has a split column, but no val or test rows")
    if missing := [record.name for record in records if record.path is None]:
        check_bad_share(missing, len(records), f"for {labels or images} are missing", args)
        log.warn(f"{len(missing)} files for {labels or images} are missing: {some(missing, 20)}")
    return [record for record in records if record.path and (record.tags or not args.drop_untagged)]


def _hold_out_rule(args: Namespace) -> str:
    """--hold_out_by, or else the rule of the checkpoint that is resumed or scored, or "path"."""
    if "hold_out_by" not in args:  # a script with data flags of its own cannot store a rule
        return "name"
    if args.hold_out_by:
        return args.hold_out_by
    source = getattr(args, "resume_from", None) or args.checkpoint
    saved = checkpoint.load(checkpoint.find(source), verify=False) if source else {}
    if "about" not in saved:  # a new run, or a published file
        return "path"
    return saved["args"].get("hold_out_by") or "name"  # version 0.1.0 stored no rule


def _hold_out(
    records: Sequence[Record], share: float, rule: str = "path", folders: Sequence[str] = ()
) -> tuple[list[Record], list[Record]]:
    """(training, validation), chosen by a hash of each image's file name.

    With the rule "path", a name that repeats gives way to the image's path, counted from the
    first of `folders` that holds all the images. So the split survives a move of the data.
    """
    paths = [record.path or "" for record in records]
    keys = [os.path.basename(path) for path in paths]
    counts = Counter(keys)
    names_repeat = len(counts) < len(keys)
    if names_repeat and rule == "path":
        # The images' common folder is the last resort, since it can change as the set grows.
        shared = os.path.commonpath([os.path.abspath(path) for path in paths])
        root = next((folder for folder in folders if Path(shared).is_relative_to(folder)), shared)
        for index, name in enumerate(keys):
            if counts[name] > 1:
                keys[index] = unicodedata.normalize("NFC", os.path.relpath(paths[index], root))

    draws = [int(digest([key]), 16) / 16**16 for key in keys]  # from 0 to 1
    limit = max(share, min(draws))  # at least one image
    train = [record for record, draw in zip(records, draws, strict=True) if draw > limit]
    val = [record for record, draw in zip(records, draws, strict=True) if draw <= limit]
    if not train:
        problem = f"--val_share {share} leaves none of the {len(records)} images to train on"
        hint = ". Their names repeat: try --hold_out_by path"
        raise UserError(problem + hint if names_repeat and rule == "name" else problem)
    return train, val
