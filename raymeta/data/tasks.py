"""Text tasks: selected rows, tokenised, ready to be sampled by any actor."""

import logging
from collections.abc import Sequence
from typing import Any

import numpy as np
import xxhash

from raymeta.batches import TextBatch
from raymeta.data.selection import Selection
from raymeta.data.tokens import label_tokens, tokenise_cached
from raymeta.metrics import decode, measure
from raymeta.protocol import Task

log = logging.getLogger(__name__)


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
        for array in (self.rows.tokens.ids, self.rows.tokens.offsets, self.rows.targets):
            digest.update(np.ascontiguousarray(array).data)
        return digest.hexdigest()


def build_tasks(selection: Selection, tokenizer: Any, max_length: int) -> list[TextTask]:
    """One task for each part of the selection, in its order."""
    tables = []
    for rows, head in zip(selection.tables, selection.heads, strict=True):
        tokens, cut = tokenise_cached(tokenizer, rows.texts, rows.pairs, max_length)
        report_cut(rows.source.title, int(cut.sum()), max_length)
        tables.append(
            TextBatch(tokens, rows.targets_for(head), head, label_tokens(tokenizer, head))
        )
    tasks = []
    for part in selection.parts:
        table, rows = tables[part.table], selection.tables[part.table]
        places = part.places
        if part.held_out:  # a copy of a support row in the query would flatter the score
            places = places[np.sort(np.unique(rows.hashes[places], return_index=True)[1])]
        corpus = rows.source.corpus
        metric = corpus.metrics[0] if corpus and bool(corpus.labels) == bool(rows.classes) else None
        task = TextTask(
            part.name, table if len(places) == len(table) else table.take(places), metric
        )
        task.weight = getattr(rows.source.reading, "weight", 1.0)
        tasks.append(task)
    return tasks


def report_cut(title: str, count: int, max_length: int) -> None:
    if count:
        log.warning("%s: %d texts were cut at the limit of %d tokens.", title, count, max_length)
