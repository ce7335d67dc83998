"""Turn a request to stop into a flag, so that a run can save first."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager


class Interrupted(RuntimeError):
    """The signal with this `number` has stopped a run: after this `step`, or else before or after all its steps."""

    def __init__(self, number: int, step: int | None = None) -> None:
        moment = "" if step is None else f" after step {step}"
        super().__init__(f"Stopped by {signal.Signals(number).name}{moment}. The same command continues.")
        self.number = number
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
