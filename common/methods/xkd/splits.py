"""A folder of videos as training and validation sets, with any classes."""

from argparse import Namespace
from pathlib import Path

import numpy as np

from common import log
from common.data import video
from common.data.files import list_files
from common.data.fingerprints import digest
from common.data.split_folders import split_of
from common.data.video_index import Videos, index_videos
from common.errors import UserError, some


def read_splits(root: str | Path, args: Namespace) -> tuple[Videos, Videos]:
    """Training and validation videos: train/ and val/, or else `--val_share` is held out.

    With `--class_folders`, the first folder below a split names the class.
    """
    root = Path(root)
    train_root, val_root = split_folders(root)
    train = index_videos(list_files(train_root, video.VIDEO_SUFFIXES, "--data_dir"), args)
    if val_root:
        val = index_videos(list_files(val_root, video.VIDEO_SUFFIXES, "--data_dir"), args)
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

    train_folders = _folders(train, train_root)
    val_folders = _folders(val, val_root or train_root)
    warn_of_inner_splits(train_folders if val_root else train_folders + val_folders, train_root)

    train_classes = [folders[0] for folders in train_folders if folders]
    val_classes = [folders[0] for folders in val_folders if folders]
    loose = len(train) + len(val) - len(train_classes) - len(val_classes)
    if not args.class_folders:
        reason = "--class_folders is false"
    elif len(set(train_classes)) < 2:
        reason = "the training videos are in fewer than two subfolders"
    elif loose:
        reason = f"{loose} videos are in no class folder"
    elif set(train_classes).isdisjoint(val_classes):
        reason = "no validation folder has the name of a training folder"
    else:
        reason = None

    if reason:
        note = f"no classes, so retrieval is by clip and there are no probes ({reason})"
    else:
        names = sorted({*train_classes, *val_classes})
        labels = {name: label for label, name in enumerate(names)}
        train.records["label"] = [labels[name] for name in train_classes]
        val.records["label"] = [labels[name] for name in val_classes]
        note = f"{len(names)} classes, used only to evaluate: {some(names)}"
        unseen = sorted(set(val_classes) - set(train_classes))
        if val_root and unseen:
            log.warn(
                f"{val_root} has classes that {train_root.name}/ lacks, and that the probes "
                f"therefore miss: {some(unseen)}. Rename them, or give --class_folders false."
            )
    log.info(f"{len(train)} training and {len(val)} validation videos; {note}")
    return train, val


def split_folders(root: Path) -> tuple[Path, Path | None]:
    """The folder of the training videos, and that of the validation videos if there is one."""
    folders = {path.name.lower(): path for path in sorted(root.glob("*")) if path.is_dir()}
    # Runs with an eval/ or dev/ hold out a share of train/, and must resume on the same videos.
    val_root = folders.get("val") or folders.get("valid") or folders.get("validation")
    train_root = folders.get("train")
    if val_root and not train_root:  # without val/, "training" may be a class
        train_root = folders.get("training")
    if not train_root:
        if val_root:
            raise UserError(f"--data_dir: {root} has {val_root.name}/, so it needs train/ too")
        return root, None

    unread = [
        path.name
        for path in sorted(root.glob("[!.]*"))
        if path not in (train_root, val_root)
        and (path.is_dir() or path.suffix.lower() in video.VIDEO_SUFFIXES)
    ]
    if unread:  # "train" may be meant as a class, beside "car"
        log.warn(f"{root} has {train_root.name}/, so these are not read: {some(unread)}")
    return train_root, val_root


def _folders(videos: Videos, root: Path) -> list[tuple[str, ...]]:
    """For each video, the names of the folders from `root` down to it."""
    return [path.relative_to(root).parts[:-1] for path in videos.paths]


def warn_of_inner_splits(folders: list[tuple[str, ...]], root: Path) -> None:
    """Name the folders below `root` that look held out, such as cat/val/ or val_256/."""
    every = {Path(*names[: depth + 1]) for names in set(folders) for depth in range(len(names))}
    have_train = {folder.parent for folder in every if "train" in folder.name.lower()}
    held_out = []
    for folder in sorted(every):
        # Within a longer name the word may belong to a class, as in "test drive".
        if split_of(folder.name, anywhere=folder.parent in have_train) in ("val", "test"):
            held_out.append(str(folder))
    if held_out:
        log.warn(
            f"these folders in {root} look held out, but are trained on: {some(held_out)}. "
            "To keep splits apart, give a --data_dir that holds them as train/ and val/."
        )
