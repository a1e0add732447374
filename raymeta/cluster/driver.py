"""The meta-training loop. The driver runs no episodes: it sums, updates and keeps records."""

import logging
import math
import time
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from contextlib import ExitStack, closing
from statistics import fmean
from typing import Any

from raymeta.cluster.connection import connected
from raymeta.cluster.pool import ActorPool
from raymeta.cluster.signals import deferred_signals
from raymeta.errors import DivergedError, Interrupted, RaymetaError
from raymeta.meta.blocks import BlockLayout
from raymeta.meta.episodes import Episode
from raymeta.meta.plan import Plan
from raymeta.meta.update import OuterUpdate, initial_state
from raymeta.progress import progress
from raymeta.protocol import Model
from raymeta.runs.checkpoints import CheckpointStore
from raymeta.runs.curves import curves
from raymeta.runs.folder import Run
from raymeta.settings.recipe import Training

log = logging.getLogger(__name__)
_FAILURES_IN_A_ROW = 3
_SECONDS_BETWEEN_CHECKPOINTS = 60


class Driver:
    def __init__(self, model: Model, plan: Plan, settings: Training, run: Run) -> None:
        self.model, self.plan, self.settings, self.run = model, plan, settings, run
        self.layout = BlockLayout(model)
        self.store = CheckpointStore(
            run.path / "checkpoints", self.layout, settings.checkpoints.keep
        )
        self.done, state = self.store.latest() or (0, initial_state(self.layout.flatten(model)))
        self.update = OuterUpdate(state, plan.schedule)
        self.saved, self.saved_at = self.done, time.monotonic()
        self.failures: Counter[str] = Counter()

    def train(self) -> None:
        """Leaves the model with the trained weights."""
        steps = self.plan.schedule.steps
        if self.done:
            log.info("Resuming after step %d of %d.", self.done, steps)
        if self.done < steps:
            self._loop(steps)
        # Not earlier: on its way to the actors, each view would be pickled with its whole buffer.
        self.layout.attach(self.model, self.update.weights)

    def _loop(self, steps: int) -> None:
        with ExitStack() as stack:
            placement = stack.enter_context(connected(self.settings))
            stop_if_asked = stack.enter_context(deferred_signals())
            write = stack.enter_context(curves(self.run, self.done))
            pool = ActorPool(
                self.model, self.plan.tasks, self.plan.learner, placement, stop_if_asked
            )
            stack.enter_context(closing(pool))
            log.info("Workers: %d, with %d thread(s) each.", placement.workers, placement.threads)
            try:
                pool.wait_until_ready()
                advance = stack.enter_context(progress("Meta-training", steps, self.done))
                for step in range(self.done + 1, steps + 1):
                    record = self._step(pool, step)
                    try:
                        if step in self.plan.validation_steps:
                            record["validation"] = self._validate(pool, step)
                    finally:  # the weights have moved, so the step counts even if this is cut short
                        write(record)
                        self.done = step
                    advance(step, math.nan if record["loss"] is None else record["loss"])
                    if self._checkpoint_is_due():
                        self._save()
            except Interrupted as stop:
                self._save()
                message = f"Stopped and saved after step {self.done}. Continue with --resume."
                raise Interrupted(stop.signal_number, message) from None
            except RaymetaError:
                self._save()
                raise
            self._save()

    def _step(self, pool: ActorPool, step: int) -> dict[str, Any]:
        started = time.perf_counter()
        episodes = self.plan.sampler.episodes(step)
        losses, sums = pool.gradients(self.update.weights, episodes)
        self._note_failures(step, episodes, losses)
        finite = [loss for loss in losses if loss is not None]
        grad_norm = self.update.apply(step, sums, len(finite))
        return {
            "step": step,
            "loss": _mean(finite),
            "seconds": time.perf_counter() - started,
            "lr": self.plan.schedule.rate(step),
            "grad_norm": grad_norm,
            "tasks": {task: _mean(own) for task, own in self._by_task(episodes, losses).items()},
        }

    def _note_failures(
        self, step: int, episodes: Sequence[Episode], losses: Sequence[float | None]
    ) -> None:
        for task, own in self._by_task(episodes, losses).items():
            for loss in own:
                self.failures[task] = self.failures[task] + 1 if loss is None else 0
            if self.failures[task] >= _FAILURES_IN_A_ROW:
                raise DivergedError(
                    f"Task {task!r} gave NaN or infinity in {self.failures[task]} episodes in a "
                    "row; none of them reached the weights. Lower inner.lr, or check its labels."
                )
            if None in own:
                log.warning("Step %d: left out an episode of %r that was not finite.", step, task)

    def _validate(self, pool: ActorPool, step: int) -> dict[str, dict[str, float | None]]:
        episodes = self.plan.validation_episodes
        results = self._by_task(episodes, pool.validate(self.update.weights, episodes))
        summary = {
            task: {"score": _mean(r.score for r in own), "loss": _mean(r.loss for r in own)}
            for task, own in results.items()
        }
        score = fmean(result.score for own in results.values() for result in own)
        log.info("Step %d: held-out tasks score %.4f after adapting.", step, score)
        return summary

    def _by_task(self, episodes: Sequence[Episode], values: Sequence[Any]) -> dict[str, list[Any]]:
        grouped = defaultdict(list)
        for episode, value in zip(episodes, values, strict=True):
            grouped[self.plan.tasks[episode.task].name].append(value)
        return grouped

    def _checkpoint_is_due(self) -> bool:
        if every := self.settings.checkpoints.every_steps:
            return self.done % every == 0
        return time.monotonic() - self.saved_at > _SECONDS_BETWEEN_CHECKPOINTS

    def _save(self) -> None:
        if self.saved < self.done:
            self.saved = self.done  # set first, so that a failed write is not tried again
            self.store.save(self.done, self.update.state)
            self.saved_at = time.monotonic()


def _mean(values: Iterable[float | None]) -> float | None:
    finite = [value for value in values if value is not None and math.isfinite(value)]
    return fmean(finite) if finite else None
