"""Sharing many small files between the ranks. On a network file system, each costs a wait."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeVar

from common import distributed, log
from common.errors import UserError

_T = TypeVar("_T")
_is_shared = ContextVar("is_shared", default=False)


@contextmanager
def shared_by_ranks() -> Iterator[None]:
    """All ranks run this block alike, so `each_file` may give every rank a part of its work."""
    token = _is_shared.set(True)
    try:
        yield
    finally:
        _is_shared.reset(token)


def from_sharing_ranks(value: _T) -> list[_T]:
    """Every rank's value within `shared_by_ranks`, and only this rank's outside it."""
    return distributed.all_objects(value) if _is_shared.get() else [value]


def each_file(function: Callable[[Any], _T], items: Any, threads: int = 1) -> list[_T]:
    """[function(item) for item in items]. The first item's `UserError` is raised on all ranks.

    More `threads` pay only if `function` waits, or computes outside Python.
    """

    def attempt(index: int) -> Any:
        try:
            return function(items[index])
        except UserError as error:
            return error

    rank, ranks = (distributed.rank(), distributed.world_size()) if _is_shared.get() else (0, 1)
    mine = range(rank * len(items) // ranks, (rank + 1) * len(items) // ranks)
    size = 1 + len(mine) // (8 * threads)  # a task for each file would cost more than its work
    pieces = [mine[start : start + size] for start in range(0, len(mine), size)]
    with ThreadPoolExecutor(threads) as pool:
        done = (pool.map if threads > 1 else map)(lambda piece: list(map(attempt, piece)), pieces)
        share = [result for piece in done for result in piece]
    results = [result for part in from_sharing_ranks(share) for result in part]
    for warnings in from_sharing_ranks(dict(log._warned)):  # only rank 0 can give them
        for kind, message in warnings.items():
            log.warn_once(kind, message)
    for result in results:
        if isinstance(result, UserError):
            raise result
    return results
