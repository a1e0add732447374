"""The actors of one run: started, watched, and replaced when they die or freeze."""

import logging
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import ray
from ray.exceptions import RayError, RayTaskError
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from raymeta.cluster.connection import live_nodes
from raymeta.cluster.deadlines import Deadlines
from raymeta.cluster.placement import Placement
from raymeta.cluster.rendezvous import GroupBroken
from raymeta.cluster.worker import Worker, hollow
from raymeta.errors import RaymetaError, listing
from raymeta.meta.episodes import Episode
from raymeta.meta.learner import MEMORY_REMEDY
from raymeta.meta.plan import Plan
from raymeta.protocol import Model

log = logging.getLogger(__name__)
TRIES = 3
_POLL_SECONDS = 0.1
_PATIENCE_SECONDS = 60
# Actors from this process's last trial. A new one would spend seconds on its imports.
_spares: list[tuple[object, Any]] = []


@dataclass(eq=False)
class Actor:
    handle: Any
    setup: Any  # None once it is ready
    failed_starts: int = 0
    busy: bool = False


@dataclass(eq=False)
class Call:
    method: str
    arguments: tuple[Any, ...] = ()
    episodes: Sequence[Episode] = ()
    misses: int = 0
    result: Any = None
    failure: str | None = None  # how its last actor was lost
    waited_seconds: float = 0.0

    @property
    def kind(self) -> str:
        """Calls of one kind take about the same time for their cost."""
        return self.method if self.episodes else f"{self.method} without episodes"

    @property
    def cost(self) -> float:
        return sum(episode.cost for episode in self.episodes)


