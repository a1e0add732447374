"""The two classes that a model and a task source extend to work with every algorithm."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from torch import Tensor, nn

from raymeta.errors import RaymetaError

# Whatever a task's `sample` returns and its model's `forward` takes. Tensors in it, also inside
# tuples, lists and dicts, are moved to the model's device.
Batch = Any


class Task(ABC):
    """A source of rows. It is pickled once and may be loaded by any actor."""

    name: str
    size: int  # rows; sets how often the task is drawn, and the largest episode
    head: str | None = None  # a key of the model's `task_heads`
    weight: float = 1.0  # multiplies how often it is drawn
    row_cost: float = 1.0  # work for one row, relative to other tasks; balances the actors
    batch_cost: float = 0.0  # work for a batch of any size, in the same unit

    def cost(self, sizes: Sequence[int]) -> float:
        return sum(sizes) * self.row_cost + len(sizes) * self.batch_cost

    @abstractmethod
    def sample(self, rng: np.random.Generator, sizes: Sequence[int]) -> list[Batch]:
        """One batch for each size, with no row in two of them. Draw only from `rng`."""

    def score(self, outputs: Any, batch: Batch) -> float | None:
        """A validation score, higher being better. None stands for minus the loss."""
        return None


class Model(nn.Module, ABC):
    """A module whose `forward` takes a batch. Only `forward` and `loss` are required."""

    @abstractmethod
    def forward(self, batch: Batch) -> Any:
        """The outputs for a batch. Only this method runs with the adapted weights."""

    @abstractmethod
    def loss(self, outputs: Any, batch: Batch) -> Tensor:
        """The mean loss of the batch's rows."""

    def task_heads(self) -> Mapping[str, nn.Module]:
        """Submodules that travel and move only in steps that draw a task naming them."""
        return {}

    def narrow(self, batches: Sequence[Batch]) -> tuple[Sequence[Batch], Mapping[str, Tensor]]:
        """Keep the unused rows of lookup tables out of an episode.

        Returns the rows in use by parameter name, and the batches re-indexed to those rows.
        """
        return batches, {}

    def fixed(self, batches: Sequence[Batch]) -> Sequence[Batch] | None:
        """The batches as tensors of a few recurring shapes, so that a GPU can replay the episode.

        Anything else in them must be hashable. `forward` and `loss` must then neither read a value
        back from the device nor copy one to it.
        """
        return None

    def for_new_task(self, support: Batch) -> Model:
        """The model to adapt to a held-out task. This one must stay unchanged."""
        return self

    def varied(self, batch: Batch, rng: np.random.Generator) -> Batch:
        """The batch as fine-tuning sees it, row for row."""
        return batch

    def closed_form_loss(self, outputs: Sequence[Any], batches: Sequence[Batch]) -> Tensor:
        """For `r2d2`: the loss of each row under a head that is solved for on all the others."""
        raise RaymetaError(f"r2d2 needs {type(self).__name__} to define closed_form_loss.")

    def graph_bytes(self, batch: Batch) -> int:
        """Memory that one differentiable inner step keeps. Guides `inner.recompute: auto`."""
        return 0
