"""The actors of one run, and the traffic between them and the driver."""

import logging
import time
from collections.abc import Callable, Sequence
from typing import Any

import ray
from ray.exceptions import OutOfMemoryError, RayActorError, RayTaskError

from raymeta.cluster.assignment import assign
from raymeta.cluster.placement import Placement
from raymeta.cluster.worker import Worker, borrowed
from raymeta.errors import RaymetaError, listing
from raymeta.meta.blocks import Blocks, blocks_for
from raymeta.meta.episodes import Episode
from raymeta.meta.learner import MEMORY_REMEDY, LearnerSettings, Validation
from raymeta.protocol import Model, Task

log = logging.getLogger(__name__)
_TRIES = 3
_PLACEMENT_PATIENCE_SECONDS = 60


class ActorPool:
    def __init__(
        self,
        model: Model,
        tasks: Sequence[Task],
        settings: LearnerSettings,
        placement: Placement,
        while_waiting: Callable[[], None],
    ) -> None:
        """`while_waiting` is called ten times a second, and may raise to abandon a step."""
        self.tasks, self.placement, self.while_waiting = tasks, placement, while_waiting
        self.actors = [self._new_actor() for _ in range(placement.workers)]
        self.setup_args = (ray.put(model), [ray.put(task) for task in tasks], settings, placement)
        self.setups = [actor.setup.remote(*self.setup_args) for actor in self.actors]

    def wait_until_ready(self) -> None:
        started, told = time.monotonic(), False
        while ray.wait(self.setups, num_returns=len(self.setups), timeout=0.1)[1]:
            self.while_waiting()
            if not told and time.monotonic() - started > _PLACEMENT_PATIENCE_SECONDS:
                log.warning("Still waiting for Ray to start the workers. Is the cluster busy?")
                told = True
        for setup in self.setups:
            self._result(setup)

    def gradients(
        self, weights: Blocks, episodes: Sequence[Episode]
    ) -> tuple[list[float | None], Blocks]:
        """Each episode's loss, None where it was not finite, and the others' summed gradient."""
        drawn = blocks_for(self.tasks[episode.task].head for episode in episodes)
        losses: dict[Episode, float | None] = {}
        sums: Blocks = {}
        for share, (share_losses, share_sums) in self._run(
            "gradients", {block: weights[block] for block in drawn}, episodes
        ):
            losses.update(zip(share, share_losses, strict=True))
            for block, values in share_sums.items():
                sums[block] = sums[block] + borrowed(values) if block in sums else borrowed(values)
        return [losses[episode] for episode in episodes], sums

    def validate(self, weights: Blocks, episodes: Sequence[Episode]) -> list[Validation]:
        results: dict[Episode, Validation] = {}
        for share, share_results in self._run("validate", weights, episodes):
            results.update(zip(share, share_results, strict=True))
        return [results[episode] for episode in episodes]

    def close(self) -> None:
        for actor in self.actors:
            ray.kill(actor)

    def _new_actor(self) -> Any:
        resources = {"num_cpus": self.placement.cpus, "num_gpus": self.placement.gpus}
        return ray.remote(Worker).options(**resources).remote()

    def _run(
        self, method: str, weights: Blocks, episodes: Sequence[Episode]
    ) -> list[tuple[list[Episode], Any]]:
        """Each actor's share and its result, in the actors' order whenever they finish."""
        arrays = ray.put({block: flat.numpy() for block, flat in weights.items()})
        shares = assign(episodes, len(self.actors))

        def send(place: int) -> Any:
            return getattr(self.actors[place], method).remote(arrays, shares[place])

        running = {send(place): (place, 1) for place, share in enumerate(shares) if share}
        results = {}
        while running:
            self.while_waiting()
            for finished in ray.wait(list(running), timeout=0.1)[0]:
                place, tries = running.pop(finished)
                try:
                    results[place] = self._result(finished)
                except (RayActorError, OutOfMemoryError) as error:
                    names = listing({self.tasks[episode.task].name for episode in shares[place]})
                    if tries == _TRIES:
                        raise RaymetaError(
                            f"A worker died {tries} times on {names}, most likely for lack of "
                            f"memory. {MEMORY_REMEDY}"
                        ) from error
                    log.warning("A worker died on %s. Starting another.", names)
                    self.actors[place] = self._new_actor()
                    self.actors[place].setup.remote(*self.setup_args)
                    running[send(place)] = (place, tries + 1)
        return [(shares[place], results[place]) for place in sorted(results)]

    @staticmethod
    def _result(call: Any) -> Any:
        try:
            return ray.get(call)
        except RayTaskError as error:
            if isinstance(error.cause, RaymetaError):
                raise error.cause from None
            raise
