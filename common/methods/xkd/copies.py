"""The cache of `--transcode`: a small copy of each video, made when the video is first read."""

import functools
import math
import multiprocessing
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from common.cache import optional_cache
from common.data import fingerprints, video
from common.data.video_index import Videos
from common.errors import RunError, Unreadable, UserError
from common.methods.xkd.sound import read_sound


class Copies:
    """Copies with `side` pixels on the short side, `fps` frames and `rate` samples a second.

    Each is named after all of its video's bytes and the code that makes it. Build this before the
    loader's workers start, so that they share one warning.
    """

    def __init__(
        self, videos: Videos, folder: Path, side: int, fps: float, rate: int, sound: bool
    ) -> None:
        self._videos = videos
        self._folder = folder / fingerprints.of_code(Copies)
        self._side, self._fps, self._rate = side, fps, rate
        self._has_sound = sound
        self._has_failed = _shared_flag(folder)

    def find(self, index: int) -> Path | None:
        """A video's copy, whose clock starts at 0. None if it is missing and cannot be written."""
        path = self._videos.paths[index]
        start, _, video_end, *_ = self._videos.records[index].item()
        settings = [self._side, self._fps, self._rate, self._has_sound, start, video_end]
        name = fingerprints.digest([self._videos.hashes[index], *settings])
        copy = self._folder / name[:2] / f"{name}.mp4"
        if os.path.exists(copy):  # unlike Path.exists, this allows for a forbidden folder
            return copy
        if self._has_failed.value:
            return None

        with optional_cache():
            try:
                self._write(path, start, video_end - start, copy)
                return copy
            except Unreadable:
                raise
            except (UserError, RunError) as error:
                if self._is_first_failure():
                    raise RunError(f"{error}, so the videos themselves are read") from error
        return None

    def _is_first_failure(self) -> bool:
        with self._has_failed.get_lock():
            is_first = not self._has_failed.value
            self._has_failed.value = True
        return is_first

    def _write(self, path: Path, start: float, duration: float, copy: Path) -> None:
        fps, rate = self._fps, self._rate

        def pictures() -> Iterator[np.ndarray]:  # in pieces, since a video may last for hours
            times = start + np.arange(math.ceil(duration * fps)) / fps
            for first in range(0, len(times), 512):
                yield from video.read_frames(path, times[first : first + 512], self._side)

        if not self._has_sound:
            return video.write_video(copy, pictures(), fps, keyframe_every=16)
        length = math.ceil(duration * rate)
        piece = 60 * rate
        sound = [
            read_sound(path, start + at / rate, min(piece, length - at), rate)
            for at in range(0, length, piece)
        ]
        options: dict[str, Any] = {"keyframe_every": 16, "sound_codec": "flac"}
        video.write_video(copy, pictures(), fps, np.concatenate(sound), rate, **options)


@functools.cache
def _shared_flag(folder: Path) -> Any:
    """One flag for each folder, in memory that forked workers share."""
    return multiprocessing.get_context("fork").Value("b", False)
