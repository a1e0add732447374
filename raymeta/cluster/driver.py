"""The meta-training loop. The driver runs no episodes: it directs them and keeps records."""

import logging
import math
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack, closing
from statistics import fmean
from typing import Any

from raymeta.cluster.collective import Collective
from raymeta.cluster.connection import placed
from raymeta.cluster.deadlines import Deadlines
from raymeta.cluster.placement import Placement
from raymeta.cluster.pool import ActorPool
from raymeta.cluster.signals import deferred_signals
from raymeta.cluster.transport import ObjectStore, Snapshot, Transport
from raymeta.errors import DivergedError, Interrupted, RaymetaError
from raymeta.meta.blocks import BlockLayout, Blocks
from raymeta.meta.devices import keep_freed_memory
from raymeta.meta.episodes import Episode
from raymeta.meta.plan import Plan
from raymeta.meta.update import initial_state, weights_of
from raymeta.progress import progress
from raymeta.protocol import Model
from raymeta.runs.checkpoints import CheckpointStore
from raymeta.runs.curves import Curves
from raymeta.settings.recipe import Training
from raymeta.storage.places import Folder

log = logging.getLogger(__name__)
_TRANSPORTS: dict[str, type[Transport]] = {"object_store": ObjectStore, "collective": Collective}
OnScore = Callable[[int, float | None], None]
_FAILURES_IN_A_ROW = 3
_SECONDS_BETWEEN_CHECKPOINTS = 60


class Driver:
    def __init__(self, model: Model, plan: Plan, settings: Training, folder: Folder) -> None:
        self.model, self.plan, self.settings, self.folder = model, plan, settings, folder
        self.layout = BlockLayout(model)
        self.store = CheckpointStore(
            folder.path / "checkpoints", self.layout, settings.checkpoints.keep
        )
        latest = self.store.latest() or (0, initial_state(self.layout.flatten(model)))
        self.saved, self.saved_at = Snapshot(*latest), time.monotonic()
        self.curves = Curves(folder.path, self.saved.step)
        self.failures: Counter[str] = Counter()

    def train(
        self,
        placement: Placement | None = None,
        on_score: OnScore = lambda *_: None,
    ) -> Blocks:
        """Returns the final weights. `on_score` gets each validation, a resumed run's too."""
        steps, done = self.plan.schedule.steps, self.saved.step
        if done:
            log.info("Resuming after step %d of %d.", done, steps)
        for step, score in self.curves.scores.items():
            on_score(step, score)
        if done < steps or self._validation_is_due(done):
            with ExitStack() as stack:
                placement = placement or stack.enter_context(placed(self.settings))
                self._loop(stack, placement, on_score)
        return weights_of(self.saved.state)

    def best_weights(self) -> Blocks | None:
        step = self.curves.best_step
        state = step and self.store.load(step, "the best model is not written")
        return weights_of(state) if state else None

    def _loop(self, stack: ExitStack, placement: Placement, on_score: OnScore) -> None:
        steps, kind = self.plan.schedule.steps, _TRANSPORTS[self.settings.transport]
        keep_freed_memory()
        stop_if_asked = stack.enter_context(deferred_signals())

        def while_waiting() -> None:
            stop_if_asked()
            self.folder.check()

        deadlines = Deadlines(self.settings.deadline_seconds)
        log.info("Workers: %d, with %d thread(s) each.", placement.workers, placement.threads)
        pool = ActorPool(kind.worker, self.model, self.plan, placement, deadlines, while_waiting)
        stack.enter_context(closing(pool))
        transport = None
        try:
            transport = kind(pool, self.plan, self.saved)
            advance = stack.enter_context(progress("Meta-training", steps, transport.done))
            while True:
                if validated := self._validation_is_due(transport.done):
                    self._validate(transport)
                if self._checkpoint_is_due(transport.done):
                    self._save(transport.snapshot())
                if validated:
                    on_score(transport.done, self.curves.scores[transport.done])
                if transport.done == steps:
                    break
                loss = self._step(transport)
                advance(transport.done, math.nan if loss is None else loss)
        except (Interrupted, RaymetaError) as error:
            if transport:
                self._save(transport.snapshot(hurry=True))
            if isinstance(error, RaymetaError):
                raise
            message = f"Stopped and saved after step {self.saved.step}. Continue with --resume."
            raise Interrupted(error.signal_number, message) from None

    def _step(self, transport: Transport) -> float | None:
        started, step = time.perf_counter(), transport.done + 1
        episodes = self.plan.sampler.episodes(step)
        losses, norm = transport.step(lambda values: self._note_failures(step, episodes, values))
        by_task, loss = self._by_task(episodes, losses.values), _mean(losses.values)
        self.curves.add_step(
            {
                "step": step,
                "loss": loss,
                "seconds": time.perf_counter() - started,
                "episode_seconds": losses.seconds,
                "lr": self.plan.schedule.rate(step),
                "grad_norm": norm,
                "tasks": {task: _mean(own) for task, own in by_task.items()},
            }
        )
        return loss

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

    def _validation_is_due(self, done: int) -> bool:
        return done in self.plan.validation_steps and done not in self.curves.scores

    def _validate(self, transport: Transport) -> None:
        results = transport.validate()
        tasks = {
            task: {"score": _mean(r.score for r in own), "loss": _mean(r.loss for r in own)}
            for task, own in self._by_task(self.plan.validation_episodes, results).items()
        }
        score = fmean(result.score for result in results)
        log.info("Step %d: held-out tasks score %.4f after adapting.", transport.done, score)
        self.curves.add_validation(score if math.isfinite(score) else None, tasks)

    def _by_task(self, episodes: Sequence[Episode], values: Sequence[Any]) -> dict[str, list[Any]]:
        grouped = defaultdict(list)
        for episode, value in zip(episodes, values, strict=True):
            grouped[self.plan.tasks[episode.task].name].append(value)
        return grouped

    def _checkpoint_is_due(self, done: int) -> bool:
        if done in (self.plan.schedule.steps, self.curves.best_step):
            return True
        if every := self.settings.checkpoints.every_steps:
            return done % every == 0
        return time.monotonic() - self.saved_at > _SECONDS_BETWEEN_CHECKPOINTS

    def _save(self, snapshot: Snapshot) -> None:
        if self.saved.step < snapshot.step:
            self.saved = snapshot  # set first, so that a failed write is not tried again
            self.store.save(*snapshot, self.curves.best_step)
            self.saved_at = time.monotonic()


def _mean(values: Iterable[float | None]) -> float | None:
    finite = [value for value in values if value is not None and math.isfinite(value)]
    return fmean(finite) if finite else None