class ActorPool:
    def __init__(
        self,
        worker: type[Worker],
        model: Model,
        plan: Plan,
        placement: Placement,
        deadlines: Deadlines,
        while_waiting: Callable[[], None],
    ) -> None:
        """`while_waiting` is called ten times a second, and may raise to abandon a step."""
        self.worker, self.tasks, self.placement = ray.remote(worker), plan.tasks, placement
        self.deadlines, self.while_waiting = deadlines, while_waiting
        self.kind, handles = (worker, placement), []
        while _spares:
            kind, handle = _spares.pop()
            handles.append(handle) if kind == self.kind else ray.kill(handle)
        handles += [self._launch() for _ in range(len(handles), placement.workers)]
        tasks = [ray.put(task) for task in plan.tasks]
        self.setup_arguments = (ray.put(hollow(model)), tasks, plan.learner, placement)
        self.actors = [self._set_up(handle) for handle in handles]
        self.room, self.counted_at = placement.workers, -1e9

    def close(self) -> None:
        for actor in self.actors:
            if self.placement.lasting and actor.setup is None and not actor.busy:
                _spares.append((self.kind, actor.handle))
            else:
                ray.kill(actor.handle)

    def width(self) -> int:
        """How many actors the live nodes hold. Starts more where nodes have joined."""
        if time.monotonic() - self.counted_at > 1:
            room = min(self.placement.most_workers, self.placement.room(live_nodes()))
            if room != self.room:
                log.info("The cluster now has room for %d worker(s).", room)
            self.room, self.counted_at = room, time.monotonic()
            self.actors += [self._set_up(self._launch()) for _ in range(len(self.actors), room)]
        return max(1, self.room)

    def ready(self, wanted: int = 1) -> list[Actor]:
        """Waits for `wanted` actors for a while, and for one as long as it takes."""
        started = told = time.monotonic()
        while len(ready := self._ready_now()) < wanted:
            if ready and time.monotonic() - started > _PATIENCE_SECONDS:
                break
            if time.monotonic() - told > _PATIENCE_SECONDS:
                log.warning("Still waiting for Ray to start a worker. Is the cluster busy?")
                told = time.monotonic()
            self.while_waiting()
            self.width()
            time.sleep(_POLL_SECONDS)
        return ready

    def run_anywhere(self, calls: Sequence[Call]) -> None:
        """Each call on the actor of its place or, while that one is away, on any other."""
        waiting, running = list(calls), dict[Any, tuple[Actor, Call]]()
        while waiting or running:
            if waiting:
                ready = self._ready_now() if running else self.ready()
                idle = [actor for actor in ready if not actor.busy]
                for actor, call in zip(idle, list(waiting), strict=False):
                    waiting.remove(call)
                    running[self._send(actor, call)] = actor, call
            self.while_waiting()
            for call in self._poll(running):
                if call.misses == TRIES:
                    raise self.given_up(call)
                waiting.append(call)

    def run_on(self, calls: dict[Actor, Call], *, interruptible: bool = True) -> list[Call]:
        """Each call on its own actor. Returns those that were lost."""
        running = {self._send(actor, call): (actor, call) for actor, call in calls.items()}
        lost = []
        while running:
            if interruptible:
                self.while_waiting()
            lost += self._poll(running)
        return lost

    def given_up(self, call: Call) -> RaymetaError:
        remedy = {
            "died": f"The likeliest cause is lack of memory. {MEMORY_REMEDY}",
            "missed its deadline": "If the work is only slow, raise deadline_seconds.",
        }.get(call.failure or "", "Check the network, or set transport to object_store.")
        return RaymetaError(f"A worker {call.failure} {TRIES} times {self._work(call)}. {remedy}")

    def _work(self, call: Call) -> str:
        names = sorted({self.tasks[episode.task].name for episode in call.episodes})
        return f"on {listing(names)}" if names else "between episodes"

    def _launch(self) -> Any:
        options: dict[str, Any] = {"num_cpus": self.placement.cpus, "num_gpus": self.placement.gpus}
        if group := ray.util.get_current_placement_group():  # a trial's own bundles
            options["scheduling_strategy"] = PlacementGroupSchedulingStrategy(group)
        return self.worker.options(**options).remote()

    def _set_up(self, handle: Any, failed_starts: int = 0) -> Actor:
        return Actor(handle, handle.setup.remote(*self.setup_arguments), failed_starts)

    def _replace(self, actor: Actor, failed_starts: int = 0) -> None:
        ray.kill(actor.handle)
        self.actors[self.actors.index(actor)] = self._set_up(self._launch(), failed_starts)

    def _ready_now(self) -> list[Actor]:
        starting = {actor.setup: actor for actor in self.actors if actor.setup is not None}
        for setup in ray.wait(list(starting), num_returns=len(starting) or 1, timeout=0)[0]:
            actor = starting[setup]
            if (error := _outcome(setup)[1]) is None:
                actor.setup = None
            elif actor.failed_starts + 1 < TRIES:
                self._replace(actor, actor.failed_starts + 1)
            else:
                raise RaymetaError(
                    f"A worker failed to start {TRIES} times: {str(error).splitlines()[-1]} Check "
                    "that every node has raymeta's dependencies, and memory for the model."
                ) from error
        return [actor for actor in self.actors if actor.setup is None]

    def _send(self, actor: Actor, call: Call) -> Any:
        actor.busy, call.waited_seconds = True, 0.0
        return getattr(actor.handle, call.method).remote(*call.arguments)

    def _poll(self, running: dict[Any, tuple[Actor, Call]]) -> list[Call]:
        """Takes the calls that have ended out of `running`, and returns the lost ones."""
        started = time.monotonic()
        finished = ray.wait(list(running), timeout=_POLL_SECONDS)[0]
        # Time that the driver itself spent suspended is not the actors' fault.
        seconds = min(time.monotonic() - started, 10 * _POLL_SECONDS)
        lost = []
        for reference, (actor, call) in list(running.items()):
            call.waited_seconds += seconds
            allowed = self.deadlines.seconds(call.kind, call.cost, len(call.episodes), call.misses)
            if reference in finished:
                call.result, error = _outcome(reference)
                cut_off = isinstance(error, GroupBroken)
                call.failure = error and ("lost its peers" if cut_off else "died")
            elif call.waited_seconds > allowed:
                call.failure = "missed its deadline"
            else:
                continue
            del running[reference]
            actor.busy = False
            if call.failure:
                log.warning("A worker %s %s. Starting another.", call.failure, self._work(call))
                call.misses += 1
                lost.append(call)
                self._replace(actor)
            else:
                self.deadlines.note(call.kind, call.cost, call.waited_seconds)
        return lost


def _outcome(reference: Any) -> tuple[Any, Any]:
    """The result, or the error that lost it. Errors in the work itself are raised."""
    try:
        return ray.get(reference), None
    except RayTaskError as error:
        if isinstance(error.cause, GroupBroken | RayError):
            return None, error.cause
        if isinstance(error.cause, RaymetaError):
            raise error.cause from None
        raise
    except RayError as error:
        return None, error
