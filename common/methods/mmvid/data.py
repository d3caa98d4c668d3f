"""The training, validation and test sets of captioned videos, and their flags."""

import re
from argparse import Namespace
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from common import flags, log
from common.cli import Parser, note_idle
from common.data import images, splits
from common.data import video as video_files
from common.data.fingerprints import digest
from common.errors import UserError
from common.methods.mmvid.caption_files import NO_CAPTION, Placement
from common.methods.mmvid.controls import MAIN
from common.methods.mmvid.demo import demo_set
from common.methods.mmvid.footage import Footage
from common.methods.mmvid.layouts import Video, read_videos
from common.methods.mmvid.text import EMPTY_PROMPT
from common.methods.mmvid.vqgan import foreign_classes

_SOURCE = re.compile(r"[^/#]*#[^/#]*(?=#)")  # the published keys are PERSON#VIDEO#START#END


def add_data_flags(parser: Parser) -> None:
    add = parser.group("data", modes=["train", "train_vae", "eval"])
    add("--image_text_folder", None, "videos, GIFs or folders of frames", type=flags.path)
    add("--captions", None, "a CSV or JSON table; else txt/ or sidecars", type=flags.path)
    add("--dataset_keys", None, "a file that lists the videos to keep", type=flags.path)
    add("--val_share", 0.05, "share to hold out if there is no validation set", type=flags.share)
    add("--val_folder", None, "validation videos", type=flags.path)
    add("--val_captions", None, "a table of the validation videos' captions", type=flags.path)
    add("--frame_pattern", None, "the images in a folder that are frames, such as 'img_*'")
    add("--frame_num", None, "frames a clip; by default --num_targets", type=flags.positive_int)
    add("--deterministic", False, "always take the first caption and frames", type=flags.boolean)
    add("--video_only", False, f"every caption is '{NO_CAPTION}'", type=flags.boolean)
    splits.add_flags(parser)
    add = parser.group("data", modes=["train", "train_vae"])
    add("--limit_train_batches", 1.0, "share of the training videos to use", type=flags.share)
    add("--random_resize_crop_lower_ratio", 1.0, "least area share of a crop", type=flags.share)
    add("--drop_sentence", False, "drop random sentences of a caption", type=flags.boolean)
    dropout = f"chance that the caption is '{EMPTY_PROMPT}', which --guidance needs"
    add("--caption_dropout", 0.0, dropout, type=flags.share)
    add = parser.group("data", modes=["train", "train_vae", "eval", "predict"])
    add("--frame_step", 4, "step between a clip's frames in its video", type=flags.positive_int)
    add("--path_column", None, "a table's column of videos, or in --input of control images")
    add("--caption_column", None, "a table's column of captions or prompts: its title or number")
    add = parser.group("data")
    add("--image_size", 128, "side of the square frames", type=flags.positive_int)
    add("--num_targets", 8, "frames that the model makes", type=flags.positive_int)
    add = parser.group("machine", kind="machine", modes=["train", "train_vae", "eval"])
    add("--cache_dir", None, "where to cache the index and tokens; else ~/.cache", type=flags.path)
    parser.ignore("--dataset", "one loader reads video files, GIFs and folders of frames")
    parser.ignore("--dataset_cache", "the index is kept in --cache_dir, and follows the files")


def resolve_data_flags(args: Namespace) -> None:
    if args.mode != "predict" and not (args.captions or args.val_captions):
        note_idle(args, "path_column caption_column", "without --captions or --val_captions")
    args.frame_num = args.frame_num or args.num_targets
    if args.num_targets > args.frame_num:
        raise UserError(f"--num_targets {args.num_targets} exceeds --frame_num {args.frame_num}")
    if not args.random_resize_crop_lower_ratio or not args.limit_train_batches:
        raise UserError("--random_resize_crop_lower_ratio and --limit_train_batches cannot be 0")


class Captioned:
    """`main_footage` holds the videos, and `footage[FOLDER]` their controls in the same order."""

    def __init__(self, videos: Sequence[Video], size: int) -> None:
        self.keys = [video.key for video in videos]
        self.captions = [video.captions for video in videos]
        self.main_footage = _footage(videos, size)
        self.footage = {MAIN: self.main_footage}
        for folder in videos[0].controls:
            self.footage[folder] = _footage([video.controls[folder] for video in videos], size)
        self._families = defaultdict(list)
        topics = defaultdict(list)
        for index, video in enumerate(videos):
            self._families[_family(video.key)].append(index)
            topics[_topic(video.captions)].append(index)
        self.topics = list(topics.values())  # groups of videos that have the same first caption

    def __len__(self) -> int:
        return len(self.keys)

    def caption(self, index: int, rng: np.random.Generator, args: Namespace, training: bool) -> str:
        lines = self.captions[index]
        caption = lines[0 if args.deterministic else rng.integers(len(lines))]
        if training and args.drop_sentence:
            parts = caption.split(". ")
            dropped = rng.permutation(len(parts))[: rng.integers(len(parts))]
            caption = ". ".join(part for number, part in enumerate(parts) if number not in dropped)
        return EMPTY_PROMPT if training and rng.random() < args.caption_dropout else caption

    def sibling(self, index: int, rng: np.random.Generator) -> int:
        """Any video whose key starts with the same two #-separated fields, this one included."""
        return int(rng.choice(self._families[_family(self.keys[index])]))

    def unlike(self, index: int, rng: np.random.Generator) -> int:
        """A video with another first caption. Each such caption is equally likely."""
        while True:
            members = self.topics[rng.integers(len(self.topics))]
            if _topic(self.captions[members[0]]) != _topic(self.captions[index]):
                return members[rng.integers(len(members))]

    def describe(self, name: str) -> dict[str, Any]:
        """For `Run(data=...)`."""
        lengths = [footage.lengths for footage in self.footage.values()]
        fingerprint = digest([*self.keys, *self.captions, *lengths])
        contents = digest(footage.hashes for footage in self.footage.values())
        return {
            f"{name} videos": len(self),
            f"{name} fingerprint": fingerprint,
            f"{name} video contents": contents,
        }


