"""Messages for the terminal and the log file. Only rank 0 writes them."""

import errno
import os
import sys
import time
from collections import deque
from pathlib import Path
from typing import Any

from tqdm import tqdm

from common import distributed
from common.errors import UserError

_files: list[Path] = []
_backlog: deque[str] = deque(maxlen=10_000)  # for a file that is added later
_warned: dict[str, str] = {}  # the message of each kind
keep_stdout_clean = False  # standard output is for results


def info(message: str) -> None:
    _say(message, to_stderr=keep_stdout_clean)


def warn(message: str) -> None:
    _say(f"warning: {message}", to_stderr=True)


def warn_once(kind: str, message: str) -> None:
    """Give only the first warning of a `kind`, for what may apply to each of a million files."""
    if kind not in _warned:
        _warned[kind] = message
        warn(f"{message} (said once)")


def add_file(path: Path) -> None:
    """Write messages to `path` too, starting with those that no finished run has logged."""
    if distributed.is_main():
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            _append(path, "".join(_backlog))
        except (PermissionError, NotADirectoryError, FileExistsError) as error:
            raise UserError(f"cannot write a log in {path.parent}: {error.strerror}") from error
        _files.append(path)


def close_files() -> None:
    _files.clear()
    _backlog.clear()


def _say(message: str, to_stderr: bool) -> None:
    if not distributed.is_main():
        return
    stream = sys.stderr if to_stderr else sys.stdout
    tqdm.write(message, file=stream)
    line = f"{time.strftime('%Y-%m-%d %H:%M:%S')} {message}\n"
    for path in _files:
        _append(path, line)
    _backlog.append(line)


def _append(path: Path, text: str) -> None:
    with path.open("a", encoding="utf-8", errors="backslashreplace") as file:
        file.write(text)


class Outliving:
    """A stream that writes to /dev/null once its reader has gone, as after `| head`."""

    def __init__(self, stream: Any) -> None:
        self.stream = stream
        self.is_unread = False

    def __getattr__(self, name: str) -> Any:
        return getattr(self.stream, name)

    def write(self, text: str) -> int:
        try:
            self.stream.write(text)
            self.stream.flush()  # so that no later flush can fail
        except OSError as error:
            if error.errno not in (errno.EPIPE, errno.EIO):
                raise
            os.dup2(os.open(os.devnull, os.O_WRONLY), self.stream.fileno())
            self.is_unread = True
        return len(text)
