"""The place for what can be made again. A cache that cannot be written never ends a run."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from common import log
from common.errors import RunError, UserError


def cache_folder(name: str, chosen: str | None = None) -> Path:
    """The `chosen` folder, or else one below ~/.cache."""
    home = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    return Path(chosen) if chosen else Path(home, "five-trainers", name)


@contextmanager
def optional_cache() -> Iterator[None]:
    """Around a write to a cache. If it fails, that costs one warning."""
    try:
        yield
    except (OSError, UserError, RunError) as error:
        advice = "Set --cache_dir or $XDG_CACHE_HOME, or every start will do this work again."
        log.warn_once("cache", f"{error}. {advice}")
