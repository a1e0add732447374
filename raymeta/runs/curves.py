"""A run's `metrics.jsonl` and its TensorBoard curves."""

import json
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter

from raymeta.files import staged
from raymeta.runs.folder import Run

Record = dict[str, Any]


class Curves:
    """Each record is on disk when its call returns, and a full disk is that call's error."""

    def __init__(self, folder: Path, done: int) -> None:
        """Records after step `done` are dropped."""
        self.folder, self.path = folder, folder / "metrics.jsonl"
        self.path.touch()
        kept = [record for record in Run(folder).metrics if record["step"] <= done]
        self._rewrite(kept)
        # The mean score of the held-out tasks, by step; None where it was not finite.
        self.scores: dict[int, float | None] = {
            record["step"]: record["score"] for record in kept if "validation" in record
        }
        self.events = folder / "tensorboard" / f"events.out.tfevents.{time.time_ns()}"
        self.events.parent.mkdir(exist_ok=True)
        self._event(file_version="brain.Event:2")
        self._event(step=done + 1, session_log=SessionLog(status=SessionLog.START))

    @property
    def best_step(self) -> int | None:
        finite = {step: score for step, score in self.scores.items() if score is not None}
        return max(finite, key=finite.__getitem__, default=None)

    def add_step(self, record: Record) -> None:
        with self.path.open("a") as lines:
            lines.write(f"{json.dumps(record)}\n")
        scalars = {name: record[name] for name in ("loss", "lr", "grad_norm", "seconds")}
        scalars |= {f"task_loss/{task}": loss for task, loss in record["tasks"].items()}
        self._plot(record["step"], scalars)

    def add_validation(self, score: float | None, tasks: Mapping[str, Record]) -> None:
        """Joins the last step's record."""
        *earlier, last = Run(self.folder).metrics
        self._rewrite([*earlier, last | {"score": score, "validation": tasks}])
        self.scores[last["step"]] = score
        scalars = {
            f"validation_{name}/{task}": value
            for task, result in tasks.items()
            for name, value in result.items()
        }
        self._plot(last["step"], {"score": score, **scalars})

    def _rewrite(self, records: list[Record]) -> None:
        with staged(self.path) as draft:
            draft.write_text("".join(f"{json.dumps(record)}\n" for record in records))

    def _plot(self, step: int, scalars: Mapping[str, float | None]) -> None:
        values = [
            Summary.Value(tag=name, simple_value=value)
            for name, value in scalars.items()
            if value is not None
        ]
        self._event(step=step, summary=Summary(value=values))

    def _event(self, **fields: Any) -> None:
        with self.events.open("ab") as file:
            RecordWriter(file).write(Event(wall_time=time.time(), **fields).SerializeToString())
