"""The training, validation and test sets: videos, each with its captions and control images."""

import math
import os
import re
from argparse import Namespace
from collections import defaultdict
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from common import checkpoint, distributed, loader, log, report, upgrade
from common.data import fingerprints, images, label_files, locate, splits, tables
from common.data import video as video_files
from common.data.demo import demo_folder
from common.data.files import walk
from common.data.fingerprints import digest
from common.errors import UserError, refuse_if, some
from common.methods.mmvid import demo, vqgan
from common.methods.mmvid.footage import Footage, Video, scan, white_of
from common.methods.mmvid.text import EMPTY_PROMPT, NO_CAPTION

Rng = np.random.Generator
MAIN = ""  # in place of a folder of controls: the videos themselves
VC_MODES = ["face_8x8", "face2_8x8", "face3_8x8", "mask_8x8", "mask2_8x8", "shape_4x4"]
TEXT_TITLE = r"(caption|text|prompt|description|sentence|transcript)s?\d*"
_VAL_FLAG = "--val_folder"
_PATH_TITLES = [r"path|(video|file|clip|gif)(path|name|id|key)?", "folder|key"]
_SOURCE = re.compile(r"[^/#]*#[^/#]*(?=#)")  # the published keys are PERSON#VIDEO#START#END


class Control:
    """`clip:N` is the clip's own frame N. `frame` or FOLDER is any frame of the video or of
    FOLDER/KEY; after `sibling:` it comes from a related video, and after `either:` half the time.
    """

    def __init__(self, source: str) -> None:
        match = re.fullmatch(r"clip:(\d+)|(?:(sibling|either):)?([^:]+)", source)
        if not match:
            raise UserError(f"--controls: expected frame, clip:N or a sub-folder, not {source!r}")
        self.position = int(match[1]) if match[1] else None
        self.sibling_chance = {"sibling": 1.0, "either": 0.5, None: 0.0}[match[2]]
        self.folder = MAIN if match[3] in (None, "frame") else match[3]


def random_cells(grid: int, low: float, high: float, rng: Rng) -> np.ndarray:
    """True inside a box of `low` to `high` of the grid's area. Ten failed tries give no box."""
    box = np.zeros((grid, grid), bool)
    for _ in range(10):
        area = grid**2 * rng.uniform(low, high)
        ratio = 2 ** rng.uniform(-1, 1)
        height, width = round(math.sqrt(area * ratio)), round(math.sqrt(area / ratio))
        if height < grid and width < grid:
            top, left = rng.integers(grid - height + 1), rng.integers(grid - width + 1)
            box[top : top + height, left : left + width] = True
            break
    return box


