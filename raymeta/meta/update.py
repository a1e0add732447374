"""The outer update: Adamax with clipping, warm-up and linear decay. It knows no transport."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.optim.adamax import adamax

from raymeta.meta.blocks import LEARNED_RATES, Blocks

# On a CPU, Adamax's passes over a slice this long stay in the cache.
_CPU_SLICE = 2**16
State = dict[str, Tensor]


@dataclass(frozen=True)
class Schedule:
    lr: float
    steps: int
    warmup: float  # a share of the steps
    clip_norm: float
    rates_lr: float = 0.0  # for the logarithms of learned inner rates, which have far to go

    def rate(self, step: int, block: str | None = None) -> float:
        """The rate of step 1, 2, ... `steps`. Neither the first nor the last is wasted on 0."""
        warm = max(1, round(self.warmup * self.steps))
        peak = self.rates_lr if block == LEARNED_RATES else self.lr
        return peak * min(step / warm, (self.steps - step + 1) / (self.steps - warm + 1))


def initial_state(weights: Blocks) -> State:
    state = {}
    for block, flat in weights.items():
        state[f"weights/{block}"] = flat
        state[f"mean/{block}"] = torch.zeros_like(flat)
        state[f"peak/{block}"] = torch.zeros_like(flat)
        state[f"updates/{block}"] = torch.zeros(())
    return state


def weights_of(state: State) -> Blocks:
    return {
        key.removeprefix("weights/"): flat
        for key, flat in state.items()
        if key.startswith("weights/")
    }


class OuterUpdate:
    """Holds the master weights and Adamax's moments, and changes them in place."""

    def __init__(self, state: State, schedule: Schedule) -> None:
        self.state, self.schedule = state, schedule
        self.weights = weights_of(state)

    def apply(self, step: int, sums: Mapping[str, Tensor], episodes: int) -> float:
        """Step along the mean of `episodes` summed gradients, and return its norm.

        A block without a gradient, such as a head that was not drawn, keeps still.
        """
        if not episodes:
            return 0.0
        norms = [torch.linalg.vector_norm(part) for flat in sums.values() for part in _slices(flat)]
        norm = float(torch.stack(norms).double().norm()) / episodes
        factor = min(1.0, self.schedule.clip_norm / (norm + 1e-6)) / episodes
        for block, flat in sums.items():
            updates = self.state[f"updates/{block}"]
            buffers = [self.state[f"{kind}/{block}"] for kind in ("weights", "mean", "peak")]
            for grad, weight, mean, peak in zip(*map(_slices, [flat, *buffers]), strict=True):
                adamax(
                    [weight],
                    [grad * factor],
                    [mean],
                    [peak],
                    [updates.to("cpu", copy=True)],
                    foreach=False,
                    lr=self.schedule.rate(step, block),
                    beta1=0.9,
                    beta2=0.999,
                    eps=1e-8,
                    weight_decay=0.0,
                )
            updates += 1
        return norm


def _slices(flat: Tensor) -> tuple[Tensor, ...]:
    return flat.split(_CPU_SLICE) if flat.is_cpu else (flat,)
