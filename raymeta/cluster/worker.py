"""The actor: it owns tasks, runs their episodes and sums its own gradients."""

import copy
import time
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import ray
import torch

from raymeta.cluster.placement import Placement, graph_budget_bytes
from raymeta.garbage import make_full_collections_rare
from raymeta.meta.blocks import Blocks, blocks_for
from raymeta.meta.devices import keep_freed_memory
from raymeta.meta.episodes import Episode
from raymeta.meta.learner import Learner, LearnerSettings, Validation
from raymeta.protocol import Model, Task

# Arrays cross the object store without being copied or pickled; tensors do not.
Arrays = dict[str, np.ndarray]


class Losses(NamedTuple):
    values: list[float | None]  # for each episode; None where it was not finite
    seconds: float  # in the episodes themselves


class Worker:
    def __init__(self) -> None:
        make_full_collections_rare()

    def setup(
        self,
        model: Model,
        tasks: Sequence[ray.ObjectRef[Task]],
        settings: LearnerSettings,
        placement: Placement,
    ) -> None:
        """Begins a run. Not the constructor, since a sweep's trials hand their actors on."""
        vars(self).clear()
        torch.set_num_threads(placement.threads)
        keep_freed_memory(frugal=settings.recompute is True)
        model = model.to("cuda" if placement.gpus else "cpu")
        self.learner = Learner(model, settings, graph_budget_bytes(placement))
        self.task_refs = tasks
        self.tasks: dict[int, Task] = {}

    def gradients(self, weights: Arrays, episodes: Sequence[Episode]) -> tuple[Losses, Arrays]:
        self.load(weights)
        losses, sums = self.sum_gradients(episodes)
        return losses, as_arrays(sums)

    def validate(self, weights: Arrays, episodes: Sequence[Episode]) -> list[Validation]:
        self.load(weights)
        return [self.learner.validate(self._task(episode), episode) for episode in episodes]

    def load(self, weights: Arrays) -> None:
        for block, values in weights.items():
            self.learner.weights[block].copy_(borrowed(values))

    def sum_gradients(self, episodes: Sequence[Episode]) -> tuple[Losses, Blocks]:
        """Of the episodes that were finite."""
        tasks = [self._task(episode) for episode in episodes]
        learner = self.learner
        sums = learner.layout.zeros(blocks_for(task.head for task in tasks), learner.inner.device)
        started = time.perf_counter()
        losses = learner.add_gradients(list(zip(tasks, episodes, strict=True)), sums)
        heads = [task.head for task, loss in zip(tasks, losses, strict=True) if loss is not None]
        finite = {block: sums[block] for block in blocks_for(heads)}
        return Losses(losses, time.perf_counter() - started), finite

    def _task(self, episode: Episode) -> Task:
        if episode.task not in self.tasks:
            self.tasks[episode.task] = ray.get(self.task_refs[episode.task])
        return self.tasks[episode.task]


def hollow(model: Model) -> Model:
    """A copy to send to actors. Its trainable weights take no room: they travel with the work."""
    stand_ins = {
        id(own): torch.nn.Parameter(own.new_zeros(()).expand_as(own)) if own.requires_grad else own
        for own in model.parameters()
    }
    return copy.deepcopy(model, stand_ins)


def as_arrays(tensors: Mapping[str, torch.Tensor]) -> Arrays:
    return {name: value.cpu().numpy() for name, value in tensors.items()}


def borrowed(values: np.ndarray) -> torch.Tensor:
    """A tensor on the object store's read-only memory. Read it only."""
    return torch.from_dlpack(values)
