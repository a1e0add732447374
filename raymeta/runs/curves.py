"""A run's `metrics.jsonl` and its TensorBoard curves."""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch.utils.tensorboard import SummaryWriter

from raymeta.files import staged
from raymeta.runs.folder import Run


@contextmanager
def curves(run: Run, done: int) -> Iterator[Callable[[dict[str, Any]], None]]:
    """Yields a function that records a step. Records after step `done` are dropped first."""
    path = run.path / "metrics.jsonl"
    with staged(path) as draft:
        kept = [record for record in run.metrics if record["step"] <= done]
        draft.write_text("".join(f"{json.dumps(record)}\n" for record in kept))
    with (
        path.open("a", buffering=1) as lines,
        SummaryWriter(str(run.path / "tensorboard"), purge_step=done + 1, flush_secs=10) as board,
    ):

        def write(record: dict[str, Any]) -> None:
            lines.write(f"{json.dumps(record)}\n")
            scalars = {name: record[name] for name in ("loss", "lr", "grad_norm", "seconds")}
            scalars |= {f"task_loss/{task}": loss for task, loss in record["tasks"].items()}
            for task, result in record.get("validation", {}).items():
                scalars |= {f"validation_{name}/{task}": value for name, value in result.items()}
            for name, value in scalars.items():
                if value is not None:
                    board.add_scalar(name, value, record["step"])

        yield write
