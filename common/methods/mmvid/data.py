"""The training and validation sets of captioned videos, and their flags."""

from argparse import Namespace
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np

from common import flags, log
from common.cli import Parser, note_idle
from common.data.fingerprints import digest
from common.errors import UserError, refuse_if, some
from common.methods.mmvid.caption_files import NO_CAPTION
from common.methods.mmvid.controls import MAIN
from common.methods.mmvid.demo import demo_set
from common.methods.mmvid.footage import Footage
from common.methods.mmvid.layouts import Video, read_videos
from common.methods.mmvid.text import EMPTY_PROMPT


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
        contents = digest(footage.fingerprint for footage in self.footage.values())
        return {
            f"{name} videos": len(self),
            f"{name} fingerprint": fingerprint,
            f"{name} file contents": contents,
        }


def _footage(videos: Sequence[Video], size: int) -> Footage:
    paths = [video.path for video in videos]
    lengths = [video.length for video in videos]
    listings = [video.listing for video in videos]
    return Footage(paths, lengths, size, videos[0].frame_pattern, listings)


def _family(key: str) -> tuple[str, ...]:
    return tuple(key.split("#")[:2])


def _topic(captions: list[str]) -> str:
    return captions[0].lower().replace(",", "")


def read_training_data(args: Namespace, need_captions: bool = True) -> tuple[Captioned, Captioned]:
    """Training and validation videos. All ranks call this."""
    if args.demo and (args.val_folder or args.val_captions):
        raise UserError("--val_folder and --val_captions need --image_text_folder too")
    train, val = _read_both(args, need_captions)
    if args.limit_train_batches < 1:
        train, _ = _draw(train, round(args.limit_train_batches * len(train)), args.seed)
    log.info(f"{len(train)} training and {len(val)} validation videos")
    return Captioned(train, args.image_size), Captioned(val, args.image_size)


def read_validation_data(args: Namespace, need_captions: bool = True) -> Captioned:
    """The set that the command line names, or else the one that the run was validated on."""
    folder, table = args.val_folder, args.val_captions
    if "val_folder" in args.given and "val_captions" not in args.given:
        table = None
    elif "val_captions" in args.given and "val_folder" not in args.given:
        folder = None
    if folder or table:
        videos = read_videos(args, folder, table, "--val_folder", need_captions)
        return Captioned(videos, args.image_size)
    if args.demo and args.preset not in ("tiny", "demo"):
        raise UserError("--mode eval needs --val_folder or --val_captions")
    if {"image_text_folder", "captions"} & args.given:
        log.warn("only the held-out part is scored. To score a whole set, give --val_folder.")
    return Captioned(_read_both(args, need_captions)[1], args.image_size)


def _read_both(args: Namespace, need_captions: bool) -> tuple[list[Video], list[Video]]:
    folder, val_folder = args.image_text_folder, args.val_folder
    flag = "--image_text_folder"
    if args.demo:
        real_flags = f"{flag} FOLDER [--captions FILE.csv] [--val_folder FOLDER]"
        root = demo_set(args, real_flags)
        folder, val_folder = root / "train", root / "val"
    train = read_videos(args, folder, args.captions, flag, need_captions, args.dataset_keys)
    if val_folder or args.val_captions:
        val = read_videos(args, val_folder, args.val_captions, "--val_folder", need_captions)
        held_out = {video.path for video in val}
        if both := [video.key for video in train if video.path in held_out]:
            log.warn(f"{len(both)} validation videos are left out of training: {some(both)}")
        train = [video for video in train if video.path not in held_out]
    else:
        val, train = _draw(train, round(args.val_share * len(train)), "val")
        log.info(f"no validation set given: holding out {len(val)} videos (--val_share)")
    refuse_if(not train, f"{flag}: no video is left for training, beside the {len(val)} held out")
    return train, val


def _draw(videos: list[Video], count: int, salt: object) -> tuple[list[Video], list[Video]]:
    """`count` videos, but at least one, and the rest. The draw depends only on their keys."""
    order = np.argsort([digest([salt, video.key]) for video in videos], kind="stable")
    first, rest = np.split(order, [max(1, count)])
    return [videos[i] for i in sorted(first)], [videos[i] for i in sorted(rest)]
