"""Progress on standard error: a bar in a terminal, plain lines in a log."""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

log = logging.getLogger(__name__)
_SECONDS_BETWEEN_LINES = 15


@contextmanager
def progress(title: str, total: int, done: int = 0) -> Iterator[Callable[[int, float], None]]:
    """Yields a function to call with each finished step and its loss."""
    console = Console(stderr=True)
    columns = (
        TextColumn(title),
        BarColumn(),
        MofNCompleteColumn(),
        TextColumn("{task.description}"),
    )
    started = last_line = time.monotonic()
    with Progress(*columns, console=console, disable=not console.is_terminal) as bar:
        task = bar.add_task("", total=total, completed=done)

        def advance(step: int, loss: float) -> None:
            nonlocal last_line
            now = time.monotonic()
            left = timedelta(seconds=round((now - started) / (step - done) * (total - step)))
            status = f"loss {loss:.4f}, {left} left"
            bar.update(task, completed=step, description=status)
            if bar.disable and (step == total or now - last_line > _SECONDS_BETWEEN_LINES):
                log.info("%s: step %d of %d, %s", title, step, total, status)
                last_line = now

        yield advance
