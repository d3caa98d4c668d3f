"""A set of captioned videos, from its flags to each video's frames, captions and controls."""

import os
from argparse import Namespace
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from common import flags, log
from common.cli import Parser
from common.data import demo
from common.data.files import digest, list_files
from common.data.limits import NOTE_BYTES
from common.data.tables import read_lines
from common.data.video import VIDEO_SUFFIXES
from common.data.video_index import index_videos
from common.errors import UserError, some
from common.loader import check_bad_share
from common.methods.mmvid import demo as demo_captions
from common.methods.mmvid.caption_files import _NO_CAPTION, _read_caption_table
from common.methods.mmvid.controls import Control
from common.methods.mmvid.footage import _FRAME_SUFFIXES, Footage


def add_data_flags(parser: Parser) -> None:
    add = parser.group("data", modes=["train", "train_vae", "eval"])
    add("--image_text_folder", None, "videos, GIFs or folders of frames", type=flags.path)
    add("--captions", None, "CSV of path,caption; by default txt/ or sidecars", type=flags.path)
    add("--dataset_keys", None, "a file that lists the videos to keep", type=flags.path)
    add("--val_share", 0.05, "held out if there is no validation set", type=flags.share)
    add = parser.group("data", modes=["train", "train_vae"])
    add("--limit_train_batches", 1.0, "share of the training videos to use", type=flags.share)
    add("--random_resize_crop_lower_ratio", 1.0, "least area share of a crop", type=flags.share)
    add("--drop_sentence", False, "drop random sentences of a caption", type=flags.boolean)
    add("--caption_dropout", 0.0, "chance that the caption is 'null'", type=flags.share)
    add = parser.group("data", modes=["train", "train_vae", "eval"])
    add("--val_folder", None, "validation videos", type=flags.path)
    add("--val_captions", None, "and their CSV", type=flags.path)
    add("--frame_num", None, "frames a clip; by default --num_targets", type=flags.positive_int)
    add("--frame_step", 4, "a clip takes every such frame", type=flags.positive_int)
    add("--deterministic", False, "first caption, first frames", type=flags.boolean)
    add("--video_only", False, f"every caption is '{_NO_CAPTION}'", type=flags.boolean)
    add = parser.group("data")
    add("--image_size", 128, "side of the square frames", type=flags.positive_int)
    add("--num_targets", 8, "frames that the model makes", type=flags.positive_int)
    add = parser.group("machine", kind="machine", modes=["train", "train_vae", "eval"])
    add("--cache_dir", None, "for the index and the tokens; else in ~/.cache", type=flags.path)
    parser.ignore("--dataset", "one loader reads video files, GIFs and folders of frames")
    parser.ignore("--dataset_cache", "the index is kept in --cache_dir, and follows the files")


def resolve_data_flags(args: Namespace) -> None:
    args.frame_num = args.frame_num or args.num_targets
    if args.num_targets > args.frame_num:
        raise UserError(f"--num_targets {args.num_targets} exceeds --frame_num {args.frame_num}")
    if not args.random_resize_crop_lower_ratio or not args.limit_train_batches:
        raise UserError("--random_resize_crop_lower_ratio and --limit_train_batches cannot be 0")


@dataclass
class _Video:
    key: str
    path: Path
    length: int
    captions: list[str] = field(default_factory=list)
    controls: dict[str, "_Video"] = field(default_factory=dict)


class Captioned:
    """`footage[""]` holds the videos, and `footage[FOLDER]` their controls, in the same order."""

    def __init__(self, videos: Sequence[_Video], size: int) -> None:
        self.keys = [video.key for video in videos]
        self.captions = [video.captions for video in videos]
        self.footage = {}
        for folder in ["", *videos[0].controls]:
            items = [video.controls[folder] if folder else video for video in videos]
            self.footage[folder] = Footage([i.path for i in items], [i.length for i in items], size)
        families, topics = defaultdict(list), defaultdict(list)
        for index, video in enumerate(videos):
            families[_family(video.key)].append(index)
            topics[_topic(video.captions)].append(index)
        self._families, self.topics = families, list(topics.values())

    def __len__(self) -> int:
        return len(self.keys)

    def caption(self, index: int, rng: np.random.Generator, args: Namespace, training: bool) -> str:
        lines = self.captions[index]
        caption = lines[0 if args.deterministic else rng.integers(len(lines))]
        if training and args.drop_sentence:
            parts = caption.split(". ")
            dropped = rng.permutation(len(parts))[: rng.integers(len(parts))]
            caption = ". ".join(part for number, part in enumerate(parts) if number not in dropped)
        return "null" if training and rng.random() < args.caption_dropout else caption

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
        return {f"{name} videos": len(self), f"{name} fingerprint": fingerprint}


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
        return Captioned(_read(args, folder, table, "--val_folder", need_captions), args.image_size)
    if args.demo and args.preset != "tiny":
        raise UserError("--mode eval needs --val_folder or --val_captions")
    if {"image_text_folder", "captions"} & args.given:
        log.warn("only the held-out part is scored. To score a whole set, give --val_folder.")
    return Captioned(_read_both(args, need_captions)[1], args.image_size)


