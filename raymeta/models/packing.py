"""Attention for sentences packed into one row, so that no other layer computes on padding."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import AttentionInterface

from raymeta.models import kernels
from raymeta.models.arrays import on_device, rounded_up

PACKED_ATTENTION = "raymeta_packed"
# One more bucket costs about as much as this many attention scores. A GPU pays for each launch.
_CPU_BUCKET_COST, _GPU_BUCKET_COST = 1_500, 200_000


@dataclass(frozen=True)
class Buckets:
    """Sentences of similar length, padded together for attention alone."""

    sources: Tensor  # for each padded slot, the packed token that fills it
    slots: Tensor  # for each packed token, its padded slot
    masks: list[Tensor]  # for each bucket [sentences, 1, 1, length]: 0, or -inf on padding


def packed_length(tokens: int) -> int:
    return rounded_up(-(-tokens // 16) * 16, 16)


def plan_buckets(offsets: np.ndarray, row_length: int, device: torch.device) -> Buckets:
    lengths = np.diff(offsets)
    order = np.argsort(lengths, kind="stable")
    sources, masks = [], []
    slots = np.zeros(row_length, dtype=np.int64)  # filler tokens read slot 0; nothing reads them
    filled = 0
    cost = _CPU_BUCKET_COST if device.type == "cpu" else _GPU_BUCKET_COST
    for rows in np.split(order, _cuts(lengths[order], cost)):
        positions = np.arange(lengths[rows].max())
        real = positions < lengths[rows, None]
        source = offsets[rows, None] + positions * real
        slots[source[real]] = filled + np.flatnonzero(real)
        filled += real.size
        sources.append(source.ravel())
        mask = np.where(real, np.float32(0), np.float32(-np.inf))
        masks.append(on_device(mask[:, None, None, :], device))
    return Buckets(
        on_device(np.concatenate(sources), device),
        on_device(slots, device),
        masks,
    )


def _cuts(ascending: np.ndarray, bucket_cost: int) -> list[int]:
    """Where to cut sorted lengths: split again for as long as it saves enough padding."""
    savings = np.arange(1, len(ascending) + 1) * (ascending[-1] ** 2 - ascending**2)
    if savings.max() <= bucket_cost:
        return []
    cut = int(savings.argmax()) + 1
    later = [cut + index for index in _cuts(ascending[cut:], bucket_cost)]
    return [*_cuts(ascending[:cut], bucket_cost), cut, *later]


def packed_attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    buckets: Buckets | Tensor,
    scaling: float,
    dropout: float = 0.0,
    **unused: Any,
) -> tuple[Tensor, None]:
    """From [1, heads, tokens, width] to [1, tokens, heads, width], as transformers expects.

    Tokens that already lie in bins come with just their mask.
    """
    if isinstance(buckets, Tensor):
        return _attend(query, key, value, buckets, scaling, dropout).transpose(1, 2), None
    _, heads, tokens, width = query.shape
    shapes = [(len(mask), mask.shape[-1], heads, width) for mask in buckets.masks]

    def by_bucket(states: Tensor) -> list[Tensor]:
        padded = states.transpose(1, 2).reshape(tokens, -1).index_select(0, buckets.sources)
        parts = padded.split([sentences * length for sentences, length, *_ in shapes])
        return [part.view(shape).transpose(1, 2) for part, shape in zip(parts, shapes, strict=True)]

    attended = [
        _attend(q, k, v, mask, scaling, dropout).transpose(1, 2).reshape(-1, heads * width)
        for q, k, v, mask in zip(*map(by_bucket, (query, key, value)), buckets.masks, strict=True)
    ]
    return torch.cat(attended).index_select(0, buckets.slots).view(1, tokens, heads, width), None


def _attend(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor, scaling: float, dropout: float
) -> Tensor:
    if not torch.is_grad_enabled():  # the fused kernel has no second derivative
        return nn.functional.scaled_dot_product_attention(
            query, key, value, mask.to(query.dtype), dropout, scale=scaling
        )
    weights = torch.add(mask, query @ key.transpose(2, 3), alpha=scaling).softmax(-1)
    return (kernels.dropout(weights, dropout) if dropout else weights) @ value


AttentionInterface.register(PACKED_ATTENTION, packed_attention)
