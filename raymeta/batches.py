"""What the data layer hands to the text model. Plain arrays, so neither imports the other."""

from dataclasses import dataclass

import numpy as np

Label = str | int | float | bool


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

    def __len__(self) -> int:
        return len(self.offsets) - 1

    @property
    def lengths(self) -> np.ndarray:
        return np.diff(self.offsets)

    def take(self, rows: np.ndarray) -> "Tokens":
        starts = self.offsets[rows]
        lengths = self.offsets[rows + 1] - starts
        offsets = np.concatenate([[0], np.cumsum(lengths)])
        source = np.repeat(starts - offsets[:-1], lengths) + np.arange(offsets[-1])
        return Tokens(self.ids[source], self.segments[source], offsets)


@dataclass(frozen=True)
class TextBatch:
    """Rows for one head. `targets` holds class indices, or scores on their own scale."""

    tokens: Tokens
    targets: np.ndarray
    head: Head
    label_names: Tokens | None = None  # a row for each class

    def __len__(self) -> int:
        return len(self.targets)

    def take(self, rows: np.ndarray) -> "TextBatch":
        return TextBatch(self.tokens.take(rows), self.targets[rows], self.head, self.label_names)
