"""Turn Ctrl-C and SIGTERM into a stop at a moment when the state is whole."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from raymeta.errors import Interrupted


@contextmanager
def deferred_signals() -> Iterator[Callable[[], None]]:
    """Yields a function that raises once a signal came. Use after `ray.init` takes SIGTERM."""
    received: list[int] = []

    def stop_if_asked() -> None:
        if received:
            raise Interrupted(received[0])

    in_main_thread = threading.current_thread() is threading.main_thread()
    earlier = {
        number: signal.signal(number, lambda number, _: received.append(number))
        for number in ((signal.SIGINT, signal.SIGTERM) if in_main_thread else ())
    }
    try:
        yield stop_if_asked
    finally:
        for number, handler in earlier.items():
            signal.signal(number, handler or signal.SIG_DFL)
