"""Every frame's VQGAN tokens, computed once and kept on disk."""

import functools
import io
import os
import socket
from argparse import Namespace
from collections.abc import Callable, Iterator, Sequence
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

from common import distributed, log
from common.cache import cache_folder, optional_cache
from common.data import fingerprints
from common.data.fingerprints import digest
from common.errors import RunError, Unreadable
from common.loader import Batch, EvalLoader
from common.methods.mmvid.footage import CENTRE, Crop, Footage
from common.methods.mmvid.vqgan import VQGAN

_CHUNK = 64  # frames that are encoded together
_of_code: Callable[..., str] = functools.cache(fingerprints.of_code)


class TokenCache:
    """Reads like its `Footage`, but gives the tokens of the centre crop. All ranks create it."""

    def __init__(self, footage: Footage, vqgan: VQGAN, args: Namespace) -> None:
        self.footage = footage
        key = _key(footage, vqgan)
        folder = cache_folder("tokens", args.cache_dir)
        self.path = folder / f"tokens-{distributed.all_objects(key)[0]}.npy"
        shape = int(footage.starts[-1]), (footage.size // vqgan.stride) ** 2
        file = _TokenFile(self.path, shape, np.int16 if vqgan.codes <= 2**15 else np.int32)
        hosts = distributed.all_objects(socket.gethostname())
        writes = hosts.index(socket.gethostname()) == distributed.rank()  # nodes may share no disk

        log.info(f"token cache: {self.path}")
        with optional_cache():
            for start, tokens in _encode_missing(file.read(), footage, vqgan, args):
                problem = file.write(start, tokens) if writes else None
                if problems := list(filter(None, distributed.all_objects(problem))):
                    raise RunError(f"cannot write {self.path}: {problems[0]}")
        self.tokens = file.read()
        if not all(distributed.all_objects(len(self.tokens) == shape[0])):
            # Memory stands in for the file. The chunks are the same, and so are their tokens.
            unwritten = shape[0] - len(self.tokens)
            self.tokens = np.pad(self.tokens, [(0, unwritten), (0, 0)], constant_values=-1)
            for start, tokens in _encode_missing(self.tokens, footage, vqgan, args):
                self.tokens[start : start + len(tokens)] = tokens

    def read(self, index: int, frames: Sequence[int], crop: Crop = CENTRE) -> Tensor:
        """Tokens [len(frames), n]"""
        assert crop == CENTRE, "other crops have other tokens"
        tokens = self.tokens[self.footage.starts[index] + np.asarray(frames)]
        if tokens.min() < 0:
            self.footage.read(index, frames)  # raises the reason, if it still holds
            raise Unreadable(self.footage.paths[index], f"it was unreadable for {self.path}")
        return torch.from_numpy(tokens.astype(np.int64))


def _key(footage: Footage, vqgan: VQGAN) -> str:
    code = _of_code(TokenCache, type(footage), type(vqgan))
    return digest([code, footage.size, fingerprints.of_weights(vqgan), footage.hashes])


class _TokenFile:
    """A .npy file that grows in place, so its length tells how far the encoding has come.

    Jobs that share it write the same bytes to the same places, and need no lock.
    """

    def __init__(self, path: Path, shape: tuple[int, int], dtype: type) -> None:
        self.path = path
        self.frames, self.width = shape
        self.dtype = np.dtype(dtype)
        self.frame_bytes = self.width * self.dtype.itemsize
        header = io.BytesIO()
        fields = {"descr": self.dtype.str, "fortran_order": False, "shape": shape}
        np.lib.format.write_array_header_1_0(header, fields)
        self.header = header.getvalue()

    def read(self) -> np.ndarray:
        """The frames that are written so far [frames, n], mapped from the disk."""
        try:
            with self.path.open("rb") as file:
                size = file.seek(0, os.SEEK_END) - len(self.header)
                shape = min(size // self.frame_bytes, self.frames), self.width
                if shape[0] > 0:
                    return np.memmap(file, self.dtype, "r", len(self.header), shape)
        except OSError:
            pass  # there is no file yet, or `write` will say what is wrong
        return np.empty((0, self.width), self.dtype)

    def write(self, start: int, tokens: np.ndarray) -> str | None:
        """Put `tokens` at frame `start`. Return what went wrong, if anything."""
        offset = len(self.header) + start * self.frame_bytes
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            self.path.touch()
            with self.path.open("r+b") as file:
                if start == 0:
                    file.write(self.header)
                elif file.seek(0, os.SEEK_END) < offset:  # the gap would read as token 0
                    return "it was removed during the encoding"
                file.seek(offset)
                file.write(tokens.astype(self.dtype).tobytes())
        except OSError as error:
            return error.strerror or str(error)
        return None


def _finished_chunks(tokens: np.ndarray, total: int) -> set[int]:
    """Without those that had an unreadable frame, which may have been a passing fault."""
    is_done = np.zeros(total, bool)
    is_done[: len(tokens)] = tokens[:, 0] >= 0
    chunks = np.logical_and.reduceat(is_done, np.arange(0, total, _CHUNK))
    return set(np.flatnonzero(chunks).tolist())


def _encode_missing(
    known: np.ndarray, footage: Footage, vqgan: VQGAN, args: Namespace
) -> Iterator[tuple[int, np.ndarray]]:
    """On every rank and in order, the first frame and the tokens of each chunk that any rank lacks
    in `known`. Ranks share the work. The frames of an unreadable video get -1."""
    chunks = _Chunks(footage)
    finished = set.intersection(*distributed.all_objects(_finished_chunks(known, chunks.total)))
    missing = len(chunks) - len(finished)
    if not missing:
        return

    def encode(batch: Batch) -> list[dict[str, Any]]:
        tokens = vqgan.encode(batch["pixels"][0]).masked_fill(batch["bad"][0, :, None], -1)
        return [{"tokens": tokens.cpu().numpy()}]

    log.info(f"encoding {chunks.total:,} frames: {missing:,} of {len(chunks):,} chunks are left")
    results = EvalLoader(chunks, args, batch_size=1).map(encode, skip=finished)
    quiet = None if distributed.is_main() else True
    for (row,) in tqdm(results, total=missing, leave=False, disable=quiet):
        yield row["index"] * _CHUNK, row["tokens"]


class _Chunks:
    """All videos' frames in chunks of one size, so that a video's length does not matter."""

    def __init__(self, footage: Footage) -> None:
        self.footage = footage
        self.total = int(footage.starts[-1])

    def __len__(self) -> int:
        return -(-self.total // _CHUNK)

    def load(self, index: int, rng: np.random.Generator) -> dict[str, Any]:
        positions = range(index * _CHUNK, min((index + 1) * _CHUNK, self.total))
        size = self.footage.size
        pixels, bad = [], []
        for owner, places in groupby(map(self.footage.locate, positions), lambda place: place[0]):
            frames = [frame for _, frame in places]
            try:
                pixels.append(self.footage.read(owner, frames))
                bad += [False] * len(frames)
            except Unreadable:  # the training loader names and counts it
                pixels.append(torch.zeros(len(frames), 3, size, size, dtype=torch.uint8))
                bad += [True] * len(frames)
        return {"pixels": torch.cat(pixels), "bad": torch.tensor(bad)}