def visible_cells(grid: int, args: Namespace, rng: Rng, training: bool) -> np.ndarray:
    """The cells [V * n] of the control images that the model gets to see."""
    visible = np.ones((len(args.controls), grid, grid), bool)
    if training and not args.fullvc and rng.random() < args.dropout_vc:
        visible[:] = False
    if args.rand_visual and args.ar:
        visible &= ~random_cells(grid, 0.4, 0.8, rng)
    elif args.rand_visual and not training:
        visible[:, grid // 2 :] = False
    elif args.rand_visual and rng.random() < 0.95:
        visible &= ~random_cells(grid, 0.55, 0.85, rng)

    kept = np.zeros_like(visible) if args.vc_mode else visible
    if args.vc_mode == "face_8x8":
        mouth = args.face_mode == "mouth" if args.face_mode else rng.random() < 0.5
        kept[np.s_[:, 5:7, 2:6] if mouth else np.s_[:, 2:5, 1:7]] = True
    elif args.vc_mode in ("face2_8x8", "face3_8x8"):
        kept[0] = kept[1:, 2:6, 2:6] = True
    elif args.vc_mode in ("mask_8x8", "mask2_8x8"):
        margin = rng.choice([0, 0, 2, 1]) if training else 1
        kept[:, margin : 8 - margin, margin : 8 - margin] = True
    elif args.vc_mode == "shape_4x4":
        kept[:] = True
        kept[:, 1:3, 1:3] = False
    return (visible & kept).flatten()


class Captioned:
    """`main_footage` holds the videos, and `footage[FOLDER]` their controls in the same order."""

    def __init__(self, videos: list[Video], size: int, white: images.Levels) -> None:
        self.keys = [video.key for video in videos]
        self.captions = [video.captions for video in videos]
        self.main_footage = Footage(videos, size, white)
        self.footage = {MAIN: self.main_footage}
        for folder in videos[0].controls if videos else []:
            self.footage[folder] = Footage([each.controls[folder] for each in videos], size, white)
        families, topics = defaultdict(list), defaultdict(list)
        sources = [tuple(key.split("#")[:2]) for key in self.keys]
        for index, video in enumerate(videos):
            families[sources[index]].append(index)
            topics[video.captions[0].lower().replace(",", "")].append(index)
        self.siblings = [families[source] for source in sources]  # each video's, itself included
        self.topics = list(topics.values())  # groups of videos that have the same first caption

    def __len__(self) -> int:
        return len(self.keys)

    def caption(self, index: int, rng: Rng, args: Namespace, training: bool) -> str:
        lines = self.captions[index]
        caption = lines[0 if args.deterministic else rng.integers(len(lines))]
        if training and args.drop_sentence:
            parts = caption.split(". ")
            dropped = rng.permutation(len(parts))[: rng.integers(len(parts))]
            caption = ". ".join(part for number, part in enumerate(parts) if number not in dropped)
        return EMPTY_PROMPT if training and rng.random() < args.caption_dropout else caption

    def unlike(self, index: int, rng: Rng) -> int:
        """A video with another first caption. Each such caption is equally likely."""
        while True:
            topic = self.topics[rng.integers(len(self.topics))]
            if index not in topic:
                return topic[rng.integers(len(topic))]


class Sets(NamedTuple):
    train: Captioned
    val: Captioned
    test: Captioned  # often empty
    seen: dict[str, Any]  # for `Run(seen=...)`
    summary: str  # the counts, in words
    flags: dict[str, Any]  # "white" and "frame_step", as they suit these videos

    def describe(self) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for name, videos in zip(["training", "validation", "test"], self[:3], strict=True):
            if videos:
                lengths = [footage.lengths for footage in videos.footage.values()]
                found[f"{name} videos"] = len(videos)
                found[f"{name} fingerprint"] = digest([*videos.keys, *videos.captions, *lengths])
                found[f"{name} video contents"] = digest(x.hashes for x in videos.footage.values())
        return found


def count_videos(args: Namespace, at_most: int) -> int:
    """The video files and folders of frames of a new run, without opening any."""
    root = Path(args.image_text_folder or Path(args.captions).parent)
    top = root / "video" if (root / "video").is_dir() else root
    clips, found = video_files.VIDEO_SUFFIXES, set()
    for file in walk(top, clips | images.IMAGE_SUFFIXES, "") if top.is_dir() else []:
        found.add(file if file.suffix.lower() in clips else file.parent)
        if len(found) == at_most:
            break
    return len(found)


def own_tables(folder: str | Path | None, args: Namespace) -> list[Path]:
    """A folder's metadata.jsonl, or as in Hugging Face's data sets, that of each sub-folder."""
    if not (folder and args.metadata) or args.video_only:
        return []
    own = Path(folder, args.metadata)
    return [own] if own.is_file() else sorted(Path(folder).glob(f"*/{own.name}"))


def read_validation_data(args: Namespace, need_captions: bool = True) -> Captioned:
    """The set that the command line names, or else the one that the run was validated on."""
    names = ["val_folder", "val_captions"]
    wanted = args.given.intersection(names) or names  # naming either drops the run's other one
    folder, table = (vars(args)[name] if name in wanted else None for name in names)
    if folder or table:
        videos, files, _ = _read(args, folder, table, _VAL_FLAG, need_captions)
        scored = [videos[index] for index in splits.unseen(files, args)]
        return Captioned(scored, args.image_size, white_of(videos, args))
    has_no_data = args.demo and args.preset not in ("tiny", "demo")
    refuse_if(has_no_data, "--mode eval needs --val_folder or --val_captions")
    if {"image_text_folder", "captions"} & args.given:
        log.warn("only the held-out part is scored. To score a whole set, give --val_folder.")
    return read_training_data(args, need_captions).val


def read_training_data(args: Namespace, need_captions: bool = True) -> Sets:
    """The sets of a new run, or of the one that is resumed or scored. All ranks call this.
    Captions are the labels, so the stage that needs none is pretraining."""
    folder, val_folder = args.image_text_folder, args.val_folder
    flag = "--image_text_folder"
    if args.demo:
        refuse_if(val_folder or args.val_captions, f"a validation set needs {flag} too")
        on_grid = args.preset == "demo"  # which has a set of its own
        name, hint = f"moving-digits-{1 + on_grid}", f"{flag} FOLDER [--captions FILE.csv]"
        root = demo_folder(name, lambda folder: demo.write_set(folder, on_grid), hint)
        folder, val_folder = root / "train", root / "val"
    videos, files, step = _read(args, folder, args.captions, flag, need_captions)
    named = None
    if val_folder or args.val_captions:
        more, named, _ = _read(args, val_folder, args.val_captions, _VAL_FLAG, need_captions, step)
        videos += more
    by_path = {video.path: video for video in videos}

    def thumbnail(path: Path) -> np.ndarray:
        video = by_path[path]
        return images.thumbnail(video.files()[0]) if video.listing else video_files.thumbnail(path)

    resumed = None if args.mode == "eval" else args.resume_from
    starts_a_run = args.mode == "train" and not resumed
    starts = [args.dalle_path, args.vae_path, args.cvae_path] if starts_a_run else []
    parents = [path for path in starts if path and not vqgan.foreign_classes(path)]
    split = splits.split(
        files, args, args.val_share, thumbnail, named, with_labels=need_captions, parents=parents
    )
    if resumed and upgrade.is_placeholder(checkpoint.load(resumed, verify=False)):
        args.resume_from = None  # it has given the split, and holds nothing else
    if args.limit_train_batches < 1:
        drawn = sorted(split.train, key=lambda index: digest([args.seed, videos[index].key]))
        split.train = np.sort(drawn[: max(1, round(args.limit_train_batches * len(drawn)))])
    summary = f"{len(split.train):,} training and {len(split.val):,} validation videos"
    summary += f", and {len(split.test):,} for the test" if len(split.test) else ""
    log.info(summary)
    white = white_of(videos, args)
    sides = [[videos[index] for index in side] for side in (split.train, split.val, split.test)]
    train, val, test = (Captioned(side, args.image_size, white) for side in sides)
    return Sets(train, val, test, split.seen(), summary, {"white": white, "frame_step": step})


def _read(
    args: Namespace, folder: Any, table: Any, flag: str, need_captions: bool, step: int = 0
) -> tuple[list[Video], splits.Files, int]:
    """The usable videos, and the `step` between a clip's frames, for which they are long enough.
    The others are named, and the faulty ones held to --max_bad_share."""
    keys_file = None if flag == _VAL_FLAG else args.dataset_keys
    root = Path(folder) if folder else Path(table).parent
    top = root / "video" if (root / "video").is_dir() else root
    folders = sorted({Control(source).folder for source in args.controls} - {MAIN})
    videos = scan(top, flag, args)
    videos = [v for v in videos if not any(v.path.is_relative_to(root / f) for f in folders)]
    missing: list[str] = []
    paths = [table] if table else own_tables(root, args)
    if paths and (table or not any(_sidecar(video, top, root) for video in videos)):
        read = [_from_table(str(path), videos, top, root, args) for path in paths]
        videos = [video for listed, _ in read for video in listed]
        missing, table = [name for _, names in read for name in names], table or args.metadata
    if keys_file:  # a table may have rows for other videos too
        wanted = set(map(tables.as_seen, tables.read_lines(keys_file)))
        videos = [video for video in videos if tables.as_seen(video.key) in wanted]
        missing = sorted(wanted - {tables.as_seen(video.key) for video in videos})
    if not table:
        sidecars = distributed.shared_map(lambda video: _sidecar(video, top, root), videos)
        for video, captions in zip(videos, sidecars, strict=True):
            video.captions = captions
    if args.video_only or not (need_captions or table or any(video.captions for video in videos)):
        for video in videos:
            video.captions = [NO_CAPTION] if video.captions or not table else []
    shown = [f"{x.path}: {some(map(repr, x.captions), 3)}" for x in videos if x.captions][:3]
    report.show_reading(f"Captions of {top}", shown)
    for name in folders:
        found = {each.key: each for each in scan(root / name, "--controls", args, stills=True)}
        for video in videos:
            if video.key in found:
                video.controls[name] = found[video.key]

    step = step or args.frame_step
    is_settled = args.is_stored or args.dalle_path or "frame_step" in args.given
    if args.preset == "small" and videos and not (is_settled or flag == _VAL_FLAG):
        short = np.quantile([video.length for video in videos], 0.1)  # nine in ten are longer
        step = int(np.clip((short - 1) // max(args.frame_num - 1, 1), 1, step))
    needed = (args.frame_num - 1) * step + 1
    usable, left_out, bad = [], defaultdict(list), list(missing)
    if missing:
        left_out[f"are named in {keys_file or table}, but not found"] = missing
    for video in videos:
        if video.length < needed:
            left_out[f"have under {needed} frames (see --frame_step)"].append(video.key)
        elif not video.captions or len(video.controls) < len(folders):
            lacking = "control image" if video.captions else "caption (KEY.txt, or --captions)"
            left_out[f"have no {lacking}"].append(video.key)
            bad.append(video.key)
        else:
            usable.append(video)
    reasons = [f"{len(keys)} videos {why}: {some(keys, 20)}" for why, keys in left_out.items()]
    refuse_if(not usable, "; ".join([f"{flag}: no video in {top} can be used", *reasons]))
    for reason in reasons:
        log.warn(f"in {top}, {reason}")
    problem = "are missing, or lack their caption or control"
    loader.check_bad_share(bad, len(missing) + len(videos), problem, args)
    return usable, _as_files(usable, root, args), step


def _as_files(videos: list[Video], root: Path, args: Namespace) -> splits.Files:
    """This also gives each video and control its hash."""
    everything = [each for video in videos for each in (video, *video.controls.values())]
    files = [each.files() for each in everything]
    hashes = fingerprints.hashes([file for own in files for file in own])
    starts = np.cumsum([len(own) for own in files])[:-1]
    for each, own in zip(everything, np.split(hashes, starts), strict=True):
        each.hash = int(digest([own]), 16)
    sources = [None if args.group_by else _SOURCE.search(video.key) for video in videos]
    groups = [video.group or (x and x[0]) for video, x in zip(videos, sources, strict=True)]
    paths, keys = [video.path for video in videos], [video.key for video in videos]
    hashes = np.array([video.hash for video in videos], np.uint64)
    return splits.Files(paths, root, args, [video.side for video in videos], groups, keys, hashes)


def _sidecar(video: Video, top: Path, root: Path) -> list[str]:
    for stem in (root / "txt" / video.key, top / video.key, video.path):
        if os.path.isfile(file := f"{stem}.txt"):
            return [x for line in tables.read_lines(file) for x in tables.texts_in(line, file)]
    return []


def _read_table(path: str, videos: list[Video]) -> tables.Table:
    if path.lower().endswith(".txt"):
        text = tables.as_seen(tables.read_text(path)).casefold()
        if not any(tables.as_seen(Path(video.key).name).casefold() in text for video in videos):
            advice = "Begin each line with a video's name and a tab: paste videos.txt prompts.txt"
            raise UserError(f"{path} names none of the videos. {advice} > captions.tsv")
    table = label_files.as_table(path, video_files.VIDEO_SUFFIXES)
    if table.titled("sentences") and table.titled("videos"):  # MSR-VTT's JSON
        document = dict(zip(table.header, table.rows[0][1], strict=True))
        sides = {video.get("video_id"): video.get("split") for video in document["videos"]}
        pairs = [(row.get("video_id"), row.get("caption")) for row in document["sentences"]]
        rows = [[*pair, sides.get(pair[0])] for pair in pairs]
        return tables.Table(path, rows=list(enumerate([["path", "caption", "split"], *rows])))
    return table


def _from_table(
    path: str, videos: list[Video], top: Path, root: Path, args: Namespace
) -> tuple[list[Video], list[str]]:
    """The videos that a table lists, with its rows as their captions, and the names not found."""
    table, roots = _read_table(path, videos), [top, root, Path(path).parent, Path("/")]
    chosen = [args.path_column, args.caption_column]
    by_title = any(column and not column.isdecimal() for column in chosen)
    is_titled = by_title or table.titled(TEXT_TITLE, *_PATH_TITLES, "name|id", tables.YOUTUBE_TITLE)
    if len(table.header) == 2 and not (is_titled or table.files_in()):
        table.lacks_header(["path", "caption"])
    is_webvid = table.titled("videoid") and table.titled("contenturl")
    texts = table.titled(TEXT_TITLE) or (table.titled("name") if is_webvid else [])
    if args.caption_column:
        texts = [table.choose("--caption_column", args.caption_column)]
    column = table.path_column(args.path_column, *_PATH_TITLES, besides=texts)
    texts = texts or [table.choose("--caption_column", None, besides=[column])]
    if texts == table.titled(tables.SPLIT_TITLE) and not (args.video_only or args.caption_column):
        raise UserError(f"{path} has splits, but no captions. Add them, or give --video_only.")
    if table.header[column] in {video.key for video in videos}:  # flags gave column numbers
        table.lacks_header()

    by_path = {str(video.path): video for video in videos}
    names = locate.names_in(table, column, map(Path, by_path))
    sides = [None] * len(names) if splits.is_older(args) else table.splits()
    groups = table.optional(tables.GROUP_TITLE)
    captions = [table.lists(each) for each in texts]
    listed, unknown = set(), {}
    for row, file in enumerate(locate.locate(names, roots, video_files.VIDEO_SUFFIXES, by_path)):
        if file in by_path:
            video = by_path[file]
            if file in listed and (video.side, video.group) != (sides[row], groups[row]):
                raise UserError(f"{table.place(row)}: an earlier row has another split or group")
            video.side, video.group = sides[row], groups[row]
            video.captions += [" ".join(text.split()) for cells in captions for text in cells[row]]
            listed.add(file)
        elif not file or Path(file).is_relative_to(top):
            unknown[names[row]] = sides[row]
    log.info(f"{path} lists {len(listed)} of the {len(videos)} videos in {top}")
    # One table may serve all splits, and one that has no video here lies in another folder.
    here = {by_path[file].side for file in listed}
    missing = [name for name, side in unknown.items() if not (side and here) or side in here]
    return [video for video in videos if str(video.path) in listed], missing
