"""A folder of videos as training and validation sets, with any classes."""

from argparse import Namespace
from pathlib import Path

import numpy as np

from common import log
from common.data import video
from common.data.files import digest
from common.data.video_index import Videos, index_videos
from common.errors import UserError, some


def _read_splits(root: str | Path, args: Namespace) -> tuple[Videos, Videos]:
    """Training and validation videos: train/ and val/, or else `--val_share` is held out.

    With `--class_folders`, the first folder below a split names the class.
    """
    root = Path(root)
    folders = {path.name.lower(): path for path in sorted(root.glob("*")) if path.is_dir()}
    val_names = [name for name in ("val", "valid", "validation") if name in folders]
    if val_names and "train" not in folders:
        raise UserError(f"--data_dir: {root} has {val_names[0]}/, so it needs train/ too")
    train_root = folders.get("train", root)
    val_root = folders[val_names[0]] if val_names else train_root
    unread = [
        path.name
        for path in sorted(set(root.glob("[!.]*")) - {train_root, val_root})
        if path.is_dir() or path.suffix.lower() in video.VIDEO_SUFFIXES
    ]
    if unread and train_root != root:  # "train" may be meant as a class, beside "car"
        log.warn(f"{root} has {train_root.name}/, so these are not read: {some(unread)}")
    train = index_videos(train_root, "--data_dir", args)
    if val_names:
        val = index_videos(val_root, "--data_dir", args)
    else:
        count = max(2, round(args.val_share * len(train)))
        order = np.argsort([digest([path.relative_to(train_root)]) for path in train.paths])
        train, val = train.subset(np.sort(order[count:])), train.subset(np.sort(order[:count]))
        log.info(f"{root} has no val/ folder, so {len(val)} videos are held out (--val_share)")
    if len(train) < 1 or len(val) < 2:
        raise UserError(
            f"--data_dir: {root} gives {len(train)} training and {len(val)} validation videos, "
            "and the least is 1 and 2"
        )

    parts = [
        [path.relative_to(top).parts for path in split.paths]
        for split, top in ((train, train_root), (val, val_root))
    ]
    train_classes, val_classes = ({names[0] for names in split} for split in parts)
    in_folders = all(len(names) > 1 for split in parts for names in split)
    note = "no classes, so retrieval is by clip and there are no probes"
    if args.class_folders and in_folders and len(train_classes) > 1 and train_classes & val_classes:
        classes = {name: i for i, name in enumerate(sorted(train_classes | val_classes))}
        for split, files in zip((train, val), parts, strict=True):
            split.records["label"] = [classes[names[0]] for names in files]
        note = f"{len(classes)} classes, used only to evaluate"
    log.info(f"{len(train)} training and {len(val)} validation videos; {note}")
    return train, val
