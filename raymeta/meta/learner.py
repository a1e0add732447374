"""Runs episodes on one device and sums their gradients. An actor is a thin shell around this."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from raymeta.errors import RaymetaError
from raymeta.meta.algorithms import ALGORITHMS, RECOMPUTED, Algorithm
from raymeta.meta.blocks import BlockLayout, Blocks, blocks_for
from raymeta.meta.devices import Precision, Seed, is_out_of_memory
from raymeta.meta.episodes import Episode
from raymeta.meta.inner import InnerLoop, SeededBatch, Weights, leaves
from raymeta.meta.replaying import Lane, Outputs
from raymeta.models.arrays import rounded_up
from raymeta.models.rates import InnerSteps
from raymeta.protocol import Batch, Model, Task

MEMORY_REMEDY = "Lower inner.batch_size, max_length or workers, or set inner.recompute=true."
_LANES = 4  # episodes that one GPU runs side by side, memory permitting
_FEWEST_ROWS = 2048
_LOSS = ".loss"  # no parameter has such a name

Rows = Mapping[str, Tensor]  # for each narrowed table, the rows in use


@dataclass(frozen=True)
class LearnerSettings:
    algorithm: str
    inner_lr: float
    inner_steps: int
    recompute: bool | Literal["auto"] = "auto"
    precision: Precision = "auto"
    cuda_graphs: bool = False

    @property
    def steps_to_adapt(self) -> InnerSteps:
        """How the trained model takes a new task, in validation and in `adapt` alike."""
        count = 0 if self.algorithm == "r2d2" else self.inner_steps
        return InnerSteps(self.inner_lr, count, heads_only=self.algorithm == "anil")


@dataclass(frozen=True)
class Validation:
    score: float
    loss: float


class _Begun(NamedTuple):
    blocks: Sequence[str]
    rows: Rows
    outputs: Outputs  # the loss and the gradients, which a GPU may still be computing


def _narrowed(weights: Mapping[str, Tensor], rows: Rows) -> Weights:
    used = {name: weights[name].index_select(0, index) for name, index in rows.items()}
    return leaves({**weights, **used})


def _padded(index: Tensor) -> Tensor:
    """To a size that recurs, with copies of row 0 that nothing reads."""
    size = max(_FEWEST_ROWS, rounded_up(len(index), 1))
    return torch.nn.functional.pad(index, (0, size - len(index)))


@contextmanager
def _unless_out_of_memory() -> Iterator[None]:
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if not is_out_of_memory(error):
            raise


@contextmanager
def _naming_lack_of_memory(task: Task) -> Iterator[None]:
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if not is_out_of_memory(error):
            raise
        raise RaymetaError(f"Task {task.name!r} ran out of memory. {MEMORY_REMEDY}") from error


class Learner:
    def __init__(self, model: Model, settings: LearnerSettings, memory_bytes: int) -> None:
        """`memory_bytes` is what an episode's graphs may take before it is recomputed."""
        self.model, self.settings, self.memory_bytes = model, settings, memory_bytes
        self.inner = InnerLoop(model, settings.inner_lr, settings.precision)
        self.layout = BlockLayout(model)
        self.weights = self.layout.flatten(model)
        self.layout.attach(model, self.weights)
        self.replays = settings.cuda_graphs and self.inner.device.type == "cuda"
        self.lanes = [Lane(self.inner.device) for _ in range(_LANES if self.replays else 0)]

    def add_gradients(
        self, work: Sequence[tuple[Task, Episode]], sums: Blocks
    ) -> list[float | None]:
        """Add the episodes' gradients to `sums`, in order, and return their losses.

        Where either is not finite, nothing is added and the loss is None.
        """
        self.model.train()
        losses: list[float | None] = []
        begun: list[_Begun] = []
        for count, (task, episode) in enumerate(work, 1):
            with _naming_lack_of_memory(task):
                begun.append(self._begin(task, episode, len(begun)))
            if len(begun) >= len(self.lanes) or count == len(work):
                if self.replays:
                    torch.cuda.synchronize()
                losses += [self._add(own, sums) for own in begun]
                begun.clear()
        return losses

    def validate(self, task: Task, episode: Episode) -> Validation:
        """Adapt to the support rows without dropout, then score the query rows."""
        with _naming_lack_of_memory(task):
            return self._validate(task, episode)

    def _begin(self, task: Task, episode: Episode, lane: int) -> _Begun:
        rng = np.random.default_rng(episode.key)
        blocks = blocks_for([task.head])
        batches, rows = self.model.narrow(self._moved(task.sample(rng, episode.sizes)))
        seeds = [int(rng.integers(2**63)) for _ in batches]
        works = [partial(self._differentiate, own, blocks) for own in self._attempts(batches)]
        if self.replays and (fixed := self.model.fixed(batches)):
            del self.lanes[self._room_for(batches) :]
            batches, rows = fixed, {name: _padded(index) for name, index in rows.items()}
            if lane < len(self.lanes):
                with _unless_out_of_memory():
                    outputs = self.lanes[lane].start(task.head, works[0], (batches, rows), seeds)
                    return _Begun(blocks, rows, outputs)
                self.lanes.clear()
        for work in works[:-1]:
            with _unless_out_of_memory():
                return _Begun(blocks, rows, work((batches, rows), seeds))
        return _Begun(blocks, rows, works[-1]((batches, rows), seeds))

    def _differentiate(
        self,
        algorithm: Algorithm,
        blocks: Sequence[str],
        inputs: tuple[Sequence[Batch], Rows],
        seeds: Sequence[Seed],
    ) -> Outputs:
        batches, rows = inputs
        start = _narrowed(self._views(self.weights, blocks), rows)
        *support, query = map(SeededBatch, batches, seeds, range(len(batches)), strict=True)
        loss, grads = algorithm(self.inner, start, support, query)
        finite = torch.isfinite(loss + torch.nn.utils.get_total_norm(grads.values()))
        return grads | {_LOSS: loss.where(finite, torch.nan)}

    def _add(self, begun: _Begun, sums: Blocks) -> float | None:
        blocks, rows, outputs = begun
        if np.isnan(loss := float(outputs[_LOSS])):
            return None
        totals = self._views(sums, blocks)
        for name, index in rows.items():
            totals.pop(name).index_add_(0, index, outputs[name])
        torch._foreach_add_(list(totals.values()), [outputs[name] for name in totals])
        return loss

    def _views(self, flat: Blocks, blocks: Sequence[str]) -> Weights:
        return self.layout.views({block: flat[block] for block in blocks})

    def _validate(self, task: Task, episode: Episode) -> Validation:
        support, query = self._moved(task.sample(np.random.default_rng(episode.key), episode.sizes))
        model = self.model.for_new_task(support).eval()
        wanted = self.settings.steps_to_adapt
        inner = InnerLoop(model, wanted.lr, self.settings.precision, heads_only=wanted.heads_only)
        weights = {name: value for name, value in model.named_parameters() if value.requires_grad}
        (support, query), rows = model.narrow([support, query])
        steps = [SeededBatch(support, 0, step) for step in range(wanted.count)]
        adapted = inner.adapt(_narrowed(weights, rows), steps, keep_graph=False)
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

    def _room_for(self, batches: Sequence[Batch]) -> int:
        """In lanes. Recomputing draws twice from one seed, which a recording cannot."""
        if self._attempts(batches)[0] in RECOMPUTED.values():
            return 0
        return self.memory_bytes // max(1, self.episode_bytes(batches))

    def _moved(self, batches: Sequence[Batch]) -> list[Batch]:
        return tree_map_only(Tensor, lambda value: value.to(self.inner.device), list(batches))

    def _attempts(self, batches: Sequence[Batch]) -> list[Algorithm]:
        """The algorithm, and what to try next should it run out of memory."""
        name, recompute = self.settings.algorithm, self.settings.recompute
        fast, frugal = ALGORITHMS[name], RECOMPUTED.get(name)
        if frugal is None or recompute is False:
            return [fast]
        if recompute is True or sum(map(self.model.graph_bytes, batches)) > self.memory_bytes:
            return [frugal]
        return [fast, frugal]
