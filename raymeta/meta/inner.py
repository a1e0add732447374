"""The inner loop: SGD steps on fast weights, by higher's differentiable optimiser."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import higher
import torch
from torch import Tensor

from raymeta.meta.devices import Precision, autocast, seeded
from raymeta.protocol import Batch, Model

Weights = dict[str, Tensor]


@dataclass(frozen=True)
class SeededBatch:
    """A batch with the seed of its dropout and mixup, so that a step can be replayed."""

    batch: Batch
    seed: int


class InnerLoop:
    """Runs `model` on weights other than its own, which it never changes."""

    def __init__(self, model: Model, lr: float, precision: Precision = "auto") -> None:
        self.model, self.lr, self.precision = model, lr, precision
        self.device = next(model.parameters()).device

    def outputs(self, weights: Weights, rows: SeededBatch) -> Any:
        # cuDNN's recurrent layers, like fused attention, have no second derivative.
        with (
            seeded(self.device, rows.seed),
            autocast(self.device, self.precision),
            torch.backends.cudnn.flags(enabled=False),
            torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH),
        ):
            return torch.func.functional_call(self.model, weights, (rows.batch,))

    def loss(self, weights: Weights, rows: SeededBatch) -> Tensor:
        return self.model.loss(self.outputs(weights, rows), rows.batch)

    def step(self, weights: Weights, rows: SeededBatch, *, keep_graph: bool) -> Weights:
        """One step. With `keep_graph`, the result is a differentiable function of `weights`."""
        # higher deep-copies the optimiser's parameters, so it gets empty stand-ins.
        stand_ins = [torch.empty(0) for _ in weights]
        optimiser = higher.get_diff_optim(
            torch.optim.SGD(stand_ins, lr=self.lr), stand_ins, track_higher_grads=keep_graph
        )
        stepped = optimiser.step(self.loss(weights, rows), params=weights.values())
        return dict(zip(weights, stepped, strict=True))

    def adapt(
        self, weights: Weights, support: Sequence[SeededBatch], *, keep_graph: bool
    ) -> Weights:
        for rows in support:
            weights = self.step(weights, rows, keep_graph=keep_graph)
        return weights


def leaves(weights: Mapping[str, Tensor]) -> Weights:
    return {name: value.detach().requires_grad_() for name, value in weights.items()}


def gradient(loss: Tensor, weights: Weights) -> Weights:
    """Weights that the loss does not depend on, such as a pooler's, get zeros."""
    grads = torch.autograd.grad(loss, list(weights.values()), materialize_grads=True)
    return dict(zip(weights, grads, strict=True))


def pull_back(grads: Weights, stepped: Weights, start: Weights) -> Weights:
    """Turn a gradient with respect to `stepped` into one with respect to `start`."""
    pulled = torch.autograd.grad(
        list(stepped.values()), list(start.values()), [grads[name] for name in stepped]
    )
    return dict(zip(start, pulled, strict=True))
