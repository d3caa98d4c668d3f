"""Starting one process per rank on this machine, and seeing them all end."""

import os
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

from common.signals import EXIT_STOPPED, STOP_SIGNALS, on_stop

FOLDER_VARIABLE = "SPAWN_FOLDER"  # where the ranks meet, and report a failure
PARENT_VARIABLE = "SPAWN_PARENT"


def spawn(count: int) -> int:
    """Run this very command `count` times, as torchrun would, and return the job's exit code."""
    ranks: list[subprocess.Popen[bytes]] = []

    def forward(number: int) -> None:
        for process in ranks:
            process.send_signal(number)

    with tempfile.TemporaryDirectory(prefix="ranks-") as folder, on_stop(forward):
        env = {
            "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
            **os.environ,
            "WORLD_SIZE": str(count),
            "LOCAL_WORLD_SIZE": str(count),
            FOLDER_VARIABLE: folder,
            PARENT_VARIABLE: str(os.getpid()),
        }
        try:
            command = [sys.executable, *sys.orig_argv[1:]]
            for rank in range(count):
                place = {"RANK": str(rank), "LOCAL_RANK": str(rank)}
                ranks.append(subprocess.Popen(command, env=env | place))
            codes = _wait(ranks)
        finally:
            for process in ranks:
                process.kill()
                process.wait()
        return _explain(codes, Path(folder))


def report_failure(code: int, message: str) -> None:
    """Called in a rank. Only the first failure is kept, since it causes the later ones."""
    folder = Path(os.environ[FOLDER_VARIABLE])
    try:
        with suppress(FileExistsError):
            (folder / "code").symlink_to(str(code))  # atomic, and needs no room on the disk
            (folder / "message").write_text(message, errors="backslashreplace")
    except OSError:  # the disk is full
        print(message, file=sys.stderr)


def _wait(ranks: list[subprocess.Popen[bytes]]) -> list[int | None]:
    """Wait until all ranks have ended, or until shortly after the first has failed."""
    deadline = float("inf")
    while True:
        codes = [process.poll() for process in ranks]
        if None not in codes or time.monotonic() > deadline:
            return codes
        if any(codes):
            deadline = min(deadline, time.monotonic() + 3)
        time.sleep(0.05)


def _explain(codes: list[int | None], folder: Path) -> int:
    for rank, code in enumerate(codes):
        if code == -signal.SIGKILL:
            advice = "If nobody did that, memory ran out: lower --batch_size or --workers."
            print(f"error: rank {rank} was killed. {advice}", file=sys.stderr)
            return 1
        if code is not None and -code in STOP_SIGNALS:  # it was still importing
            return EXIT_STOPPED
    if (folder / "code").is_symlink():
        if (folder / "message").exists() and (message := (folder / "message").read_text()):
            print(message, file=sys.stderr)
        return int(os.readlink(folder / "code"))
    if any(codes):
        print(f"error: the ranks ended with the codes {codes}", file=sys.stderr)
        return 1
    return 0
