"""Holding out a part of the training images, when there is no validation set."""

import os
import unicodedata
from argparse import Namespace
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from common import checkpoint
from common.data.files import digest
from common.data.label_files import Record
from common.errors import UserError


def hold_out_rule(args: Namespace, source: str | None) -> str:
    """--hold_out_by, or else the rule of the checkpoint `source`, or else "path"."""
    if "hold_out_by" not in args:  # a script with data flags of its own cannot store a rule
        return "name"
    if args.hold_out_by:
        return args.hold_out_by
    saved = checkpoint.load(checkpoint.find(source), verify=False) if source else {}
    if "about" not in saved:  # a new run, or a published file
        return "path"
    return saved["args"].get("hold_out_by") or "name"  # version 0.1.0 stored no rule


def hold_out(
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
        root = _data_root(paths, folders)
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


def _data_root(paths: Sequence[str], folders: Sequence[str]) -> str:
    """The images' common folder is the last resort, since it can change as the set grows."""
    shared = os.path.commonpath([os.path.abspath(path) for path in paths])
    return next((folder for folder in folders if Path(shared).is_relative_to(folder)), shared)
