"""Stop signals, and leaving no process behind."""

import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

STOP_SIGNALS = [signal.SIGTERM, signal.SIGINT, signal.SIGUSR1]
if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # under nohup, a closed terminal is no stop
    STOP_SIGNALS.append(signal.SIGHUP)
EXIT_STOPPED = 75  # EX_TEMPFAIL: run the same command again


@contextmanager
def on_stop(handler: Callable[[int], object]) -> Iterator[None]:
    """Call `handler` with the signal's number when a stop signal arrives inside the block."""
    previous = {sig: signal.signal(sig, lambda number, _: handler(number)) for sig in STOP_SIGNALS}
    try:
        yield
    finally:
        for sig, old in previous.items():
            signal.signal(sig, old)


def ignore_stops() -> None:
    """Keep the exit code. Python drops its handlers as it shuts down, which takes a second."""
    for sig in STOP_SIGNALS:
        signal.signal(sig, signal.SIG_IGN)


def exit_with(parent: int) -> None:
    """End this process soon after `parent` is gone, so that it frees its device."""

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.2)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


@contextmanager
def stops_held_back() -> Iterator[None]:
    """Stop signals wait until the block ends. A process forked in it starts with them blocked."""
    previous = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, previous)


def obey_only(parent: int) -> None:
    """Make a loader worker ignore stop signals from anyone but its rank.

    Ctrl-C and SLURM signal every process of a job, but the rank needs its batches until it has
    saved. The worker must have been forked under `stops_held_back`.
    """
    exit_with(parent)

    def wait_for_parent() -> None:
        if hasattr(signal, "sigwaitinfo"):
            while signal.sigwaitinfo(STOP_SIGNALS).si_pid != parent:
                pass
        else:  # macOS does not tell who sent a signal
            signal.sigwait([signal.SIGTERM])
        os._exit(0)

    threading.Thread(target=wait_for_parent, daemon=True).start()
