"""A sweep's record of its trials: `trials.json` to resume from, and `trials.csv` to read."""

import json
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

import pandas as pd

from raymeta.data.writing import writer_for
from raymeta.errors import RaymetaError
from raymeta.files import staged

# A trial that is `unfinished`, or `failed` for a cause outside its settings, runs on resuming.
Status = Literal["unfinished", "finished", "stopped", "diverged", "failed"]


@dataclass
class Trial:
    number: int
    point: dict[str, Any]  # as Optuna sees it: a choice is its index
    values: dict[str, Any]
    status: Status = "unfinished"
    scores: list[float] = field(default_factory=list)
    steps: int = 0
    seconds: float = 0.0
    note: str = ""

    @property
    def name(self) -> str:
        return f"{self.number:03d}"

    @property
    def score(self) -> float | None:
        return self.scores[-1] if self.scores and self.status != "diverged" else None


class Ledger:
    def __init__(self, folder: Path) -> None:
        self.path = folder / "trials.json"
        try:
            stored = json.loads(self.path.read_text()) if self.path.exists() else []
            self.trials = [Trial(**fields) for fields in stored]
        except (TypeError, ValueError) as error:
            raise RaymetaError(f"{self.path} is damaged. Choose another --output.") from error

    def new_trial(self, point: dict[str, Any], values: dict[str, Any]) -> Trial:
        """Values that have been tried get their result again, without a run."""
        trial = Trial(len(self.trials), point, values)
        for earlier in self.trials:
            if earlier.values == values and earlier.status not in ("unfinished", "failed"):
                note = f"The same as trial {earlier.name}."
                trial = replace(earlier, number=trial.number, seconds=0.0, note=note)
                break
        self.trials.append(trial)
        return trial

    @property
    def best(self) -> Trial | None:
        """Of those that ran to the end, if any did: an early score says less."""
        ended = [trial for trial in self.trials if trial.status in ("finished", "stopped")]
        return max(ended, key=lambda t: (t.status == "finished", t.scores[-1]), default=None)

    def table(self) -> pd.DataFrame:
        return pd.DataFrame(
            {
                "trial": trial.number,
                "status": trial.status,
                "score": trial.score,
                **trial.values,
                "steps": trial.steps,
                "seconds": round(trial.seconds, 1),
                "note": trial.note,
            }
            for trial in self.trials
        )

    def save(self) -> None:
        with staged(self.path) as draft:
            draft.write_text(json.dumps([asdict(trial) for trial in self.trials], indent=1))
        writer_for(self.path.with_suffix(".csv"))([self.table()])
