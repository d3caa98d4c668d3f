"""A folder of videos as a data set: a cached index, splits and classes."""

import json
import os
from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

from common import distributed, log
from common.data import video
from common.data.files import PathList, cache_folder, digest, list_files, write_text
from common.errors import RunError, Unreadable, UserError
from common.loader import EvalLoader

# Clips may lie between `start` and `end`, where the file has both picture and sound.
_RECORD = [("start", "f8"), ("end", "f8"), ("video_end", "f8"), ("frames", "i8"), ("label", "i8")]


class Videos:
    """Files, with what the index knows of each. A label of -1 means that there are no classes."""

    def __init__(self, paths: Sequence[Path], records: np.ndarray) -> None:
        self.paths, self.records = PathList(paths), records

    def __len__(self) -> int:
        return len(self.paths)

    def subset(self, indices: np.ndarray) -> "Videos":
        return Videos([self.paths[index] for index in indices], self.records[indices])

    def at_most(self, count: int) -> "Videos":
        """Evenly spaced files, so that every class keeps its share. 0 is all."""
        count = min(count or len(self), len(self))
        return self.subset(np.arange(count) * len(self) // count)

    def describe(self, name: str) -> dict[str, Any]:
        """For `Run(data=...)`."""
        fingerprint = digest([*self.paths.names(), self.records])
        return {f"{name} videos": len(self), f"{name} fingerprint": fingerprint}


def index_videos(root: str | Path, flag: str, args: Namespace, need_sound: bool = True) -> Videos:
    """The usable videos below `root`. The others are listed and left out. All ranks call this."""
    paths = list_files(os.path.abspath(root), video.VIDEO_SUFFIXES, flag)
    usable, records = [], []
    for path, entry in zip(paths, _entries(paths, os.path.abspath(root), args), strict=True):
        problem = entry.get("problem")
        if not problem:
            start, end = entry["video"]
            if need_sound and not entry["sound"]:
                problem = "it has no sound"
            elif need_sound:
                start, end = max(start, entry["sound"][0]), min(end, entry["sound"][1])
            if end <= start:
                problem = "its picture and its sound never play together"
        if problem:
            log.warn(f"left out {path}: {problem}")
        else:
            usable.append(path)
            records.append((start, end, entry["video"][1], entry["frames"], -1))
    if not usable:
        wanted = "a readable video with sound" if need_sound else "a readable video"
        raise UserError(f"{flag}: none of the {len(paths)} files in {root} is {wanted}")
    if len(usable) < len(paths):
        log.warn(f"{len(paths) - len(usable)} of the {len(paths)} files in {root} are left out")
    return Videos(usable, np.array(records, _RECORD))


def file_stamp(path: Path) -> str:
    """Changes whenever the file does."""
    try:
        status = path.stat()
    except OSError:
        return str(path)  # reading it will say what is wrong
    return digest([path, status.st_size, status.st_mtime_ns])


def _entries(paths: list[Path], root: str, args: Namespace) -> list[dict[str, Any]]:
    """Each file's timeline or problem. Only new, changed and unreadable files are opened."""
    file = cache_folder("videos", args.cache_dir) / f"index-1-{digest([root])}.json"
    stamps: list[str] = []
    known: dict[str, dict[str, Any]] = {}
    if distributed.is_main():
        stamps = [file_stamp(path) for path in paths]
        try:
            known = json.loads(file.read_text()) if file.exists() else {}
        except (OSError, ValueError) as error:
            log.warn(f"making {file} anew: {error}")
    stamps, known = distributed.all_objects((stamps, known))[0]
    missing = [index for index, stamp in enumerate(stamps) if stamp not in known]
    if missing:
        found = {}
        loader = EvalLoader(_Scan([paths[index] for index in missing]), args, batch_size=32)
        quiet = None if distributed.is_main() else True
        share = len(missing) // distributed.world_size()
        with tqdm(desc="indexing", total=share, leave=False, disable=quiet) as bar:
            for batch in loader:
                for number, text in zip(batch["index"].tolist(), batch["entry"], strict=True):
                    found[stamps[missing[number]]] = json.loads(text)
                bar.update(len(batch["entry"]))
        for part in distributed.all_objects(found):
            known |= part
        readable = {stamp: known[stamp] for stamp in stamps if "problem" not in known[stamp]}
        if distributed.is_main():
            try:
                write_text(file, json.dumps(readable))
            except (UserError, RunError) as error:
                log.warn(f"{error}. Set --cache_dir, or every start will index the videos again.")
    return [known[stamp] for stamp in stamps]


class _Scan:
    """Indexing as a data set, so that it runs on every loader worker of every rank."""

    def __init__(self, paths: list[Path]) -> None:
        self.paths = PathList(paths)

    def __len__(self) -> int:
        return len(self.paths)

    def load(self, index: int, rng: np.random.Generator) -> dict[str, Any]:
        try:
            timeline = video.read_timeline(self.paths[index])
        except Unreadable as error:
            return {"entry": json.dumps({"problem": error.reason})}
        span = [timeline.frame_times[0], timeline.video_end]
        entry = {"video": span, "sound": timeline.sound, "frames": len(timeline.frame_times)}
        return {"entry": json.dumps(entry)}
