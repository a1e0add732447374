"""Weights as flat float32 buffers: the shared body, any learned rates, and each head."""

from collections.abc import Iterable, Mapping

import torch
from torch import Tensor, nn

from raymeta.errors import RaymetaError
from raymeta.models.rates import RATES
from raymeta.protocol import Model

BODY, LEARNED_RATES = "body", "rates"
Blocks = dict[str, Tensor]


def blocks_for(heads: Iterable[str | None]) -> list[str]:
    """The blocks that tasks with these heads train."""
    return [BODY, LEARNED_RATES, *sorted({f"head/{head}" for head in heads if head is not None})]


class BlockLayout:
    """Where each trainable parameter lies. A tied parameter lies in one place."""

    def __init__(self, model: Model) -> None:
        owners: dict[nn.Parameter, str] = {}
        self.shapes: dict[str, dict[str, tuple[int, ...]]] = {BODY: {}, LEARNED_RATES: {}}
        for head, module in model.task_heads().items():
            block = blocks_for([head])[-1]
            self.shapes[block] = {}
            for parameter in module.parameters():
                owners[parameter] = BODY if parameter in owners else block
        for name, parameter in model.named_parameters():
            if not parameter.requires_grad:
                continue
            if parameter.dtype != torch.float32:
                raise RaymetaError(f"Parameter {name} is {parameter.dtype}. Call model.float().")
            block = LEARNED_RATES if name == RATES else owners.get(parameter, BODY)
            self.shapes[block][name] = tuple(parameter.shape)

    def size(self, block: str) -> int:
        return sum(torch.Size(shape).numel() for shape in self.shapes[block].values())

    def views(self, blocks: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """The parameters in `blocks` by name, sharing their memory."""
        named: dict[str, Tensor] = {}
        for block, flat in blocks.items():
            shapes = self.shapes[block]
            parts = flat.split([torch.Size(shape).numel() for shape in shapes.values()])
            named |= {
                name: part.view(shape)
                for (name, shape), part in zip(shapes.items(), parts, strict=False)
            }
        return named

    def zeros(self, blocks: Iterable[str], device: torch.device | None = None) -> Blocks:
        return {block: torch.zeros(self.size(block), device=device) for block in blocks}

    def flatten(self, model: Model) -> Blocks:
        """A copy of the model's weights, on its device."""
        blocks = self.zeros(self.shapes, next(model.parameters()).device)
        for name, view in self.views(blocks).items():
            view.copy_(model.get_parameter(name).detach())
        return blocks

    def attach(self, model: Model, blocks: Blocks) -> None:
        """Make the model's parameters views of `blocks`, so that writing a block sets them."""
        for name, view in self.views(blocks).items():
            model.get_parameter(name).data = view
