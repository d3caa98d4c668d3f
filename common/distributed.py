"""The process group and its collectives. Every function also works in a single process."""

import itertools
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from common.errors import UserError

_T = TypeVar("_T")

_device = torch.device("cpu")
_patient: Any = None  # the group in which ranks wait for work that grows with the data


def join(on: torch.device, rank: int, world_size: int, init_method: str, attempt: int = 0) -> None:
    """`attempt` keeps a restarted job from reading the addresses that its dead ranks left."""
    global _patient
    set_device(on)
    if on.type == "cuda":
        torch.cuda.set_device(on)
    if world_size > 1:
        # CPU tensors always travel by gloo, so that ranks can agree on things without a GPU sync.
        backend = "cpu:gloo,cuda:nccl" if on.type == "cuda" else "gloo"
        timeout = timedelta(minutes=30)
        store = next(dist.rendezvous(init_method, rank, world_size, timeout=timeout))[0]
        store = dist.PrefixStore(f"attempt{attempt}", store)
        dist.init_process_group(backend, None, timeout, world_size, rank, store)
        # On gloo, NCCL's watchdog has nothing to time, and a rank that dies ends the wait at once.
        _patient = dist.new_group(timeout=timedelta(days=1), backend="gloo")


def set_device(on: torch.device) -> None:
    global _device
    _device = on


def device() -> torch.device:
    """The device that this rank computes on."""
    return _device


def rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def world_size() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def is_main() -> bool:
    return rank() == 0


def barrier() -> None:
    all_objects(None)


@contextmanager
def main_first() -> Iterator[None]:
    """Rank 0 runs the block before the others do: it downloads or caches, and they reuse."""
    if not is_main():
        barrier()
    yield
    if is_main():
        barrier()


def all_sum(tensor: Tensor) -> Tensor:
    """The sum over ranks, without gradient."""
    if world_size() == 1:
        return tensor.detach()
    total = tensor.detach().clone(memory_format=torch.contiguous_format)
    dist.all_reduce(total)
    return total


def all_cat(tensor: Tensor) -> Tensor:
    """Every rank's equally shaped tensor, joined in rank order. Gradients return to their rank."""
    return tensor if world_size() == 1 else _AllCat.apply(tensor)


def all_objects(value: _T) -> list[_T]:
    """Every rank's value, in rank order. It waits a day for them, and `all_sum` half an hour."""
    if world_size() == 1:
        return [value]
    values: list[Any] = [None] * world_size()
    dist.all_gather_object(values, value, _patient)
    return values


def shared_map(function: Callable[[Any], _T], items: Any, threads: int = 1) -> list[_T]:
    """[function(item) for item in items], of which each rank makes a part. All ranks call this, and
    all raise the first `UserError`. `threads` pay if `function` waits, as for a file."""

    def attempt(piece: range) -> list[_T] | UserError:
        try:
            return [function(items[index]) for index in piece]
        except UserError as error:
            return error

    mine = range(rank() * len(items) // world_size(), (rank() + 1) * len(items) // world_size())
    size = 1 + len(mine) // (8 * threads)  # a task for each item would cost more than its work
    pieces = [mine[start : start + size] for start in range(0, len(mine), size)]
    with ThreadPoolExecutor(threads) as pool:
        done = list((pool.map if threads > 1 else map)(attempt, pieces))
    results = []
    for piece in itertools.chain(*all_objects(done)):
        if isinstance(piece, UserError):
            raise piece
        results += piece
    return results


def wrap(model: nn.Module, compile: bool = False) -> nn.Module:
    """The module to train through. Evaluate and save `model` itself, and freeze parts before."""
    if compile:
        model.compile()  # in place, so the state keys stay as they are
    if world_size() == 1:
        return model
    # Run copies rank 0's buffers before an evaluation; DDP would do it in every forward pass.
    net = DistributedDataParallel(model, device_ids=[_device] if _device.type == "cuda" else None)
    net.broadcast_buffers = False
    if _device.type == "cpu" and world_size() > 2:
        net.register_comm_hook(None, _mean_in_rank_order)
    return net


def _mean_in_rank_order(state: None, bucket: dist.GradBucket) -> torch.futures.Future[Tensor]:
    """Average in a fixed order. gloo's order follows DDP's buckets, which change on a resume."""
    parts = all_cat(bucket.buffer()[None])
    future: torch.futures.Future[Tensor] = torch.futures.Future()
    future.set_result(sum(parts[1:], parts[0]) / len(parts))
    return future


class _AllCat(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor) -> Tensor:
        tensor = tensor.contiguous()
        parts = [torch.empty_like(tensor) for _ in range(world_size())]
        dist.all_gather(parts, tensor)
        return torch.cat(parts)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return all_sum(grad).chunk(world_size())[rank()]
