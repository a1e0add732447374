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

    sources: Tensor  # for each padded (sentence, head, position), the packed (token, head)
    slots: Tensor  # the other way
    masks: list[Tensor]  # for each bucket [sentences * heads, 1, length]: 0, or -inf on padding


def packed_length(tokens: int) -> int:
    return rounded_up(-(-tokens // 16) * 16, 16)


def plan_buckets(offsets: np.ndarray, row_length: int, heads: int, device: torch.device) -> Buckets:
    lengths = np.diff(offsets)
    order = np.argsort(lengths, kind="stable")
    sources, masks = [], []
    slots = np.zeros(row_length * heads, np.int64)  # filler reads slot 0, and nothing reads it
    filled = 0
    cost = _CPU_BUCKET_COST if device.type == "cpu" else _GPU_BUCKET_COST
    for rows in np.split(order, _cuts(lengths[order], cost)):
        positions = np.arange(lengths[rows].max())
        real = positions < lengths[rows, None]
        tokens = offsets[rows, None] + positions * real
        source = (tokens[:, None] * heads + np.arange(heads)[:, None]).reshape(-1, len(positions))
        real = real.repeat(heads, 0)
        slots[source[real]] = filled + np.flatnonzero(real)
        filled += real.size
        sources.append(source.ravel())
        mask = np.where(real, np.float32(0), np.float32(-np.inf))
        masks.append(on_device(mask[:, None], device))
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
    _, heads, tokens, width = query.shape
    if isinstance(buckets, Tensor):
        q, k, v = (own.flatten(0, 1) for own in (query, key, value))
        attended = _attend(q, k, v, buckets, heads, scaling, dropout)
        return attended.view(query.shape).transpose(1, 2), None

    def by_bucket(states: Tensor) -> list[Tensor]:
        padded = states.transpose(1, 2).reshape(-1, width).index_select(0, buckets.sources)
        parts = padded.split([mask.numel() for mask in buckets.masks])
        return [own.view(len(m), -1, width) for own, m in zip(parts, buckets.masks, strict=True)]

    parts = [
        _attend(q, k, v, mask, heads, scaling, dropout).flatten(0, 1)
        for q, k, v, mask in zip(*map(by_bucket, (query, key, value)), buckets.masks, strict=True)
    ]
    return torch.cat(parts).index_select(0, buckets.slots).view(1, tokens, heads, width), None


def _attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor,
    heads: int,
    scaling: float,
    dropout: float,
) -> Tensor:
    """On [sentences * heads, length, width]."""
    if not torch.is_grad_enabled():  # the fused kernel has no second derivative
        q, k, v, m = (own.unflatten(0, (-1, heads)) for own in (query, key, value, mask))
        return nn.functional.scaled_dot_product_attention(
            q, k, v, m.to(q.dtype), dropout, scale=scaling
        ).flatten(0, 1)
    weights = torch.add(mask, query.bmm(key.mT), alpha=scaling).softmax(-1)
    return (kernels.dropout(weights, dropout) if dropout else weights).bmm(value)


AttentionInterface.register(PACKED_ATTENTION, packed_attention)
