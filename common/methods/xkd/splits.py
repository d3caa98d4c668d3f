"""A folder of videos as training and validation sets, with any classes."""

from argparse import Namespace
from pathlib import Path

import numpy as np

from common import log
from common.data import video
from common.data.files import digest
from common.data.video_index import Videos, index_videos
from common.errors import UserError, some


def read_splits(root: str | Path, args: Namespace) -> tuple[Videos, Videos]:
    """Training and validation videos: train/ and val/, or else `--val_share` is held out.

    With `--class_folders`, the first folder below a split names the class.
    """
    root = Path(root)
    train_root, val_root = _split_folders(root)
    train = index_videos(train_root, "--data_dir", args)
    if val_root:
        val = index_videos(val_root, "--data_dir", args)
    else:  # hold some out, by a hash of their paths
        count = max(2, round(args.val_share * len(train)))
        order = np.argsort([digest([path.relative_to(train_root)]) for path in train.paths])
        val = train.subset(np.sort(order[:count]))
        train = train.subset(np.sort(order[count:]))
        log.info(f"{root} has no val/ folder, so {len(val)} videos are held out (--val_share)")
    if len(train) < 1 or len(val) < 2:
        raise UserError(
            f"--data_dir: {root} gives {len(train)} training and {len(val)} validation videos, "
            "and the least is 1 and 2"
        )

    train_classes = _class_names(train, train_root)
    val_classes = _class_names(val, val_root or train_root)
    note = "no classes, so retrieval is by clip and there are no probes"
    if args.class_folders and len(set(train_classes)) > 1 and set(train_classes) & set(val_classes):
        names = sorted({*train_classes, *val_classes})
        labels = {name: label for label, name in enumerate(names)}
        train.records["label"] = [labels[name] for name in train_classes]
        val.records["label"] = [labels[name] for name in val_classes]
        note = f"{len(names)} classes, used only to evaluate"
    log.info(f"{len(train)} training and {len(val)} validation videos; {note}")
    return train, val


def _split_folders(root: Path) -> tuple[Path, Path | None]:
    """The folder of the training videos, and that of the validation videos if there is one."""
    folders = {path.name.lower(): path for path in sorted(root.glob("*")) if path.is_dir()}
    val_root = folders.get("val") or folders.get("valid") or folders.get("validation")
    if "train" not in folders:
        if val_root:
            name = val_root.name.lower()
            raise UserError(f"--data_dir: {root} has {name}/, so it needs train/ too")
        return root, None

    train_root = folders["train"]
    unread = [
        path.name
        for path in sorted(root.glob("[!.]*"))
        if path not in (train_root, val_root)
        and (path.is_dir() or path.suffix.lower() in video.VIDEO_SUFFIXES)
    ]
    if unread:  # "train" may be meant as a class, beside "car"
        log.warn(f"{root} has {train_root.name}/, so these are not read: {some(unread)}")
    return train_root, val_root


def _class_names(videos: Videos, root: Path) -> list[str]:
    """Each video's first folder below `root`. The list is empty if any lies in `root` itself."""
    paths = [path.relative_to(root).parts for path in videos.paths]
    in_folders = all(len(parts) > 1 for parts in paths)
    return [parts[0] for parts in paths] if in_folders else []
