"""The errors that end a run with a message instead of a traceback."""

import importlib
from collections.abc import Iterable
from pathlib import Path
from types import ModuleType


class UserError(Exception):
    """Bad flags or data (exit code 2). The message names the flag or file, and the remedy."""


class RunError(Exception):
    """A failure that we can explain, such as a full disk or a diverged loss (exit code 1)."""


class Stopped(BaseException):
    """A signal ended the run, and whatever there was to save is saved (exit code 75)."""


class Unreadable(UserError):
    """One data file cannot be used. Loaders count these and go on; elsewhere it is a UserError."""

    def __init__(self, path: str | Path, reason: object) -> None:
        super().__init__(str(path), str(reason))
        self.path, self.reason = str(path), str(reason)

    def __str__(self) -> str:
        return f"cannot read {self.path}: {self.reason}"


def refuse_if(applies: object, message: str) -> None:
    if applies:
        raise UserError(message)


def require(package: str, purpose: str) -> ModuleType:
    """Import an optional package, or say how to install it."""
    try:
        return importlib.import_module(package)
    except ImportError as error:
        raise UserError(f"{purpose} needs {package}: pip install {package} ({error})") from error


def some(names: Iterable[object], limit: int = 5) -> str:
    """The first few names, for a message: 'a, b, c and 7 more'."""
    texts = [str(name) for name in names]
    rest = f" and {len(texts) - limit} more" if len(texts) > limit else ""
    return ", ".join(texts[:limit]) + rest
