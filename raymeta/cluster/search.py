"""Optuna and ASHA for Tune, rebuilt from a sweep's ledger and writing to it.

Tune's own restore is not used: it needs pickles, and restarts young trials from step 0.
"""

import math
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import optuna
from optuna.distributions import (
    BaseDistribution,
    CategoricalDistribution,
    FloatDistribution,
    IntDistribution,
)
from ray.tune.schedulers import ASHAScheduler, FIFOScheduler
from ray.tune.search.optuna import OptunaSearch

from raymeta.runs.trials import Ledger, Trial
from raymeta.settings.sweep import Range, Sweep


def _distribution(span: Range) -> BaseDistribution:
    if span.choice:
        return CategoricalDistribution(range(len(span.choice)))
    if span.randint:
        return IntDistribution(*span.randint)
    low, high = span.extremes
    return FloatDistribution(low, high, log=bool(span.loguniform))


class LedgerSearch(OptunaSearch):
    """Suggests the unfinished trials first, then new ones."""

    def __init__(self, sweep: Sweep, ledger: Ledger, on_end: Callable[[Trial], None]) -> None:
        self.search, self.ledger, self.on_end = sweep.settings.search, ledger, on_end
        self.again = [trial for trial in ledger.trials if trial.status in ("unfinished", "failed")]
        self.remaining = len(self.again) + max(0, sweep.settings.trials - len(ledger.trials))
        self.running: dict[str, Trial] = {}
        self.ended: list[Trial] = []
        self.changed = self.closed = False
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        sampler = optuna.samplers.TPESampler(
            n_startup_trials=min(10, max(3, sweep.settings.trials // 2)),
            # Another seed on resuming, or the first random points would come again.
            seed=(sweep.base.seed * 100_003 + len(ledger.trials)) % 2**32,
        )
        space = {key: _distribution(span) for key, span in self.search.items()}
        super().__init__(space, "score", "max", [trial.point for trial in self.again], sampler)
        for trial in ledger.trials:
            if trial not in self.again:
                self.add_evaluated_point(trial.point, _reward(trial))

    def suggest(self, trial_id: str) -> Any:
        if self.closed:
            return None
        if not self.remaining:
            return self.FINISHED
        self.remaining -= 1
        point = super().suggest(trial_id) or {}
        if self.again:
            trial = self.again.pop(0)
            trial.status, trial.note = "unfinished", ""
        else:
            values = {
                key: span.choice[point[key]] if span.choice else point[key]
                for key, span in self.search.items()
            }
            trial = self.ledger.new_trial(point, values)
        self.running[trial_id] = trial
        self.changed = True
        if trial.status != "unfinished":
            self.on_trial_complete(trial_id)
            return None  # Tune asks again
        return {"name": trial.name, "values": trial.values}

    def on_trial_result(self, trial_id: str, result: dict[str, Any]) -> None:
        trial = self.running[trial_id]
        for name in result.keys() & {"status", "steps", "seconds", "note"}:
            setattr(trial, name, result[name])
        if "rung" in result:
            trial.scores[result["rung"] - 1 :] = [result["score"]]
        self.changed = True

    def on_trial_complete(
        self, trial_id: str, result: dict[str, Any] | None = None, error: bool = False
    ) -> None:
        trial = self.running[trial_id]
        if result:
            self.on_trial_result(trial_id, result)
        if error:
            trial.status, trial.note = "failed", "Its process was lost, or raised an error."
        elif result and "rung" in result and trial.status == "unfinished":
            trial.status = "stopped"
        self.changed = True
        known = trial.status not in ("unfinished", "failed")
        super().on_trial_complete(trial_id, {"score": _reward(trial)} if known else None, not known)
        if trial.status != "unfinished":
            self.ended.append(trial)

    def flush(self) -> None:
        """Apart from Tune's own calls, which would bury a full disk's error in a traceback."""
        if self.changed:
            self.changed = False
            self.ledger.save()
        while self.ended:
            self.on_end(self.ended.pop(0))

    def save(self, checkpoint_path: str) -> None:
        """The ledger is all the state there is."""
        raise NotImplementedError


def _reward(trial: Trial) -> float:
    """Divergence counts as the worst score, so that the search moves away from it."""
    return -math.inf if trial.score is None else trial.score


def halving(sweep: Sweep, ledger: Ledger) -> FIFOScheduler:
    """ASHA over a trial's validations, knowing the scores of those that have ended."""
    factor, rungs = sweep.settings.reduction_factor, sweep.base.evaluation.times
    if factor == 1:
        return FIFOScheduler()
    scheduler = ASHAScheduler("rung", "score", "max", rungs, 1, factor, stop_last_trials=False)
    for trial in ledger.trials:
        if trial.status not in ("unfinished", "failed"):
            past: Any = SimpleNamespace(trial_id=trial.name)
            scheduler.on_trial_add(past, past)
            for rung, score in enumerate(trial.scores, 1):
                scheduler.on_trial_result(past, past, {"rung": rung, "score": score})
    return scheduler
