"""Sums, means and softmaxes over groups of rows, differentiable to any order."""

import torch
from torch import Tensor


def segment_sum(values: Tensor, owners: Tensor, count: int) -> Tensor:
    return values.new_zeros(count, *values.shape[1:]).index_add(0, owners, values)


def segment_mean(values: Tensor, owners: Tensor, count: int) -> Tensor:
    """Zero for a group with no rows."""
    sizes = segment_sum(values.new_ones(len(values), 1), owners, count)
    return segment_sum(values, owners, count) / sizes.clamp(min=1)


def segment_softmax(scores: Tensor, owners: Tensor, count: int) -> Tensor:
    scores = scores.to(torch.promote_types(scores.dtype, torch.float32))
    peaks = scores.new_zeros(count).scatter_reduce(
        0, owners, scores.detach(), "amax", include_self=False
    )
    weights = (scores - peaks.index_select(0, owners)).exp()
    return weights / segment_sum(weights, owners, count).index_select(0, owners)
