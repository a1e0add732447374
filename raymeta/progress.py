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
    last_line, first = time.monotonic(), None
    with Progress(*columns, console=console, disable=not console.is_terminal) as bar:
        task = bar.add_task("", total=total, completed=done)

        def advance(step: int, loss: float) -> None:
            nonlocal last_line, first
            now, status = time.monotonic(), f"loss {loss:.4f}"
            # The pace counts from the first step's end, since that step waits for workers to start.
            first_step, first_time = first = first or (step, now)
            if step > first_step:
                seconds = (now - first_time) / (step - first_step) * (total - step)
                status += f", {timedelta(seconds=round(seconds))} left"
            bar.update(task, completed=step, description=status)
            if bar.disable and (step == total or now - last_line > _SECONDS_BETWEEN_LINES):
                log.info("%s: step %d of %d, %s", title, step, total, status)
                last_line = now

        yield advance
