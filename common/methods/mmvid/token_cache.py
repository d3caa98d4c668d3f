"""Every frame's VQGAN tokens, computed once and kept on disk."""

from argparse import Namespace
from collections.abc import Sequence
from itertools import chain, groupby
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

from common import distributed, log
from common.data.arrays import write_array
from common.data.files import cache_folder, digest
from common.errors import Unreadable
from common.loader import EvalLoader
from common.methods.mmvid.footage import CENTRE, Crop, Footage
from common.methods.mmvid.vqgan import VQGAN

_VERSION = 1  # raise it when reading or cropping changes
_CHUNK = 64  # frames that are encoded together


class TokenCache:
    """Reads like its `Footage`, but gives the tokens of the centre crop. All ranks create it."""

    def __init__(self, footage: Footage, vqgan: VQGAN, args: Namespace) -> None:
        self.footage = footage
        key = None
        if distributed.is_main():
            weights = (value.cpu().numpy() for value in vqgan.state_dict().values())
            key = digest(chain([_VERSION, footage.size], weights, footage.stamps()))
        folder = cache_folder("tokens", args.cache_dir)
        self.path = folder / f"tokens-{distributed.all_objects(key)[0]}.npy"
        shape = int(footage.starts[-1]), (footage.size // vqgan.stride) ** 2
        if not all(distributed.all_objects(_is_whole(self.path, shape))):
            log.info(f"encoding {shape[0]:,} frames, once, into {self.path}")
            tokens = _encode(footage, vqgan, args)
            # Rank 0 writes first. Then so does any rank whose node does not share its disk.
            for writes in (distributed.is_main(), True):
                if writes and not _is_whole(self.path, shape):
                    write_array(self.path, tokens)
                distributed.barrier()
        self.tokens = np.load(self.path, mmap_mode="r")

    def read(self, index: int, frames: Sequence[int], crop: Crop = CENTRE) -> Tensor:
        """Tokens [len(frames), n]"""
        assert crop == CENTRE, "other crops have other tokens"
        tokens = self.tokens[self.footage.starts[index] + np.asarray(frames)]
        if tokens.min() < 0:
            self.footage.read(index, frames)  # raises the reason, if it still holds
            raise Unreadable(self.footage.paths[index], f"it was unreadable for {self.path}")
        return torch.from_numpy(tokens.astype(np.int64))


def _is_whole(path: Path, shape: tuple[int, int]) -> bool:
    try:
        return np.load(path, mmap_mode="r").shape == shape
    except (OSError, ValueError, EOFError):
        return False


def _encode(footage: Footage, vqgan: VQGAN, args: Namespace) -> np.ndarray:
    """Ranks share the work. The frames of an unreadable video get -1."""
    dtype = np.int16 if vqgan.codes <= 2**15 else np.int32
    chunks = _Chunks(footage)
    encoded = {}  # by the chunk's number
    batches = tqdm(
        EvalLoader(chunks, args, batch_size=1),
        total=len(chunks) // distributed.world_size(),
        leave=False,
        disable=None if distributed.is_main() else True,
    )
    for batch in batches:
        tokens = vqgan.encode(batch["pixels"][0]).masked_fill(batch["bad"][0, :, None], -1)
        encoded[int(batch["index"])] = tokens.cpu().numpy().astype(dtype)
    for part in distributed.all_objects(encoded):
        encoded |= part
    return np.concatenate([encoded[number] for number in range(len(chunks))])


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
