"""`transport: collective`: actors sum by `torch.distributed`, and the lead one updates.

The driver keeps the last snapshot. If the lead is lost, the steps since then are taken again.
"""

import logging
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist

from raymeta.cluster import rendezvous
from raymeta.cluster.assignment import assign
from raymeta.cluster.pool import TRIES, Actor, ActorPool, Call
from raymeta.cluster.transport import Inspect, Snapshot, Transport, in_order, joined
from raymeta.cluster.worker import Arrays, Losses, Worker, as_arrays, borrowed
from raymeta.meta.blocks import Blocks
from raymeta.meta.episodes import Episode
from raymeta.meta.learner import Validation
from raymeta.meta.plan import Plan
from raymeta.meta.update import OuterUpdate, Schedule, weights_of

log = logging.getLogger(__name__)


class Member(Worker):
    def lead(self, step: int, state: Arrays, schedule: Schedule) -> None:
        """The update's master weights are the very ones that this actor's model uses."""
        weights, device = self.learner.weights, self.learner.inner.device
        own = {name: borrowed(values).to(device, copy=True) for name, values in state.items()}
        for block, flat in weights_of(own).items():
            own[f"weights/{block}"] = weights[block].copy_(flat)
        self.done, self.update = step, OuterUpdate(own, schedule)

    def host(self) -> rendezvous.Meeting:
        return rendezvous.host_meeting()

    def join(self, meeting: rendezvous.Meeting, rank: int, size: int) -> None:
        rendezvous.join_group(meeting, rank, size, self.learner.inner.device.type == "cuda")
        self._broadcast(list(self.learner.weights))

    def compute(self, episodes: Sequence[Episode]) -> Losses:
        self.sums: Blocks = {}  # freed before the next are made
        losses, self.sums = self.sum_gradients(episodes)
        return losses

    def apply(self, blocks: Sequence[str], episodes: int) -> float | None:
        layout, device = self.learner.layout, self.learner.inner.device
        sums = self.sums | layout.zeros(set(blocks) - set(self.sums), device)
        with rendezvous.talking_to_peers():
            for block in blocks:
                dist.reduce(sums[block], dst=0)
        norm = None
        if dist.get_rank() == 0:
            self.done += 1
            norm = self.update.apply(self.done, {block: sums[block] for block in blocks}, episodes)
        self._broadcast(blocks)
        return norm

    def state(self) -> tuple[int, Arrays]:
        return self.done, as_arrays(self.update.state)

    def _broadcast(self, blocks: Sequence[str]) -> None:
        with rendezvous.talking_to_peers():
            for block in blocks:
                dist.broadcast(self.learner.weights[block], src=0)


class _Lost(Exception):
    def __init__(self, call: Call) -> None:
        self.call = call


class Collective(Transport):
    worker = Member

    def __init__(self, pool: ActorPool, plan: Plan, start: Snapshot) -> None:
        super().__init__(pool, plan, start)
        self.kept = start
        self.members: list[Actor] = []  # the lead first
        self.lead_done = start.step
        self.misses = 0
        pool.ready(pool.width())  # so that the first sums do not depend on who starts first

    def step(self, inspect: Inspect) -> tuple[Losses, float]:
        seen: list[bool] = []

        def inspect_once(losses: Sequence[float | None]) -> None:
            if not seen:
                seen.append(True)
                inspect(losses)

        result = self._surviving(lambda: self._advance(inspect_once))
        self.done += 1
        return result

    def validate(self) -> list[Validation]:
        episodes = self.plan.validation_episodes
        calls = self._surviving(lambda: self._share("validate", episodes, {}))
        return in_order(episodes, calls, (call.result for call in calls))

    def snapshot(self, *, hurry: bool = False) -> Snapshot:
        if self.kept.step < self.done:
            try:
                self._fetch(False) if hurry else self._surviving(lambda: self._fetch(True))
            except _Lost:
                log.warning("The steps after %d were lost with the lead worker.", self.kept.step)
        return self.kept

    def _fetch(self, interruptible: bool) -> None:
        if self._has_lead():
            step, arrays = self._ask_lead("state", interruptible=interruptible)
            self.kept = Snapshot(step, {name: torch.tensor(own) for name, own in arrays.items()})

    def _has_lead(self) -> bool:
        return bool(self.members) and self.members[0] in self.pool.actors

    def _surviving[T](self, work: Callable[[], T]) -> T:
        """Do `work` with a whole group whose weights are those after step `done`."""
        self.misses = 0
        while True:
            try:
                self.pool.width()
                if set(ready := self.pool.ready()) != set(self.members) or self.misses:
                    self._regroup(ready)
                while self.lead_done < self.done:
                    self._advance(lambda _: None)
                return work()
            except _Lost as lost:
                self.misses += 1
                if self.misses == TRIES:
                    raise self.pool.given_up(lost.call) from None

    def _regroup(self, ready: list[Actor]) -> None:
        if self._has_lead():
            self.members = sorted(ready, key=lambda actor: actor is not self.members[0])
        else:
            if self.kept.step < self.done:
                log.warning("Taking steps %d to %d again.", self.kept.step + 1, self.done)
            self.members, self.lead_done = ready, self.kept.step
            self._ask_lead("lead", self.kept.step, as_arrays(self.kept.state), self.plan.schedule)
        meeting, size = self._ask_lead("host"), len(self.members)
        self._each([Call("join", (meeting, rank, size)) for rank in range(size)])

    def _advance(self, inspect: Inspect) -> tuple[Losses, float]:
        episodes = self.plan.sampler.episodes(self.lead_done + 1)
        calls = self._share("compute", episodes)
        losses = joined(episodes, calls, [call.result for call in calls])
        inspect(losses.values)
        finite = [e for e, loss in zip(episodes, losses.values, strict=True) if loss is not None]
        arguments = (self.blocks_of(finite), len(finite))
        try:
            lead, *_ = self._each([Call("apply", arguments) for _ in calls], interruptible=False)
        except _Lost:
            self.members = []  # the lead may or may not have moved
            raise
        self.lead_done += 1
        return losses, lead.result

    def _share(self, method: str, episodes: Sequence[Episode], *first: Any) -> list[Call]:
        shares = assign(episodes, len(self.members))
        return self._each([Call(method, (*first, share), share) for share in shares])

    def _ask_lead(self, method: str, *arguments: Any, interruptible: bool = True) -> Any:
        return self._each([Call(method, arguments)], interruptible)[0].result

    def _each(self, calls: list[Call], interruptible: bool = True) -> list[Call]:
        for call in calls:
            call.misses = self.misses
        pinned = dict(zip(self.members, calls, strict=False))
        if lost := self.pool.run_on(pinned, interruptible=interruptible):
            raise _Lost(lost[0])
        return calls
