"""Batches for training and evaluation, with per-sample randomness and unreadable files counted."""

import gc
import itertools
import os
import random
from argparse import Namespace
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, Protocol

import numpy as np
import torch
from torch.utils.data import DataLoader, default_collate

from common import distributed, log, machine
from common.errors import Unreadable, UserError, refuse_if, some
from common.sampler import EVALUATION, SAMPLE, Sampler, Shard, generator, seed_cpu
from common.signals import obey_only, stops_held_back

Batch = dict[str, Any]
_REPLACEMENTS = 50  # tries to find a readable sample in place of an unreadable one
# A CPU's autocast reaches the loading inside its block, and the workers that are forked there.
_without_autocast = partial(torch.autocast, "cpu", enabled=False)


class Dataset(Protocol):
    def __len__(self) -> int: ...

    def load(self, index: int, rng: np.random.Generator) -> dict[str, Any]:
        """One sample, as tensors, arrays, numbers or strings. Raise `Unreadable` for a bad file.

        `rng` depends only on (seed, epoch, index). So do the global generators during this call,
        which makes torchvision's random transforms safe to use. The loader adds an "index" entry.
        """


def check_bad_share(bad: Sequence[str], total: int, problem: str, args: Namespace) -> None:
    """Stop if the files in `bad` are all there is, or more than `--max_bad_share` allows."""
    message = f"{len(bad)} of {total} files {problem}: {some(bad)}"
    refuse_if(bad and len(bad) >= total, message)
    is_limited = args._flags.parallel and args.mode != "predict"  # prediction goes on past any
    if is_limited and len(bad) > args.max_bad_share * total:
        raise UserError(f"{message}. Repair or remove them, or raise --max_bad_share.")


def fitting_batch(samples: int, args: Namespace, drop_last: bool = False) -> int:
    """The global batch, or a smaller one if the set cannot fill it. With `drop_last`, all ranks
    get as many samples, so that is a power of two."""
    if samples >= args.global_batch:
        return args.global_batch
    batch = 2 ** (samples.bit_length() - 1) if drop_last and samples else samples
    is_uneven = drop_last and (batch < 2 or batch % distributed.world_size())
    problem = f"the training set has {samples} samples, too few for a batch on each process"
    refuse_if(not batch or is_uneven, f"{problem}. Add data, or lower --batch_size or --nproc.")
    return batch


class _Loader(torch.utils.data.Dataset):
    def __init__(self, dataset: Dataset, args: Namespace) -> None:
        self.dataset = dataset
        self.args = args
        self.pools: list[np.ndarray] = []  # in training, where replacements come from
        self.files = len(dataset)  # of which --max_bad_share is a share
        self.unreadable: dict[str, str] = {}  # path: reason, over all ranks
        self._found: dict[str, str] = {}  # on this rank, since the last count

    def workers(self, batch_size: int) -> int:
        if self.args.workers is not None:
            return self.args.workers
        with _as_in_a_worker():
            samples = (self._sample(0, index, {}) for index in range(min(len(self.dataset), 8)))
            first = next(filter(None, samples), {})  # that can be read
        sample_bytes = sum(getattr(value, "nbytes", 0) for value in first.values())
        return machine.loader_workers(batch_size * sample_bytes)

    def _iterate(self, shards: Iterable[Shard], batch_size: int) -> Iterator[tuple[Batch, Shard]]:
        parent, workers = os.getpid(), self.workers(batch_size)
        loader = DataLoader(
            self,
            batch_size=None,
            sampler=shards,
            collate_fn=lambda result: result,
            num_workers=workers,
            pin_memory=distributed.device().type == "cuda",
            generator=torch.Generator(),  # or starting it would advance the global generator
            worker_init_fn=lambda worker: obey_only(parent),
            multiprocessing_context="fork" if workers else None,
        )
        # A worker must not free this process's garbage: PyAV's objects would wait for threads
        # that a forked process does not have.
        gc.freeze()
        with stops_held_back():
            results = iter(loader)
        gc.unfreeze()
        for result in results:
            if isinstance(result, UserError):
                raise result
            batch, shard, unreadable = result
            self._found.update(unreadable)
            yield _on_device(batch), shard

    def __getitem__(self, shard: Shard) -> tuple[Batch, Shard, dict[str, str]] | UserError:
        """A whole batch. DataLoader calls this in a worker, or else in the rank itself."""
        unreadable: dict[str, str] = {}
        try:
            with _as_in_a_worker():
                loaded = [self._sample(shard.epoch, index, unreadable) for index in shard.indices]
                samples = [sample for sample in loaded if sample is not None]
                return default_collate(samples) if samples else {}, shard, unreadable
        except UserError as error:
            return error  # if raised in a worker, it would arrive wrapped in a traceback

    def _sample(self, epoch: int, index: int, unreadable: dict[str, str]) -> Batch | None:
        rng = generator(self.args.seed, SAMPLE if self.pools else EVALUATION, epoch, index)
        seed_cpu(int(rng.integers(2**63)))
        for _ in range(_REPLACEMENTS):
            try:
                return {"index": index, **self.dataset.load(index, rng)}
            except Unreadable as error:
                unreadable[error.path] = error.reason
            if not self.pools:
                return None
            index = int(rng.choice(next(pool for pool in self.pools if index in pool)))
        raise UserError(f"found no readable sample in {_REPLACEMENTS} tries: {some(unreadable)}")

    def count_unreadable(self, fate: str) -> None:
        """Name the bad files that any rank has met since the last call. All ranks call this."""
        for found in distributed.all_objects(self._found):
            for path, reason in found.items():
                self.unreadable[path] = reason
                count = f"{len(self.unreadable)} {fate} so far"
                log.warn_once(f"{fate} {path}", f"cannot read {path} ({reason}); {count}")
        self._found = {}
        check_bad_share(list(self.unreadable), self.files, "cannot be read", self.args)


