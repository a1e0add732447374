"""Which task, rows and random draws an episode has: a pure function of (seed, step, slot)."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from raymeta.errors import RaymetaError
from raymeta.protocol import Task

# Separate streams, so that drawing tasks, rows and validation rows never share numbers.
_TASKS, _ROWS, _VALIDATION = range(3)


@dataclass(frozen=True)
class Episode:
    task: int  # a place in the run's list of tasks
    sizes: tuple[int, ...]  # rows in each support batch, then in the query
    key: tuple[int, ...]  # seeds all that is random in the episode
    cost: float


def batch_sizes(task: Task, inner_steps: int, batch_size: int) -> tuple[int, ...]:
    """A small task gets smaller batches, never a support row in its query."""
    batches = inner_steps + 1
    if task.size < batches:
        raise RaymetaError(
            f"Task {task.name!r} has {task.size} rows, but inner.steps={inner_steps} needs "
            f"{batches}: one for each step and one for the query. Add rows or lower inner.steps."
        )
    return (min(batch_size, task.size // batches),) * batches


class Sampler:
    """Draws tasks in proportion to `weight * size ** (1 / temperature)`."""

    def __init__(
        self,
        tasks: Sequence[Task],
        *,
        inner_steps: int,
        batch_size: int,
        tasks_per_step: int,
        temperature: float,
        seed: int,
    ) -> None:
        self.tasks, self.tasks_per_step, self.seed = tasks, tasks_per_step, seed
        self.sizes = [batch_sizes(task, inner_steps, batch_size) for task in tasks]
        rows = np.array([task.size for task in tasks], dtype=np.float64)
        weights = (rows / rows.max()) ** (1 / temperature) * [task.weight for task in tasks]
        self.shares = weights / weights.sum()

    def episodes(self, step: int) -> list[Episode]:
        rng = np.random.default_rng([_TASKS, self.seed, step])
        drawn = rng.choice(len(self.tasks), self.tasks_per_step, p=self.shares).tolist()
        return [
            Episode(
                task,
                self.sizes[task],
                (_ROWS, self.seed, step, slot),
                self.tasks[task].cost(self.sizes[task]),
            )
            for slot, task in enumerate(drawn)
        ]

    def steps_for(self, epochs: float) -> int:
        """An epoch consumes as many rows as the tasks hold."""
        rows_a_step = self.tasks_per_step * self.shares @ [sum(sizes) for sizes in self.sizes]
        return max(1, round(epochs * sum(task.size for task in self.tasks) / rows_a_step))


def validation_episodes(
    task: Task, place: int, *, count: int, support_rows: int, query_rows: int, seed: int
) -> list[Episode]:
    """Fixed episodes that no training setting changes, so that runs can be compared on them."""
    if task.size < 4:
        raise RaymetaError(
            f"Validation task {task.name!r} has {task.size} rows and needs 4: two to adapt to "
            "and two to score. Add rows or leave it out."
        )
    support = min(support_rows, task.size // 2)
    sizes = (support, min(query_rows, task.size - support))
    cost = task.cost(sizes)
    return [Episode(place, sizes, (_VALIDATION, seed, draw), cost) for draw in range(count)]
