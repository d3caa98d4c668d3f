"""Starting one process per rank on this machine, and seeing them all end."""

import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from common._signals import EXIT_STOPPED, STOP_SIGNALS, on_stop

FOLDER_VARIABLE = "SPAWN_FOLDER"  # where the ranks meet, and leave their last words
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
            FOLDER_VARIABLE: folder,
            PARENT_VARIABLE: str(os.getpid()),
        }
        try:
            for rank in map(str, range(count)):
                command = [sys.executable, *sys.orig_argv[1:]]
                ranks.append(
                    subprocess.Popen(command, env={**env, "RANK": rank, "LOCAL_RANK": rank})
                )
            codes = _wait(ranks)
        finally:
            for process in ranks:
                process.kill()
                process.wait()
        return _explain(codes, Path(folder))


def leave_last_words(code: int, message: str) -> None:
    """Called in a rank. Only the first failure is kept: the later ones are its echoes."""
    folder = Path(os.environ[FOLDER_VARIABLE])
    mine = folder / f"error-{os.getpid()}"
    mine.write_text(f"{code}\n{message}", errors="backslashreplace")
    try:
        os.link(mine, folder / "first-error")
    except FileExistsError:
        mine.unlink()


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
            print(
                f"error: rank {rank} was killed. If nobody did that, the machine ran out of "
                "memory: lower --batch_size or --workers.",
                file=sys.stderr,
            )
            return 1
        if code is not None and -code in STOP_SIGNALS:  # it was still importing
            return EXIT_STOPPED
    if (folder / "first-error").exists():
        code_line, _, message = (folder / "first-error").read_text().partition("\n")
        print(message, file=sys.stderr)
        return int(code_line)
    if any(codes):
        print(f"error: the ranks ended with the codes {codes}", file=sys.stderr)
        return 1
    return 0
