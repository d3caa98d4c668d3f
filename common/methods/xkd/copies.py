"""Small copies of the training videos, which are cheap to decode: JPEG frames and float16 sound."""

import fcntl
import io
import math
import os
import shutil
import zlib
from argparse import Namespace
from contextlib import suppress
from pathlib import Path

import numpy as np
import safetensors.numpy
from PIL import Image

from common import cache, distributed, log
from common.data import fingerprints, video, video_index
from common.methods.xkd.sound import read_sound

_LEAST_FPS = 8  # so a clip's frames are within 1/8 s of their times, whatever --video_fps is
_FRAMES, _SECONDS = 96, 12  # in a piece of a copy, so that no clip waits for a long video's end
Piece = dict[str, np.ndarray]


class Copies:
    """A piece is made when it is first read. A copy's clock starts at its record's "start"."""

    def __init__(self, videos: video_index.Videos, side: int, args: Namespace) -> None:
        self.videos, self.side, self.rate = videos, side, args.audio_fps
        self.fps = args.video_fps * math.ceil(_LEAST_FPS / args.video_fps)
        code = fingerprints.of_code(Copies)
        self.home = cache.cache_folder("videos", args.cache_dir) / "copies" / code
        self.folder = self.home / f"{args.mode}_{side}_{self.fps}_{self.rate}"

    def make_room(self) -> bool:
        """Remove the copies of other code, unless a job is using them. Return whether ours then
        fit in half of the free disk. All ranks call this."""
        lock = self.home / "copies.lock"
        for other in set(self.home.parent.glob(f"*/{lock.name}")) - {lock}:
            with suppress(OSError), other.open("r+") as file:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                shutil.rmtree(other.parent)
        distributed.barrier()

        free = 0
        with cache.optional_cache():
            self.home.mkdir(parents=True, exist_ok=True)
            held = os.open(lock, os.O_RDWR | os.O_CREAT, 0o666)  # until this process ends
            free = shutil.disk_usage(self.home).free
            with suppress(OSError):  # where nothing can be locked, nothing is removed either
                fcntl.flock(held, fcntl.LOCK_SH)
        some = range(0, len(self.videos), len(self.videos) // 1000 + 1)
        missing = np.mean([not os.path.exists(self._file(index, "video", 0)) for index in some])
        seconds = (self.videos.records["end"] - self.videos.records["start"]).sum()
        size = missing * seconds * (self.fps * self.side**2 + 2 * self.rate)  # bytes, roughly
        log.info(f"copies need {size / 1e9:.1f} of the {free / 1e9:.1f} GB free in {self.home}")
        return all(distributed.all_objects(size <= free / 2))

    def frames(self, index: int, times: np.ndarray) -> np.ndarray:
        """uint8 [T, H, W, 3]: for each time, the copy's next frame."""
        frames = np.ceil(times * self.fps - 1e-3).astype(int).clip(max=self._last_frame(index))
        pieces = {number: self._piece(index, "video", number) for number in set(frames // _FRAMES)}
        pictures = []
        for frame in frames.tolist():
            piece = pieces[frame // _FRAMES]
            picture = Image.new("RGB", piece["size"].tolist(), None)  # faster than `Image.open`
            picture.frombytes(piece[str(frame)].tobytes(), "jpeg", "RGB", "")
            pictures.append(picture)
        size = pictures[0].size  # a video may change its shape between two pieces
        pictures = [each if each.size == size else each.resize(size) for each in pictures]
        return np.stack([np.asarray(each) for each in pictures])

    def sound(self, index: int, at: float, samples: int) -> np.ndarray:
        """float32 [samples], from `at` seconds on. Silence pads it."""
        first, length = round(at * self.rate), _SECONDS * self.rate
        numbers = range(first // length, math.ceil((first + samples) / length))
        waves = np.zeros((len(numbers), length), np.float16)
        for wave, number in zip(waves, numbers, strict=True):
            stored = self._piece(index, "audio", number)["wave"]
            wave[: len(stored)] = stored
        return waves.ravel()[first % length :][:samples].astype(np.float32)

    def _last_frame(self, index: int) -> int:
        record = self.videos.records[index]
        return int((record["video_end"] - record["start"]) * self.fps)

    def _jpegs(self, index: int, number: int) -> Piece:
        frames = np.arange(self._last_frame(index) + 1)[number * _FRAMES :][:_FRAMES]
        times = self.videos.records[index]["start"] + frames / self.fps
        pictures = video.read_frames(self.videos.paths[index], times, self.side)
        piece = {"size": np.array([pictures.shape[2], pictures.shape[1]])}
        for frame, picture in zip(frames, pictures, strict=True):
            jpeg = io.BytesIO()
            Image.fromarray(picture).save(jpeg, "JPEG", quality=90, subsampling="4:4:4")
            piece[str(frame)] = np.frombuffer(jpeg.getvalue(), np.uint8)
        return piece

    def _wave(self, index: int, number: int) -> Piece:
        start = self.videos.records[index]["start"] + number * _SECONDS
        wave = read_sound(self.videos.paths[index], start, _SECONDS * self.rate, self.rate)
        return {"wave": np.trim_zeros(wave, "b").astype(np.float16)}

    def _file(self, index: int, modality: str, number: int) -> Path:
        name = str(self.videos.hashes[index])
        return self.folder / name[-3:] / f"{name}_{modality}_{number}"

    def _piece(self, index: int, modality: str, number: int) -> Piece:
        """One that is missing, damaged or half written is made anew, so no reader waits for a
        writer, and no sample depends on the cache."""
        file = self._file(index, modality, number)
        with suppress(OSError), file.open("rb") as stored:
            checksum, data = stored.read(4), stored.read()
            if data and checksum == zlib.crc32(data).to_bytes(4, "little"):
                return safetensors.numpy.load(data)
        piece = self._jpegs(index, number) if modality == "video" else self._wave(index, number)
        data = safetensors.numpy.save(piece)
        with cache.optional_cache():
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_bytes(zlib.crc32(data).to_bytes(4, "little") + data)
        return piece
