"""A folder of videos as a data set: their timelines, in a cached index."""

from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from common import log
from common.cache import cache_folder
from common.data import fingerprints, video
from common.data.files import PathList
from common.loader import EvalLoader, check_bad_share
from common.row_cache import RowCache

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

    def describe(self, name: str) -> dict[str, Any]:
        """For `Run(data=...)`."""
        return {
            f"{name} videos": len(self),
            f"{name} fingerprint": fingerprints.digest([*self.paths.names(), self.records]),
            f"{name} file contents": fingerprints.of_files(self.paths, self.hashes),
        }


def index_videos(paths: list[Path], args: Namespace, need_sound: bool = True) -> Videos:
    """All ranks call this. Unusable files are named and left out, within --max_bad_share."""
    hashes = fingerprints.hashes(paths)
    rows = RowCache(cache_folder("videos", args.cache_dir), np.dtype(("f8", 5)), [hashes], [_Scan])
    loader = EvalLoader(_Scan(paths), args, batch_size=32)
    rows.fill(loader, lambda batch: batch["row"])

    records, bad = np.zeros(len(paths), RECORD), list(loader.unreadable)
    for index in np.flatnonzero(rows.has_row).tolist():
        start, video_end, frames, *sound = rows[index].tolist()
        sound_start, sound_end = sound if need_sound else (start, video_end)
        start, end = max(start, sound_start), min(video_end, sound_end)
        if start < end:
            records[index] = start, end, video_end, int(frames), -1
        else:
            log.warn(f"left out {paths[index]}: it has no sound, or none while its picture plays")
            bad.append(str(paths[index]))
    check_bad_share(bad, len(paths), "cannot be read, or have no sound", args)
    return Videos(paths, records, hashes).subset(np.flatnonzero(records["frames"]))


class _Scan(PathList):
    """Indexing as a data set, so that it runs on every loader worker of every rank."""

    def load(self, index: int, rng: np.random.Generator) -> dict[str, Any]:
        times, end, sound = video.read_timeline(self[index])
        return {"row": np.array([times[0], end, len(times), *(sound or (0, 0))])}
