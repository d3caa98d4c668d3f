"""Every frame's VQGAN tokens, computed once and kept on disk."""

from argparse import Namespace
from collections.abc import Sequence
from itertools import groupby
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from common.cache import cache_folder
from common.data.fingerprints import of_weights
from common.errors import Unreadable
from common.loader import Batch, EvalLoader
from common.methods.mmvid.footage import CENTRE, Crop, Footage
from common.methods.mmvid.vqgan import VQGAN
from common.row_cache import RowCache

_CHUNK = 64  # frames that are encoded together, and make one row of the cache


class TokenCache:
    """Reads like its `Footage`, but gives the tokens of the centre crop. All ranks create it."""

    def __init__(self, footage: Footage, vqgan: VQGAN, args: Namespace) -> None:
        def encode(batch: Batch) -> Tensor:
            """One chunk's tokens [1, _CHUNK, n], with -1 in the frames that cannot be read."""
            tokens = vqgan.encode(batch["pixels"][0]).masked_fill(batch["bad"][0, :, None], -1)
            return F.pad(tokens, (0, 0, 0, _CHUNK - len(tokens)))[None]

        self.footage = footage
        shape = _CHUNK, (footage.size // vqgan.stride) ** 2
        row = np.dtype((np.int16 if vqgan.codes <= 2**15 else np.int32, shape))
        identity = [footage.size, footage.hashes, footage.starts, of_weights(vqgan)]
        makers = [TokenCache, type(footage), type(vqgan)]
        self.chunks = RowCache(cache_folder("tokens", args.cache_dir), row, identity, makers)
        loader = EvalLoader(_Chunks(footage), args, batch_size=1)
        self.chunks.fill(loader, encode, is_final=lambda tokens: tokens.min() >= 0)

    def read(self, index: int, frames: Sequence[int], crop: Crop = CENTRE) -> Tensor:
        """Tokens [len(frames), n]"""
        assert crop == CENTRE, "other crops have other tokens"
        places = [divmod(int(self.footage.starts[index] + frame), _CHUNK) for frame in frames]
        chunks = {chunk: self.chunks[chunk] for chunk in dict(places)}
        tokens = np.stack([chunks[chunk][place] for chunk, place in places])
        if tokens.min() < 0:
            self.footage.read(index, frames)  # raises the reason, if it still holds
            raise Unreadable(self.footage.paths[index], "it was unreadable when the run began")
        return torch.from_numpy(tokens.astype(np.int64))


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
