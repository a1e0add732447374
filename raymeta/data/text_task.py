"""Tokenised rows as a task. Every actor imports this, so it needs no pandas."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import xxhash

from raymeta.batches import TextBatch
from raymeta.metrics import decode, measure
from raymeta.protocol import Task


class TextTask(Task):
    batch_cost = 100  # a step's passes over the weights take as long as this many tokens

    def __init__(self, name: str, rows: TextBatch, metric: str | None = None) -> None:
        self.name, self.rows, self.size, self.head = name, rows, len(rows), rows.head.name
        self.metric = metric or ("accuracy" if rows.head.labels else "pearson")
        self.row_cost = len(rows.tokens.ids) / max(1, len(rows))

    def sample(self, rng: np.random.Generator, sizes: Sequence[int]) -> list[TextBatch]:
        drawn = rng.choice(self.size, sum(sizes), replace=False)
        return [self.rows.take(places) for places in np.split(drawn, np.cumsum(sizes)[:-1])]

    def score(self, outputs: Any, batch: TextBatch) -> float:
        predicted = decode(outputs.logits.cpu().numpy(), batch.head)
        return measure(batch.targets, predicted, batch.head)[self.metric] or 0.0

    def fingerprint(self) -> str:
        digest = xxhash.xxh3_64(repr(self.rows.head).encode())
        tokens = self.rows.tokens
        for array in (tokens.ids, tokens.offsets, self.rows.targets, tokens.marks):
            if array is not None:
                digest.update(np.ascontiguousarray(array).data)
        return digest.hexdigest()
