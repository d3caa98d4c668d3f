"""Going on when nobody reads the output any more, as after `| head` or a dead `tee`."""

import errno
import os
import sys
from collections.abc import Callable
from typing import Any


def outlive_readers() -> None:
    sys.stdout = _Stream(sys.stdout)
    sys.stderr = _Stream(sys.stderr)


class _Stream:
    """Once its pipe or terminal has closed, it writes to /dev/null. The log file has the rest."""

    def __init__(self, stream: Any) -> None:
        self.stream = stream
        self.is_unread = False

    def __getattr__(self, name: str) -> Any:
        return getattr(self.stream, name)

    def write(self, text: str) -> int:
        self._try(self.stream.write, text)
        return len(text)

    def flush(self) -> None:
        self._try(self.stream.flush)

    def _try(self, action: Callable[..., object], *text: str) -> None:
        try:
            action(*text)
        except OSError as error:
            if error.errno not in (errno.EPIPE, errno.EIO):
                raise
            os.dup2(os.open(os.devnull, os.O_WRONLY), self.stream.fileno())
            self.is_unread = True
