"""The inner loop: SGD steps on fast weights, by higher's differentiable optimiser."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import higher
import torch
from torch import Tensor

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


class InnerLoop:
    """Runs `model` on weights other than its own, which it never changes."""

    def __init__(
        self, model: Model, lr: float, precision: Precision = "auto", *, heads_only: bool = False
    ) -> None:
        self.model, self.lr, self.precision = model, lr, precision
        self.device = next(model.parameters()).device
        self.only = head_parameters(model) if heads_only else None

    def heads_only(self) -> "InnerLoop":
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
        # It also deep-copies the optimiser's parameters, so it gets empty stand-ins.
        stand_ins = [torch.empty(0) for _ in moving]
        rates = self._rates(weights, moving, rows.step)
        groups = [stand_ins] if len(rates) == 1 else [[stand_in] for stand_in in stand_ins]
        optimiser = higher.get_diff_optim(
            torch.optim.SGD([{"params": group} for group in groups]),
            stand_ins,
            override={"lr": rates},
            track_higher_grads=keep_graph,
        )
        stepped = optimiser.step(self.loss(weights, rows), [weights[name] for name in moving])
        return weights | dict(zip(moving, stepped, strict=True))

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

    def _rates(self, weights: Weights, names: Sequence[str], step: int) -> list[Any]:
        if RATES not in weights:
            return [self.lr]
        layout: Any = self.model.inner_rates
        rates = (self.lr * weights[RATES][min(step, len(weights[RATES]) - 1)].exp()).unbind()
        return [rates[layout.column(name)] for name in names]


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