class TrainLoader(_Loader):
    """For `Run.batches`. An unreadable sample is replaced by another one from its bucket."""

    def __init__(
        self,
        dataset: Dataset,
        args: Namespace,
        drop_last: bool = False,
        buckets: Sequence[np.ndarray] | None = None,
        files: int | None = None,  # if each gives several samples
    ) -> None:
        super().__init__(dataset, args)
        self.files = files or self.files
        args._flags.mixes_samples |= drop_last  # only such a loss needs whole batches
        accumulation = args.gradient_accumulation_steps
        self.batch_size = fitting_batch(len(dataset), args, drop_last)  # over all ranks
        if self.batch_size < args.global_batch:
            log.info(f"a batch holds {self.batch_size}, since the set has only {len(dataset)}")
        self.pass_size = min(self.batch_size, args.global_batch // args._flags.parts)
        if self.pass_size < self.batch_size:
            log.warn(f"a batch stays {self.batch_size}, but is taken in passes of {self.pass_size}")
        order = self.batch_size, args.seed, accumulation, drop_last, buckets
        self.sampler = Sampler(len(dataset), *order, self.pass_size)
        self.pools = self.sampler.pools
        self.steps_per_epoch = self.sampler.steps_per_epoch
        self.total_steps = args.iters if "iters" in args else args.epochs * self.steps_per_epoch

    def between(self, first_step: int, last_step: int) -> Iterator[tuple[Batch, Shard]]:
        """One stream for all epochs, so that workers start once and prefetch across epochs."""
        rank, ranks = distributed.rank(), distributed.world_size()
        shards = self.sampler.shards(first_step, last_step, rank, ranks)
        return self._iterate(shards, self.pass_size // ranks)


class EvalLoader(_Loader):
    """Every readable sample once, over all ranks, with the same random draws in every pass.

    A rank may get fewer batches than another, or none: run no collective inside the loop. All
    ranks must finish the loop. With `buckets` (lists of indices), a batch comes from one bucket.
    """

    def __init__(
        self,
        dataset: Dataset,
        args: Namespace,
        batch_size: int | None = None,
        buckets: Sequence[np.ndarray] | None = None,
    ) -> None:
        super().__init__(dataset, args)
        self.buckets = buckets
        ranks = distributed.world_size()
        # Predictions come from the same batches on any --nproc.
        is_per_rank = args._flags.batch_per_process or args.mode == "predict"
        whole = vars(args).get("global_batch", args.batch_size * (ranks if is_per_rank else 1))
        self.batch_size = batch_size or max(1, whole // args._flags.parts // ranks)

    def __iter__(self) -> Iterator[Batch]:
        yield from filter(None, self._share_of(cut(self.dataset, self.batch_size, self.buckets)))
        self.count_unreadable("left out")

    def map(
        self, compute: Callable[[Batch], Sequence[dict[str, Any]]], skip: Collection[int] = ()
    ) -> Iterator[list[dict[str, Any]]]:
        """On every rank, what any rank computed from each batch, in order and as soon as it is
        done: a dict a sample, with its "index" added. The samples in `skip` are left out."""
        batches = cut(self.dataset, self.batch_size, self.buckets, skip)
        turns = range(0, len(batches), distributed.world_size())
        for _, batch in itertools.zip_longest(turns, self._share_of(batches)):
            pairs = zip(batch["index"].tolist(), compute(batch), strict=True) if batch else []
            rows = [{"index": index, **row} for index, row in pairs]
            yield from filter(None, distributed.all_objects(rows))
        self.count_unreadable("left out")

    def _share_of(self, batches: list[list[int]]) -> Iterator[Batch]:
        """Whole batches are dealt out in turn, so rank 0 has the first samples."""
        mine = batches[distributed.rank() :: distributed.world_size()]
        shards = (Shard(0, batch, weight=1, closes_update=True) for batch in mine)
        return (batch for batch, _ in self._iterate(shards, self.batch_size))


def cut(
    dataset: Dataset, size: int, buckets: Iterable[np.ndarray] | None, skip: Collection[int] = ()
) -> list[list[int]]:
    """The indices of each batch, in order. Those in `skip` leave the other batches as they are."""
    pools = [np.arange(len(dataset))] if buckets is None else buckets
    whole = (pool[start : start + size] for pool in pools for start in range(0, len(pool), size))
    return [kept for batch in whole if (kept := [x for x in batch.tolist() if x not in skip])]


def gather(parts: Iterable[Batch]) -> Batch:
    """Join what all ranks made of an `EvalLoader`'s batches, on the CPU and in the set's order.

    Each part holds tensors with a row a sample, and the batch's "index". Given a generator, only
    one part is on the device at a time.
    """
    # Copies, since each tensor from a worker keeps a file open.
    mine = [{name: x.to("cpu", copy=True) for name, x in part.items()} for part in parts]
    found = [part for of_rank in distributed.all_objects(mine) for part in of_rank]
    order = torch.cat([part["index"] for part in found]).argsort()
    return {name: torch.cat([part[name] for part in found])[order] for name in found[0]}


def examples(dataset: Dataset, count: int) -> list[Batch]:
    """Up to `count` evenly spaced samples for a report, always the same ones."""
    samples = []
    for index in np.unique(np.linspace(0, len(dataset) - 1, count).astype(int)).tolist():
        with suppress(Unreadable):  # the loader has named it
            samples.append(fixed_sample(dataset, index))
    return samples


@_without_autocast()
def fixed_sample(dataset: Dataset, index: int) -> Batch:
    return {"index": index, **dataset.load(index, np.random.default_rng(index))}


@_without_autocast()
def as_batch(samples: list[Batch]) -> Batch:
    """Samples stacked, on the device."""
    return _on_device(default_collate(samples)) if samples else {}


def _on_device(batch: Batch) -> Batch:
    names = [name for name in batch if isinstance(batch[name], torch.Tensor)]
    return batch | {name: batch[name].to(distributed.device(), non_blocking=True) for name in names}


@contextmanager
def _as_in_a_worker() -> Iterator[None]:
    """Use one thread, as the count changes the last bits of sums. Restore the generators after."""
    threads = torch.get_num_threads()
    states = random.getstate(), np.random.get_state(), torch.get_rng_state()
    torch.set_num_threads(1)
    try:
        with _without_autocast():
            yield
    finally:
        torch.set_num_threads(threads)
        random.setstate(states[0])
        np.random.set_state(states[1])
        torch.set_rng_state(states[2])
