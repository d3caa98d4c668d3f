"""A folder of videos as the sets of pretraining, and what fine-tuning shares of that."""

import os
from argparse import Namespace
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from common import log
from common.data import split_folders, splits, video
from common.data.files import list_files
from common.data.video_index import Videos, index_videos
from common.errors import refuse_if, some
from common.loader import check_bad_share
from common.methods.xkd.model import settings_file


def read_splits(root: str | Path, args: Namespace) -> tuple[Videos, Videos, Videos, splits.Split]:
    """The training, validation and test videos, and the split that gave them."""
    refuse_if(os.path.isfile(root), f"--data_dir: {root} is a file, not a folder")
    paths = list_files(root, video.VIDEO_SUFFIXES, "--data_dir")
    videos = index_videos(paths, args)
    usable = set(videos.paths)
    names = [path.relative_to(root).as_posix() for path in paths]
    check_each_side(names, [None] * len(paths), [path in usable for path in paths], args)

    files = splits.Files(list(videos.paths), root, args, hashes=videos.hashes)
    split = splits.split(
        files,
        args,
        args.val_share,
        video.thumbnail,
        classes=files.classes if args.class_folders else None,
        least=2,
        with_labels=False,
        parents=parents(args),
    )
    refuse_if(len(split.val) < 2, f"--data_dir: {root} gives one video to score, and needs two")
    sides = split.train, split.val, split.test
    train, val, test = (videos.subset(side) for side in sides)
    classes = [[files.classes[index] for index in side] for side in sides]

    if reason := _why_no_classes(classes[0], classes[1], args):
        note = f"no classes, so retrieval is by clip and there are no probes ({reason})"
    else:
        known = sorted({name for side in classes for name in side} - {""})
        labels = {name: label for label, name in enumerate(known)}
        for each, side in zip((train, val, test), classes, strict=True):
            if all(side):  # test/ often has no class folders
                each.records["label"] = [labels[name] for name in side]
        note = f"{len(known)} classes, used only to evaluate: {some(known)}"
        if unseen := sorted(set(known) - set(classes[0])):
            log.warn(
                f"these classes have no training video, so the probes miss them: {some(unseen)}. "
                "Rename them, or give --class_folders false."
            )
    log.info(f"{len(train)} training and {len(val)} validation videos; {note}")
    return train, val, test, split


def _why_no_classes(train: list[str], val: list[str], args: Namespace) -> str | None:
    if not args.class_folders:
        return "--class_folders is false"
    if len(set(train) - {""}) < 2:
        return "the training videos are in fewer than two subfolders"
    if loose := (train + val).count(""):
        return f"{loose} videos are in no class folder"
    if set(train).isdisjoint(val):
        return "no validation folder has the name of a training folder"
    return None


def check_each_side(
    names: Sequence[str], listed: Sequence[str | None], are_usable: Sequence[bool], args: Namespace
) -> None:
    """--max_bad_share holds for each side, or a small val/ could lose most of its files."""
    sides = [own or side for own, side in zip(listed, split_folders.read(names)[0], strict=True)]
    bad = defaultdict(list)
    for name, side, is_usable in zip(names, sides, are_usable, strict=True):
        if not is_usable:
            bad[side].append(name)
    for side, lost in bad.items():
        if side != "test" or len(lost) < sides.count(side):  # a run can do without any test set
            problem = f"of the {side} set are missing from --data_dir, or cannot be used"
            check_bad_share(lost, sides.count(side), problem, args)


def parents(args: Namespace) -> list[str | None]:
    """The models that a new run starts from."""
    return [args.image_vit, *map(settings_file, args.init)]
