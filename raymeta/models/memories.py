"""SSENM's target, semantic and syntactic memories (Xiang, Zhang and Li 2022)."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor, nn

from raymeta.batches import PARENT, ROLE, WORD, Role, Tokens
from raymeta.models.arrays import on_device
from raymeta.models.segments import segment_mean, segment_softmax, segment_sum

_ATTENTION_WIDTH = 100
_USUAL_WORDS = 16  # divides the sum over words, so that it starts no larger than the others
_MOST_ARCS, _MOST_WORDS = 8, 16  # beyond these, words are equally far from the target


@dataclass(frozen=True)
class Words:
    """The words of a batch's sentences, end to end."""

    means: Tensor  # of each word's pieces
    firsts: Tensor  # its first piece
    rows: np.ndarray
    roles: np.ndarray
    parents: np.ndarray  # -1 for a root
    row_count: int

    @classmethod
    def of(cls, states: Tensor, tokens: Tokens) -> Words:
        marks = tokens.marks
        assert marks is not None
        rows = tokens.owners
        starts, pieces = tokens.offsets[rows], np.flatnonzero(marks[:, WORD] >= 0)
        first, owners = np.unique((starts + marks[:, WORD])[pieces], return_inverse=True)
        parents = np.searchsorted(first, (starts + marks[:, PARENT])[first])
        pieces_at, owners_at, first_at = (
            on_device(own, states.device) for own in (pieces, owners, first)
        )
        return cls(
            segment_mean(states.index_select(0, pieces_at), owners_at, len(first)),
            states.index_select(0, first_at),
            rows[first],
            marks[first, ROLE],
            np.where(marks[first, PARENT] < 0, -1, parents),
            len(tokens),
        )

    def index(self, values: np.ndarray) -> Tensor:
        return on_device(values, self.means.device)

    def where(self, chosen: np.ndarray) -> tuple[Tensor, Tensor]:
        """The chosen words' vectors and rows."""
        places = np.flatnonzero(chosen)
        return self.means.index_select(0, self.index(places)), self.index(self.rows[places])

    def edges(self) -> tuple[np.ndarray, np.ndarray]:
        """Each word with itself and with each neighbour in the dependency graph."""
        every, children = np.arange(len(self.rows)), np.flatnonzero(self.parents >= 0)
        parents = self.parents[children]
        return np.concatenate([every, children, parents]), np.concatenate(
            [every, parents, children]
        )

    @cached_property
    def remoteness(self) -> np.ndarray:
        """The arcs from each word to its row's target, plus half the words."""
        before = np.flatnonzero(np.diff(self.rows) == 0)
        in_line = np.concatenate([before, before + 1]), np.concatenate([before + 1, before])
        return self._hops(*self.edges(), _MOST_ARCS) + self._hops(*in_line, _MOST_WORDS) / 2

    def _hops(self, nodes: np.ndarray, neighbours: np.ndarray, most: int) -> np.ndarray:
        hops = np.where(self.roles == Role.TARGET, 0, most).astype(np.float32)
        for _ in range(most):
            np.minimum.at(hops, nodes, hops[neighbours] + 1)
        return hops


class TargetMemory(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.linear = nn.Linear(width, width)
        nn.init.eye_(self.linear.weight)

    def forward(self, words: Words) -> Tensor:
        return self.linear(segment_mean(*words.where(words.roles == Role.TARGET), words.row_count))


class SemanticMemory(nn.Module):
    """Attention over the sentence's words, apart from its other targets."""

    def __init__(self, width: int, near: bool) -> None:
        super().__init__()
        self.near = near
        self.hidden = nn.Linear(width, _ATTENTION_WIDTH, bias=False)
        self.score = nn.Linear(_ATTENTION_WIDTH, 1, bias=False)

    def attention(self, words: Words) -> tuple[Tensor, Tensor, Tensor]:
        states, rows = words.where(read := words.roles != Role.OTHER_TARGET)
        scores = self.score(self.hidden(states).tanh())[:, 0]
        if self.near:
            scores = scores - words.index(words.remoteness[read])
        return segment_softmax(scores, rows, words.row_count), states, rows

    def forward(self, words: Words) -> Tensor:
        weights, states, rows = self.attention(words)
        return segment_sum(weights[:, None] * states, rows, words.row_count)


class SyntacticMemory(nn.Module):
    """One graph convolution, summed over the words. Without `weighted`, it is a plain GCN."""

    def __init__(self, width: int, weighted: bool, near: bool) -> None:
        super().__init__()
        self.weighted, self.near = weighted, near
        self.directions = nn.Linear(width, 3 * width, bias=False)  # left, self and right
        self.bias = nn.Parameter(torch.zeros(width))

    def edge_weights(self, words: Words) -> Tensor:
        nodes, neighbours = map(words.index, words.edges())
        states = words.firsts
        scores = states.new_zeros(len(nodes))
        if self.weighted:
            products = (states.index_select(0, nodes) * states.index_select(0, neighbours)).sum(1)
            scores = products / states.shape[1] ** 0.5  # unscaled, the self-loop takes it all
        return segment_softmax(scores, nodes, len(states))

    def forward(self, words: Words) -> Tensor:
        nodes, neighbours = words.edges()
        sent = self.directions(words.firsts).view(-1, len(self.bias))
        messages = sent.index_select(
            0, words.index(3 * neighbours + 1 + np.sign(neighbours - nodes))
        )
        weighted = self.edge_weights(words)[:, None] * messages
        updated = (segment_sum(weighted, words.index(nodes), len(words.rows)) + self.bias).relu()
        rows, count = words.index(words.rows), words.row_count
        if not self.near:
            return segment_sum(updated, rows, count) / _USUAL_WORDS
        shares = segment_softmax(words.index(-words.remoteness), rows, count)
        return segment_sum(shares[:, None] * updated, rows, count)
