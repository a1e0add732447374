"""Inner rates learned for each layer and step (Antoniou, Edwards and Storkey 2019)."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import nn

from raymeta.protocol import Model

RATES = "inner_rates.log_factors"  # the parameter's name in a model that has them


@dataclass(frozen=True)
class InnerSteps:
    """The steps that a model was meta-trained to adapt by."""

    lr: float
    count: int
    heads_only: bool


class LearnedRates(nn.Module):
    """Each rate is `inner.lr` times a factor that starts at 1. All heads share the last column."""

    def __init__(self, layers: Sequence[str], steps: int) -> None:
        super().__init__()
        self.columns = {layer: column for column, layer in enumerate(layers)}
        self.log_factors = nn.Parameter(torch.zeros(steps, len(layers) + 1))

    @classmethod
    def of(cls, model: Model, steps: int) -> LearnedRates:
        in_heads = head_parameters(model)
        names = [name for name, value in model.named_parameters() if value.requires_grad]
        layers = (_layer(name) for name in names if name not in in_heads and name != RATES)
        return cls(list(dict.fromkeys(layers)), steps)

    def column(self, parameter: str) -> int:
        return self.columns.get(_layer(parameter), -1)


def head_parameters(model: Model) -> set[str]:
    owned = {value for head in model.task_heads().values() for value in head.parameters()}
    return {name for name, value in model.named_parameters() if value in owned}


def _layer(parameter: str) -> str:
    return parameter.rpartition(".")[0]