def _read_both(args: Namespace, need_captions: bool) -> tuple[list[_Video], list[_Video]]:
    folder, val_folder, flag = args.image_text_folder, args.val_folder, "--image_text_folder"
    if args.demo:
        real_flags = f"{flag} FOLDER [--captions FILE.csv] [--val_folder FOLDER]"
        root = demo.demo_folder("moving-digits-1", demo_captions._write_moving_digits, real_flags)
        folder, val_folder = root / "train", root / "val"
    train = _read(args, folder, args.captions, flag, need_captions, args.dataset_keys)
    if val_folder or args.val_captions:
        val = _read(args, val_folder, args.val_captions, "--val_folder", need_captions)
        held_out = {video.path for video in val}
        if both := [video.key for video in train if video.path in held_out]:
            log.warn(f"{len(both)} validation videos are left out of training: {some(both)}")
        train = [video for video in train if video.path not in held_out]
    else:
        val, train = _draw(train, round(args.val_share * len(train)), "val")
        log.info(f"no validation set given: holding out {len(val)} videos (--val_share)")
    if not train:
        raise UserError(f"{flag}: no video is left for training, beside the {len(val)} held out")
    return train, val


def _draw(videos: list[_Video], count: int, salt: object) -> tuple[list[_Video], list[_Video]]:
    """`count` videos, but at least one, and the rest. Their keys alone decide."""
    order = np.argsort([digest([salt, video.key]) for video in videos], kind="stable")
    first, rest = np.split(order, [max(1, count)])
    return [videos[i] for i in sorted(first)], [videos[i] for i in sorted(rest)]


def _read(
    args: Namespace,
    folder: str | Path | None,
    table: str | None,
    flag: str,
    need_captions: bool,
    keys_file: str | None = None,
) -> list[_Video]:
    """The usable videos. The others are named and counted."""
    root = Path(folder) if folder else Path(str(table)).parent
    if table and not os.path.isfile(table):
        raise UserError(f"{table}: no such table of captions")
    top = root / "video" if (root / "video").is_dir() else root
    folders = sorted({Control(source).folder for source in args.controls} - {""})
    videos = _scan(top, flag, args)
    videos = [v for v in videos if not any(v.path.is_relative_to(root / f) for f in folders)]
    if keys_file:
        wanted = set(read_lines(keys_file))
        if absent := sorted(wanted - {video.key for video in videos}):
            log.warn(f"{len(absent)} keys in {keys_file} have no video: {some(absent)}")
        videos = [video for video in videos if video.key in wanted]
    _add_captions(videos, root, top, table)
    if args.video_only or not (need_captions or table or any(v.captions for v in videos)):
        for video in [video for video in videos if video.captions or not table]:
            video.captions = [_NO_CAPTION]
    for name in folders:
        found = {item.key: item for item in _scan(root / name, "--controls", args, stills=True)}
        for video in videos:
            video.controls |= {name: found[video.key]} if video.key in found else {}

    needed = (args.frame_num - 1) * args.frame_step + 1
    usable, left_out = [], defaultdict(list)
    for video in videos:
        if not video.captions:
            where = table or "txt/KEY.txt, KEY.txt beside the video, or --captions FILE"
            left_out[f"have no caption (in {where})"].append(video.key)
        elif video.length < needed:
            left_out[f"have under {needed} frames (--frame_num, --frame_step)"].append(video.key)
        elif missing := [name for name in folders if name not in video.controls]:
            left_out[f"have no control in {root / missing[0]}"].append(video.key)
        else:
            usable.append(video)
    reasons = [f"{len(keys)} {why}: {some(keys, 20)}" for why, keys in left_out.items()]
    if not usable:
        raise UserError("; ".join([f"{flag}: no video in {top} can be used", *reasons]))
    for reason in reasons:
        log.warn(f"of {len(videos)} videos in {top}, {reason}")
    return usable


def _scan(top: Path, flag: str, args: Namespace, stills: bool = False) -> list[_Video]:
    """Video files, and folders of frames. With `stills`, every image also counts on its own."""
    if top.is_file():
        raise UserError(f"{flag}: {top} is a file, not a folder")
    files = list_files(top, VIDEO_SUFFIXES | _FRAME_SUFFIXES, flag)
    images = [file for file in files if file.suffix.lower() in _FRAME_SUFFIXES]
    with_videos = {file.parent for file in files if file.suffix.lower() in VIDEO_SUFFIXES}
    singles = [(image, 1) for image in images if stills]
    if with_videos:
        index = index_videos(top, flag, args, need_sound=False)
        clips = [file for file in files if file.suffix.lower() in VIDEO_SUFFIXES]
        bad = sorted(map(str, set(clips) - set(index.paths)))
        check_bad_share(bad, len(clips), "cannot be read", args)
        singles += zip(index.paths, index.records["frames"].tolist(), strict=True)
    if not (stills or with_videos) and {image.parent for image in images} == {top}:
        raise UserError(f"{flag}: {top} holds images, not videos. Give each clip a subfolder.")
    found = [_Video(p.relative_to(top).with_suffix("").as_posix(), p, n) for p, n in singles]
    for folder, count in Counter(image.parent for image in images).items():
        if folder not in with_videos:  # or else they are thumbnails
            found.append(_Video(folder.relative_to(top).as_posix(), folder, count))
    return found


def _add_captions(videos: list[_Video], root: Path, top: Path, table: str | None) -> None:
    if table:
        captions, unknown = _read_caption_table(
            table, [video.path for video in videos], [top, root]
        )
        if unknown:
            log.warn(f"{len(unknown)} rows of {table} name no video in {top}: {some(unknown)}")
    else:
        captions = []
        for video in videos:
            files = [
                Path(f"{stem}.txt")
                for stem in (root / "txt" / video.key, top / video.key, video.path)
            ]
            found = next((file for file in files if file.is_file()), None)
            captions.append(read_lines(found, NOTE_BYTES) if found else [])
    for video, lines in zip(videos, captions, strict=True):
        video.captions = lines
