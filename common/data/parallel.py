"""Sharing many small files between the ranks. On a network file system, each costs a wait."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from multiprocessing.pool import ThreadPool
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


def each_file(function: Callable[[Any], _T], items: Any, threads: int = 1) -> list[_T]:
    """[function(item) for item in items]. The first item's `UserError` is raised on all ranks.

    More `threads` pay only if `function` does little but wait.
    """
    rank, ranks = (distributed.rank(), distributed.world_size()) if _is_shared.get() else (0, 1)

    def attempt(index: int) -> Any:
        try:
            return function(items[index])
        except UserError as error:
            return error

    with ThreadPool(threads) as pool:
        first, last = rank * len(items) // ranks, (rank + 1) * len(items) // ranks
        results = pool.map(attempt, range(first, last))
    if ranks > 1:
        results = [result for share in distributed.all_objects(results) for result in share]
        for warnings in distributed.all_objects(log._warned):  # only rank 0 can give them
            for kind, message in warnings.items():
                log.warn_once(kind, message)
    for result in results:
        if isinstance(result, UserError):
            raise result
    return results
