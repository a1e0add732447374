"""Sentences in bins of one length, so that a few shapes fit all batches, as CUDA graphs need."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from raymeta.batches import Tokens
from raymeta.models.arrays import on_device, rounded_up

_SHORTEST_BIN = 128
_SIZES_AN_OCTAVE = 4


class Bins(NamedTuple):
    """The first four are [bins, length]. A token attends to those of its own row alone."""

    ids: Tensor
    segments: Tensor
    positions: Tensor
    owners: Tensor  # each token's row; filler belongs to one row past the last
    firsts: Tensor  # for each row, the slot of its first token

    def mask(self, heads: int) -> Tensor:
        """[bins * heads, length, length]."""
        owners = self.owners[:, None].expand(-1, heads, -1).flatten(0, 1)
        apart = owners[:, :, None] != owners[:, None, :]
        return torch.where(apart, -torch.inf, 0.0)


def in_bins(batches: Sequence[Tokens], device: torch.device) -> list[Bins]:
    """All in one shape."""
    longest = max(int(tokens.lengths.max()) for tokens in batches)
    length = max(_SHORTEST_BIN, rounded_up(longest, 1))
    firsts = [_first_slots(tokens.lengths, length) for tokens in batches]
    count = rounded_up(int(max(map(np.max, firsts))) // length + 1, _SIZES_AN_OCTAVE)
    return [_filled(*own, (count, length), device) for own in zip(batches, firsts, strict=True)]


def _first_slots(lengths: np.ndarray, length: int) -> np.ndarray:
    """Longest first, each row goes into the first bin with room for it."""
    filled, firsts = np.zeros_like(lengths), np.zeros_like(lengths)
    for row in np.argsort(-lengths, kind="stable"):
        place = np.argmax(filled + lengths[row] <= length)
        firsts[row] = place * length + filled[place]
        filled[place] += lengths[row]
    return firsts


def _filled(
    tokens: Tokens, firsts: np.ndarray, shape: tuple[int, int], device: torch.device
) -> Bins:
    grids = np.zeros((4, shape[0] * shape[1]), np.int64)
    grids[3] = len(tokens)
    owners, positions = tokens.owners, tokens.positions
    grids[:, firsts[owners] + positions] = tokens.ids, tokens.segments, positions, owners
    return Bins._make([*on_device(grids.reshape(4, *shape), device), on_device(firsts, device)])
