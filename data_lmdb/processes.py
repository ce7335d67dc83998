"""Child processes whose end only their parent decides."""

import multiprocessing
import os
import signal
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

# A fork shares the parent's data and imports; on macOS it is unsafe.
CONTEXT = multiprocessing.get_context("fork") if sys.platform == "linux" else multiprocessing.get_context("spawn")
# Terminals and schedulers send these to every process of a job, but the parent may still have a step to finish.
_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)


@contextmanager
def stop_signals_held() -> Iterator[None]:
    """Start children inside this. They inherit the mask, so no signal reaches them before `follow_parent`."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, _STOP_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def follow_parent(parent: int) -> None:
    """In a child: ignore requests to stop, and end as soon as the process with this id is gone."""
    for number in _STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.2)
        os._exit(1)  # an orderly exit would wait for the parent to empty a pipe

    threading.Thread(target=watch, daemon=True).start()
