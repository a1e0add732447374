"""Runs episodes on one device and sums their gradients. An actor is a thin shell around this."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Literal

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from raymeta.errors import RaymetaError
from raymeta.meta.algorithms import ALGORITHMS, RECOMPUTED, Algorithm
from raymeta.meta.blocks import BlockLayout, Blocks, blocks_for
from raymeta.meta.devices import Precision, is_out_of_memory
from raymeta.meta.episodes import Episode
from raymeta.meta.inner import InnerLoop, SeededBatch, Weights, leaves
from raymeta.models.rates import InnerSteps
from raymeta.protocol import Batch, Model, Task

MEMORY_REMEDY = "Lower inner.batch_size, max_length or workers, or set inner.recompute=true."


@dataclass(frozen=True)
class LearnerSettings:
    algorithm: str
    inner_lr: float
    inner_steps: int
    recompute: bool | Literal["auto"] = "auto"
    precision: Precision = "auto"

    @property
    def steps_to_adapt(self) -> InnerSteps:
        """How the trained model takes a new task, in validation and in `adapt` alike."""
        count = 0 if self.algorithm == "r2d2" else self.inner_steps
        return InnerSteps(self.inner_lr, count, heads_only=self.algorithm == "anil")


@dataclass(frozen=True)
class Validation:
    score: float
    loss: float


@contextmanager
def _naming_lack_of_memory(task: Task) -> Iterator[None]:
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if is_out_of_memory(error):
            raise RaymetaError(f"Task {task.name!r} ran out of memory. {MEMORY_REMEDY}") from error
        raise


class Learner:
    def __init__(self, model: Model, settings: LearnerSettings, memory_bytes: int) -> None:
        """`memory_bytes` is what an episode's graphs may take before it is recomputed."""
        self.model, self.settings, self.memory_bytes = model, settings, memory_bytes
        self.inner = InnerLoop(model, settings.inner_lr, settings.precision)
        self.layout = BlockLayout(model)
        self.weights = self.layout.flatten(model)
        self.layout.attach(model, self.weights)

    def add_gradient(self, task: Task, episode: Episode, sums: Blocks) -> float | None:
        """Add an episode's gradient to `sums` and return its loss.

        If either is not finite, nothing is added and the result is None.
        """
        with _naming_lack_of_memory(task):
            return self._add_gradient(task, episode, sums)

    def validate(self, task: Task, episode: Episode) -> Validation:
        """Adapt to the support rows without dropout, then score the query rows."""
        with _naming_lack_of_memory(task):
            return self._validate(task, episode)

    def _add_gradient(self, task: Task, episode: Episode, sums: Blocks) -> float | None:
        self.model.train()
        rng = np.random.default_rng(episode.key)
        blocks = blocks_for([task.head])
        start, batches, rows = self._narrowed(
            self.model,
            self.layout.views({block: self.weights[block] for block in blocks}),
            task.sample(rng, episode.sizes),
        )
        seeded = [
            SeededBatch(batch, int(rng.integers(2**63)), step) for step, batch in enumerate(batches)
        ]
        loss, grads = self._differentiate(start, seeded)
        norm = torch.nn.utils.get_total_norm(grads.values())
        if not torch.isfinite(loss + norm):
            return None
        for name, total in self.layout.views({block: sums[block] for block in blocks}).items():
            if name in rows:
                total.index_add_(0, rows[name], grads[name])
            else:
                total.add_(grads[name])
        return float(loss)

    def _validate(self, task: Task, episode: Episode) -> Validation:
        support, query = self._moved(task.sample(np.random.default_rng(episode.key), episode.sizes))
        model = self.model.for_new_task(support).eval()
        wanted = self.settings.steps_to_adapt
        inner = InnerLoop(model, wanted.lr, self.settings.precision, heads_only=wanted.heads_only)
        weights = {name: value for name, value in model.named_parameters() if value.requires_grad}
        start, (support, query), _ = self._narrowed(model, weights, [support, query])
        steps = [SeededBatch(support, 0, step) for step in range(wanted.count)]
        adapted = inner.adapt(start, steps, keep_graph=False)
        with torch.no_grad():
            outputs = inner.outputs(adapted, SeededBatch(query, 0))
            loss = float(model.loss(outputs, query))
        score = task.score(outputs, query) if np.isfinite(loss) else np.nan
        return Validation(-loss if score is None else score, loss)

    def episode_bytes(self, batches: Sequence[Batch]) -> int:
        """An estimate of the memory that an episode's graphs take."""
        graphs = [self.model.graph_bytes(batch) for batch in batches]
        name = self.settings.algorithm
        if self._attempts(batches)[0] is RECOMPUTED.get(name):
            return 2 * max(graphs)
        if name == "maml":
            return sum(graphs)
        return (sum(graphs) if name in ("anil", "r2d2") else max(graphs)) // 2

    def _narrowed(
        self, model: Model, weights: Mapping[str, Tensor], batches: Sequence[Batch]
    ) -> tuple[Weights, Sequence[Batch], Mapping[str, Tensor]]:
        batches, rows = model.narrow(self._moved(batches))
        used = {name: weights[name].index_select(0, index) for name, index in rows.items()}
        return leaves({**weights, **used}), batches, rows

    def _moved(self, batches: Sequence[Batch]) -> list[Batch]:
        return tree_map_only(Tensor, lambda value: value.to(self.inner.device), list(batches))

    def _differentiate(self, start: Weights, batches: list[SeededBatch]) -> tuple[Tensor, Weights]:
        *hopeful, last = self._attempts([rows.batch for rows in batches])
        for algorithm in hopeful:
            try:
                return algorithm(self.inner, start, batches[:-1], batches[-1])
            except (MemoryError, RuntimeError) as error:
                if not is_out_of_memory(error):
                    raise
        return last(self.inner, start, batches[:-1], batches[-1])

    def _attempts(self, batches: Sequence[Batch]) -> list[Algorithm]:
        """The algorithm, and what to try next should it run out of memory."""
        name, recompute = self.settings.algorithm, self.settings.recompute
        fast, frugal = ALGORITHMS[name], RECOMPUTED.get(name)
        if frugal is None or recompute is False:
            return [fast]
        if recompute is True or sum(map(self.model.graph_bytes, batches)) > self.memory_bytes:
            return [frugal]
        return [fast, frugal]