def _footage(videos: Sequence[Video], size: int) -> Footage:
    paths = [video.path for video in videos]
    lengths = [video.length for video in videos]
    listings = [video.listing for video in videos]
    return Footage(paths, lengths, size, listings, [video.hash for video in videos])


def _family(key: str) -> tuple[str, ...]:
    return tuple(key.split("#")[:2])


def _topic(captions: list[str]) -> str:
    return captions[0].lower().replace(",", "")


class Sets(NamedTuple):
    train: Captioned
    val: Captioned
    test: Captioned | None
    seen: dict[str, Any]  # for `Run(seen=...)`

    def describe(self) -> dict[str, Any]:
        """For `Run(data=...)`."""
        description = self.train.describe("training") | self.val.describe("validation")
        return description | (self.test.describe("test") if self.test else {})


def read_training_data(args: Namespace, need_captions: bool = True) -> Sets:
    """The sets of a new run, or of `args.resume_from`. All ranks call this."""
    if args.demo and (args.val_folder or args.val_captions):
        raise UserError("--val_folder and --val_captions need --image_text_folder too")
    videos, split = _read_and_split(args, need_captions)
    if args.limit_train_batches < 1:
        drawn = sorted(split.train, key=lambda index: digest([args.seed, videos[index].key]))
        split.train = np.sort(drawn[: max(1, round(args.limit_train_batches * len(drawn)))])
    tested = f", and {len(split.test)} for the test" if len(split.test) else ""
    log.info(f"{len(split.train)} training and {len(split.val)} validation videos{tested}")
    train, val = _subset(videos, split.train, args), _subset(videos, split.val, args)
    test = _subset(videos, split.test, args) if tested else None
    return Sets(train, val, test, split.seen())


def read_validation_data(args: Namespace, need_captions: bool = True) -> Captioned:
    """The set that the command line names, or else the one that the run was validated on."""
    folder, table = args.val_folder, args.val_captions
    if "val_folder" in args.given and "val_captions" not in args.given:
        table = None
    elif "val_captions" in args.given and "val_folder" not in args.given:
        folder = None
    if folder or table:
        videos, files = _read(args, folder, table, "--val_folder", need_captions)
        return _subset(videos, splits.unseen(files, args), args)
    if args.demo and args.preset not in ("tiny", "demo"):
        raise UserError("--mode eval needs --val_folder or --val_captions")
    if {"image_text_folder", "captions"} & args.given:
        log.warn("only the held-out part is scored. To score a whole set, give --val_folder.")
    videos, split = _read_and_split(args, need_captions)
    return _subset(videos, split.val, args)


def _subset(videos: list[Video], indices: np.ndarray, args: Namespace) -> Captioned:
    return Captioned([videos[index] for index in indices], args.image_size)


def _read_and_split(args: Namespace, need_captions: bool) -> tuple[list[Video], splits.Split]:
    """Captions are the labels, so the stage that needs none is pretraining."""
    folder, val_folder = args.image_text_folder, args.val_folder
    flag = "--image_text_folder"
    if args.demo:
        root = demo_set(args, f"{flag} FOLDER [--captions FILE.csv] [--val_folder FOLDER]")
        folder, val_folder = root / "train", root / "val"
    videos, files = _read(args, folder, args.captions, flag, need_captions, args.dataset_keys)
    named = None
    if val_folder or args.val_captions:
        more, named = _read(args, val_folder, args.val_captions, "--val_folder", need_captions)
        videos += more
    by_path = {video.path: video for video in videos}

    def thumbnail(path: Path) -> np.ndarray:
        video = by_path[path]
        return images.thumbnail(video.files()[0]) if video.listing else video_files.thumbnail(path)

    parents = []
    if args.mode == "train" and not args.resume_from:
        starts = filter(None, [args.dalle_path, args.vae_path, args.cvae_path])
        parents = [path for path in starts if not foreign_classes(path)]
    return videos, splits.split(
        files, args, args.val_share, thumbnail, named, with_labels=need_captions, parents=parents
    )


def _read(
    args: Namespace,
    folder: str | Path | None,
    table: str | None,
    flag: str,
    need_captions: bool,
    keys_file: str | None = None,
) -> tuple[list[Video], splits.Files]:
    root = Path(folder) if folder else Path(str(table)).parent
    videos = read_videos(args, root, table, flag, need_captions, keys_file)
    listed, groups = [], []
    for video in videos:
        side, group = video.placement or Placement()
        source = None if args.group_by else _SOURCE.search(video.key)
        listed.append(side)
        groups.append(group or (source[0] if source else None))
    paths, keys = [video.path for video in videos], [video.key for video in videos]
    hashes = np.array([video.hash for video in videos], np.uint64)
    return videos, splits.Files(paths, root, args, listed, groups, keys, hashes)
