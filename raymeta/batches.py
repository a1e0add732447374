"""What the data layer hands to the models. Plain arrays, so neither imports the other."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum
from itertools import chain
from typing import Any

import numpy as np

Label = str | int | float | bool
# The columns of `Tokens.marks`. A word is named by its first piece's place in the row, or -1.
ROLE, WORD, PARENT = range(3)


class Role(IntEnum):
    OUTSIDE = 0  # of the sentence
    CONTEXT = 1
    TARGET = 2
    OTHER_TARGET = 3


def gather(offsets: np.ndarray, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For rows laid end to end: the places of the chosen rows' items, and their new offsets."""
    starts = offsets[rows]
    lengths = offsets[rows + 1] - starts
    taken = np.concatenate([[0], np.cumsum(lengths)])
    return np.repeat(starts - taken[:-1], lengths) + np.arange(taken[-1]), taken


@dataclass(frozen=True)
class Head:
    """What one output layer predicts: a class among `labels` or, without labels, a score."""

    name: str
    labels: tuple[Label, ...] | None
    dropout: float = 0.1
    # Scores are standardised for training, so that no task's scale outweighs the others.
    mean: float = 0.0
    scale: float = 1.0
    pairs: bool = False

    @property
    def width(self) -> int:
        return len(self.labels) if self.labels else 1


@dataclass(frozen=True)
class Tokens:
    """Tokenised rows laid end to end: row `i` is `ids[offsets[i]:offsets[i + 1]]`."""

    ids: np.ndarray
    segments: np.ndarray
    offsets: np.ndarray
    marks: np.ndarray | None = None  # for SSENM, a row for each token

    @classmethod
    def of(cls, encoded: Any, marks: np.ndarray | None = None) -> Tokens:
        """From a tokenizer's output."""
        return cls(
            np.fromiter(chain.from_iterable(encoded["input_ids"]), np.int32),
            np.fromiter(chain.from_iterable(encoded["token_type_ids"]), np.int8),
            np.cumsum([0, *map(len, encoded["input_ids"])]),
            marks,
        )

    @classmethod
    def joined(cls, chunks: Sequence[Tokens]) -> Tokens:
        marks = [own.marks for own in chunks if own.marks is not None]
        return cls(
            np.concatenate([own.ids for own in chunks]),
            np.concatenate([own.segments for own in chunks]),
            np.concatenate([[0], *(own.lengths for own in chunks)]).cumsum(),
            np.concatenate(marks) if marks else None,
        )

    def __len__(self) -> int:
        return len(self.offsets) - 1

    @property
    def lengths(self) -> np.ndarray:
        return np.diff(self.offsets)

    @property
    def owners(self) -> np.ndarray:
        """Each token's row."""
        return np.repeat(np.arange(len(self)), self.lengths)

    @property
    def positions(self) -> np.ndarray:
        """Each token's place in its row."""
        return np.arange(len(self.ids)) - self.offsets[self.owners]

    def take(self, rows: np.ndarray) -> Tokens:
        source, offsets = gather(self.offsets, rows)
        marks = None if self.marks is None else self.marks[source]
        return Tokens(self.ids[source], self.segments[source], offsets, marks)


@dataclass(frozen=True)
class TextBatch:
    """Rows for one head. `targets` holds class indices, or scores on their own scale."""

    tokens: Tokens
    targets: np.ndarray
    head: Head
    label_names: Tokens | None = None  # a row for each class

    def __len__(self) -> int:
        return len(self.targets)

    def take(self, rows: np.ndarray) -> TextBatch:
        return TextBatch(self.tokens.take(rows), self.targets[rows], self.head, self.label_names)


def pick(posts: np.ndarray | Tokens, rows: np.ndarray) -> np.ndarray | Tokens:
    return posts.take(rows) if isinstance(posts, Tokens) else posts[rows]


@dataclass(frozen=True)
class DayBatch:
    """Samples for the stock model. Each is a window of days, and windows share their days."""

    posts: np.ndarray | Tokens  # vectors, if the encoder is frozen
    offsets: np.ndarray  # day `i` has the posts `offsets[i]:offsets[i + 1]`
    prices: np.ndarray  # features, for each day
    windows: np.ndarray  # for each sample its days, oldest first; -1 before the first
    targets: np.ndarray  # the class of the next move, or -1
    ends: np.ndarray  # the date on which that move ends
    head: Head

    def __len__(self) -> int:
        return len(self.targets)

    def take(self, rows: np.ndarray) -> DayBatch:
        windows = self.windows[rows]
        days = np.unique(windows[windows >= 0])
        posts, offsets = gather(self.offsets, days)
        return DayBatch(
            pick(self.posts, posts),
            offsets,
            self.prices[days],
            np.where(windows < 0, -1, np.searchsorted(days, windows)),
            self.targets[rows],
            self.ends[rows],
            self.head,
        )
