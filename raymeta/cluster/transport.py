"""How weights and gradients travel: what a transport does, and the object store's way."""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import reduce
from typing import Any, NamedTuple

import ray
from torch import Tensor

from raymeta.cluster.assignment import assign
from raymeta.cluster.pool import ActorPool, Call
from raymeta.cluster.worker import Losses, Worker, as_arrays, borrowed
from raymeta.meta.blocks import blocks_for
from raymeta.meta.episodes import Episode
from raymeta.meta.learner import Validation
from raymeta.meta.plan import Plan
from raymeta.meta.update import OuterUpdate, State

# Sees a step's losses before its update, and may raise to prevent that.
Inspect = Callable[[Sequence[float | None]], None]


class Snapshot(NamedTuple):
    step: int
    state: State


class Transport(ABC):
    worker: type[Worker]

    def __init__(self, pool: ActorPool, plan: Plan, start: Snapshot) -> None:
        self.pool, self.plan, self.done = pool, plan, start.step

    @abstractmethod
    def step(self, inspect: Inspect) -> tuple[Losses, float]:
        """Take the step after `done`. Returns its losses and its gradient's norm."""

    @abstractmethod
    def validate(self) -> list[Validation]:
        """A result for each of the plan's validation episodes."""

    @abstractmethod
    def snapshot(self, *, hurry: bool = False) -> Snapshot:
        """The state after step `done` or, in a hurry, the newest that is within reach."""

    def blocks_of(self, episodes: Iterable[Episode]) -> list[str]:
        return blocks_for(self.plan.tasks[episode.task].head for episode in episodes)


def in_order(
    episodes: Sequence[Episode], calls: Sequence[Call], values: Iterable[Sequence[Any]]
) -> list[Any]:
    """Each call's values for its own episodes, as one list in the order of `episodes`."""
    found = {
        episode: value
        for call, own in zip(calls, values, strict=True)
        for episode, value in zip(call.episodes, own, strict=True)
    }
    return [found[episode] for episode in episodes]


def joined(episodes: Sequence[Episode], calls: Sequence[Call], parts: Sequence[Losses]) -> Losses:
    values = in_order(episodes, calls, (part.values for part in parts))
    return Losses(values, max(part.seconds for part in parts))


def _total(first: Tensor, *others: Tensor) -> Tensor:
    """The parts are read-only, so only the first addition makes a new buffer."""
    return reduce(Tensor.add_, others[1:], first + others[0]) if others else first


class ObjectStore(Transport):
    """The driver holds the update, so a lost actor takes nothing with it."""

    worker = Worker

    def __init__(self, pool: ActorPool, plan: Plan, start: Snapshot) -> None:
        super().__init__(pool, plan, start)
        self.update = OuterUpdate(start.state, plan.schedule)
        pool.ready()

    def step(self, inspect: Inspect) -> tuple[Losses, float]:
        episodes = self.plan.sampler.episodes(self.done + 1)
        calls = self._run("gradients", episodes, self.blocks_of(episodes))
        losses = joined(episodes, calls, [call.result[0] for call in calls])
        inspect(losses.values)
        parts = defaultdict(list)
        for call in calls:  # in the order of the shares, whoever ran them and whenever
            for block, values in call.result[1].items():
                parts[block].append(borrowed(values))
        sums = {block: _total(*own) for block, own in parts.items()}
        self.done += 1
        finite = sum(loss is not None for loss in losses.values)
        return losses, self.update.apply(self.done, sums, finite)

    def validate(self) -> list[Validation]:
        episodes = self.plan.validation_episodes
        calls = self._run("validate", episodes, self.update.weights)
        return in_order(episodes, calls, (call.result for call in calls))

    def snapshot(self, *, hurry: bool = False) -> Snapshot:
        return Snapshot(self.done, self.update.state)

    def _run(self, method: str, episodes: Sequence[Episode], blocks: Iterable[str]) -> list[Call]:
        weights = ray.put(as_arrays({block: self.update.weights[block] for block in blocks}))
        shares = assign(episodes, self.pool.width())
        calls = [Call(method, (weights, share), share) for share in shares if share]
        self.pool.run_anywhere(calls)
        return calls
