"""Turn a request to stop into a flag, so that a run can finish its step and save."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager


class Interrupted(RuntimeError):
    """The signal with this `number` has stopped a run after this `step`, and the run has saved."""

    def __init__(self, number: int, step: int) -> None:
        super().__init__(f"Stopped by {signal.Signals(number).name} after step {step}. The same command continues.")
        self.exit_status = 128 + number


@contextmanager
def noting_signals() -> Iterator[list[int]]:
    """The list gets the number of each SIGTERM and SIGINT. A second Ctrl-C stops at once."""
    received: list[int] = []

    def note(number: int, _: object) -> None:
        if received and number == signal.SIGINT:
            raise KeyboardInterrupt
        received.append(number)

    on_main_thread = threading.current_thread() is threading.main_thread()
    numbers = (signal.SIGTERM, signal.SIGINT) if on_main_thread else ()
    previous = {number: signal.signal(number, note) for number in numbers}
    try:
        yield received
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
