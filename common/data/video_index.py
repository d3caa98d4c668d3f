"""A folder of videos as a data set: their timelines, in a cached index."""

import json
import uuid
from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

from common import distributed, log
from common.cache import cache_folder, optional_cache
from common.data import fingerprints, video
from common.data.files import PathList
from common.data.fingerprints import digest
from common.data.parallel import shared_by_ranks
from common.errors import Unreadable
from common.loader import Batch, EvalLoader, check_bad_share

# Clips may lie between `start` and `end`, where the file has both picture and sound.
RECORD = [("start", "f8"), ("end", "f8"), ("video_end", "f8"), ("frames", "i8"), ("label", "i8")]


class Videos:
    """Files, with what the index knows of each. A label of -1 means that there are no classes."""

    def __init__(self, paths: Sequence[Path], records: np.ndarray, hashes: np.ndarray) -> None:
        self.paths, self.records, self.hashes = PathList(paths), records, hashes

    def __len__(self) -> int:
        return len(self.paths)

    def subset(self, indices: np.ndarray) -> "Videos":
        paths = [self.paths[index] for index in indices]
        return Videos(paths, self.records[indices], self.hashes[indices])

    def at_most(self, count: int) -> "Videos":
        """Evenly spaced files, so that every class keeps its share. 0 is all."""
        count = min(count or len(self), len(self))
        return self.subset(np.arange(count) * len(self) // count)

    def describe(self, name: str) -> dict[str, Any]:
        """For `Run(data=...)`."""
        fingerprint = digest([*self.paths.names(), self.records])
        return {
            f"{name} videos": len(self),
            f"{name} fingerprint": fingerprint,
            f"{name} file contents": fingerprints.of_files(self.paths, self.hashes),
        }


def index_videos(paths: list[Path], args: Namespace, need_sound: bool = True) -> Videos:
    """The usable ones. The others are named and left out, within --max_bad_share. All ranks call
    this."""
    with shared_by_ranks():
        hashes = fingerprints.hashes(paths)
    usable, records, bad = [], [], []
    for index, entry in enumerate(_entries(paths, hashes, args)):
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
            log.warn(f"left out {paths[index]}: {problem}")
            bad.append(str(paths[index]))
        else:
            usable.append(index)
            records.append((start, end, entry["video"][1], entry["frames"], -1))
    problem = "cannot be read, or have no sound" if need_sound else "cannot be read"
    check_bad_share(bad, len(paths), problem, args)
    return Videos([paths[index] for index in usable], np.array(records, RECORD), hashes[usable])


def _entries(paths: list[Path], hashes: np.ndarray, args: Namespace) -> list[dict[str, Any]]:
    """Each file's timeline or problem. Only new, changed and unreadable files are indexed."""
    stamps = list(map(str, hashes.tolist()))
    folder = cache_folder("videos", args.cache_dir) / f"index-{fingerprints.of_code(_Scan)}"
    known = _read_index(folder, set(stamps)) if distributed.is_main() else {}
    known = distributed.all_objects(known)[0]
    entries = [known.get(stamp, {}) for stamp in stamps]
    indexed = {index for index, entry in enumerate(entries) if entry}
    if len(indexed) == len(paths):
        return entries

    def parse(batch: Batch) -> list[dict[str, Any]]:
        return [json.loads(text) for text in batch["entry"]]

    file = folder / f"{uuid.uuid4().hex}.jsonl"  # of this job alone, so jobs can share the folder
    quiet = None if distributed.is_main() else True
    with tqdm(desc="indexing", total=len(paths) - len(indexed), leave=False, disable=quiet) as bar:
        for rows in EvalLoader(_Scan(paths), args, batch_size=32).map(parse, skip=indexed):
            found = {row.pop("index"): row for row in rows}
            for index, entry in found.items():
                entries[index] = entry
            readable = {stamps[index]: row for index, row in found.items() if "problem" not in row}
            if readable and distributed.is_main():
                with optional_cache():
                    folder.mkdir(parents=True, exist_ok=True)
                    with file.open("a") as lines:
                        lines.write(json.dumps(readable) + "\n")
            bar.update(len(rows))
    return entries


def _read_index(folder: Path, stamps: set[str]) -> dict[str, dict[str, Any]]:
    known: dict[str, dict[str, Any]] = {}
    for file in folder.glob("*.jsonl"):
        try:
            *lines, _ = file.read_text().split("\n")  # a kill may have torn the last line
            for entries in map(json.loads, lines):
                known |= {stamp: entries[stamp] for stamp in entries if stamp in stamps}
        except (OSError, ValueError) as error:
            log.warn(f"{file} is damaged ({error}), so its videos are indexed anew")
    return known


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
