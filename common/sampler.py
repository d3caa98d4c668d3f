"""Which samples make each batch. Everything follows from (seed, epoch), so nothing needs saving."""

import math
import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch

_ORDER, _PADDING, SAMPLE, BATCH, DROPOUT, EVALUATION = range(6)  # independent random streams


def generator(seed: int, stream: int, *key: int) -> np.random.Generator:
    return np.random.default_rng(np.random.SeedSequence(seed, spawn_key=(stream, *key)))


def seed_everything(seed: int) -> None:
    """Seed the global generators of Python, NumPy and PyTorch."""
    seed_cpu(seed)
    if torch.cuda.is_initialized():
        torch.cuda.manual_seed(seed)


def seed_cpu(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.default_generator.manual_seed(seed)


@dataclass
class Shard:
    """One rank's part of one forward pass."""

    epoch: int
    indices: list[int]
    weight: float  # turns the mean loss of these samples into their part of the update's mean
    closes_update: bool


class Sampler:
    """Cuts each epoch into global batches, those into updates, and each batch into ranks' shards.

    With `buckets` (lists of indices) a batch comes from one bucket, and each bucket is padded to
    whole batches with repeats of its own samples. A batch larger than `pass_size` takes several
    forward passes, which changes no update's samples.
    """

    def __init__(
        self,
        size: int,
        batch_size: int,
        seed: int,
        accumulation: int = 1,
        drop_last: bool = False,
        buckets: Sequence[np.ndarray] | None = None,
        pass_size: int | None = None,
    ) -> None:
        self.batch_size = batch_size
        self.pass_size = pass_size or batch_size
        self.seed = seed
        self.accumulation = accumulation
        rng = generator(seed, _PADDING)
        self.pools = [np.arange(size)] if buckets is None else [self._pad(b, rng) for b in buckets]
        rounded = math.floor if drop_last else math.ceil
        self.batches_per_epoch = rounded(sum(map(len, self.pools)) / batch_size)
        self.steps_per_epoch = math.ceil(self.batches_per_epoch / accumulation)

    def _pad(self, bucket: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        repeats = np.resize(rng.permutation(bucket), -len(bucket) % self.batch_size)
        return np.concatenate([bucket, repeats])

    def batches(self, epoch: int) -> list[np.ndarray]:
        """The global batches of one epoch."""
        rng = generator(self.seed, _ORDER, epoch)
        order = np.concatenate([rng.permutation(pool) for pool in self.pools])
        starts = self.batch_size * np.arange(self.batches_per_epoch)
        if len(self.pools) > 1:
            rng.shuffle(starts)
        return [order[start : start + self.batch_size] for start in starts]

    def shards(self, first_step: int, last_step: int, rank: int, ranks: int) -> Iterator[Shard]:
        """This rank's forward passes, from `first_step` updates done until `last_step` are."""
        batches: list[np.ndarray] = []
        for step in range(first_step, last_step):
            epoch, position = divmod(step, self.steps_per_epoch)
            if position == 0 or not batches:
                batches = self.batches(epoch)
            window = batches[position * self.accumulation : (position + 1) * self.accumulation]
            samples, size = sum(map(len, window)), self.pass_size
            passes = [batch[i : i + size] for batch in window for i in range(0, len(batch), size)]
            for number, batch in enumerate(passes, 1):
                indices, count = _split(batch, rank, ranks)
                weight = count * ranks / samples  # DDP divides by the ranks again
                yield Shard(epoch, indices, weight, closes_update=number == len(passes))


def _split(batch: np.ndarray, rank: int, ranks: int) -> tuple[list[int], float]:
    """A rank's samples, and how many they count for. Ranks in order hold the batch in order."""
    if len(batch) >= ranks:
        indices = np.array_split(batch, ranks)[rank].tolist()
        return indices, len(indices)
    # An epoch's last few samples: no rank may sit out, so ranks share a sample and its weight.
    position = rank % len(batch)
    return [int(batch[position])], 1 / len(range(position, ranks, len(batch)))
