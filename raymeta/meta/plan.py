"""All that a run will do, worked out before it starts."""

from collections.abc import Sequence
from dataclasses import dataclass

from raymeta.meta.episodes import Episode, Sampler
from raymeta.meta.learner import LearnerSettings
from raymeta.meta.update import Schedule
from raymeta.protocol import Task


@dataclass(frozen=True)
class Plan:
    tasks: Sequence[Task]  # the training tasks, then the held-out ones
    sampler: Sampler
    schedule: Schedule
    learner: LearnerSettings
    validation_episodes: Sequence[Episode]
    validation_steps: frozenset[int]
