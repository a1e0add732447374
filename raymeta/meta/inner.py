"""The inner loop: SGD steps on fast weights, by higher's differentiable optimiser."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import higher
import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from raymeta.meta.devices import Precision, Seed, autocast, seeded
from raymeta.models.rates import RATES, head_parameters
from raymeta.protocol import Batch, Model

Weights = dict[str, Tensor]


@dataclass(frozen=True)
class SeededBatch:
    """A batch with the seed of its dropout and mixup, so that a step can be replayed."""

    batch: Batch
    seed: Seed
    step: int = 0  # its place in the episode, which picks the learned rates


class _Descent(higher.optim.DifferentiableOptimizer):
    """SGD on a loss that is already multiplied by minus the rate.

    higher's own multiplies every gradient instead: two more passes over the weights, and a copy.
    """

    def __init__(self, count: int, keep_graph: bool) -> None:
        places = list(range(count))  # stand in for the weights, which higher would deep-copy
        template = SimpleNamespace(param_groups=[{"params": places}], state={})
        super().__init__(
            template,
            places,
            track_higher_grads=keep_graph,
            grad_callback=lambda grads: [[grad] for grad in grads],  # to free each once it is used
        )

    def _update(self, grouped_grads: list[list[list[Tensor | None]]], **unused: Any) -> None:
        (group,), (boxes,) = self.param_groups, grouped_grads
        weights, factors = group["params"], group["factors"]
        for place, box in enumerate(boxes):
            if (grad := box.pop()) is not None:
                weights[place] = weights[place] + (grad * factors[place] if factors else grad)


class InnerLoop:
    """Runs `model` on weights other than its own, which it never changes."""

    def __init__(
        self, model: Model, lr: float, precision: Precision = "auto", *, heads_only: bool = False
    ) -> None:
        self.model, self.lr, self.precision = model, lr, precision
        self.device = next(model.parameters()).device
        self.only = head_parameters(model) if heads_only else None

    def heads_only(self) -> InnerLoop:
        return InnerLoop(self.model, self.lr, self.precision, heads_only=True)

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
        # higher differentiates all that it is given, so what stays still is left out.
        moving = [name for name in weights if name != RATES and name in (self.only or weights)]
        stepped = _Descent(len(moving), keep_graph).step(
            -self.lr * self.loss(weights, rows),
            [weights[name] for name in moving],
            override={"factors": [self._factors(weights, moving, rows.step)]},
        )
        return weights | dict(zip(moving, stepped, strict=True))

    def pull_back(self, grads: Weights, weights: Weights, rows: SeededBatch) -> Weights:
        """Turn a gradient at the weights after a step on `rows` into one at `weights`."""
        start = leaves(weights)
        # Only the graph is needed, so the stepped weights themselves are let go.
        ends = list(map(get_gradient_edge, self.step(start, rows, keep_graph=True).values()))
        pulled = torch.autograd.grad(ends, list(start.values()), [grads[name] for name in start])
        return dict(zip(start, pulled, strict=True))

    def adapt(
        self, weights: Weights, support: Sequence[SeededBatch], *, keep_graph: bool
    ) -> Weights:
        for rows in support:
            weights = self.step(weights, rows, keep_graph=keep_graph)
        return weights

    def adapted_model(self, support: Sequence[Batch]) -> Model:
        """A copy of the model after a step on each batch, without dropout."""
        model = copy.deepcopy(self.model).eval()
        loop = InnerLoop(model, self.lr, self.precision, heads_only=bool(self.only))
        start = leaves({name: p for name, p in model.named_parameters() if p.requires_grad})
        steps = [SeededBatch(batch, step, step) for step, batch in enumerate(support)]
        for name, value in loop.adapt(start, steps, keep_graph=False).items():
            model.get_parameter(name).data = value.detach()
        return model

    def _factors(self, weights: Weights, names: Sequence[str], step: int) -> list[Tensor] | None:
        """Each weight's learned rate, as a multiple of `lr`."""
        if RATES not in weights:
            return None
        layout: Any = self.model.inner_rates
        factors = weights[RATES][min(step, len(weights[RATES]) - 1)].exp().unbind()
        return [factors[layout.column(name)] for name in names]


def leaves(weights: Mapping[str, Tensor]) -> Weights:
    return {name: value.detach().requires_grad_() for name, value in weights.items()}


def gradient(loss: Tensor, weights: Weights) -> Weights:
    """Weights that the loss does not depend on, such as a pooler's, get zeros."""
    grads = torch.autograd.grad(loss, list(weights.values()), materialize_grads=True)
    return dict(zip(weights, grads, strict=True))
