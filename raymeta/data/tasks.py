"""From selected rows to tokens and tasks."""

import logging
from collections import defaultdict
from functools import partial
from itertools import chain
from typing import Any

import numpy as np

from raymeta.batches import Head, TextBatch, Tokens
from raymeta.data.alignment import align
from raymeta.data.parsing import parser_version
from raymeta.data.rows import Rows
from raymeta.data.selection import Selection
from raymeta.data.text_task import TextTask
from raymeta.data.tokens import cached, label_tokens, tokenise, tokenizer_key

log = logging.getLogger(__name__)
_MOST_TARGETS_MASKED = 20


def build_tasks(selection: Selection, tokenizer: Any, max_length: int) -> list[TextTask]:
    """One task for each part of the selection, in its order."""
    tables = []
    for rows, head in zip(selection.tables, selection.heads, strict=True):
        tokens, cut = _cached_tokens(tokenizer, rows, max_length)
        report_cut(rows.source.title, int(cut.sum()), max_length)
        tables.append(labelled_batch(tokenizer, tokens, rows, head))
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


def row_tokens(
    tokenizer: Any, rows: Rows, max_length: int, *, training: bool
) -> tuple[Tokens, np.ndarray]:
    """Only in training do rows with one sentence mask each other's targets: a prediction must not
    depend on the other rows."""
    if rows.entities is None:
        return tokenise(tokenizer, rows.texts, rows.pairs, max_length)
    named: dict[str, list[str]] = defaultdict(list)
    for text, entity in zip(rows.texts, rows.entities, strict=True):
        if training and len(named[text]) < _MOST_TARGETS_MASKED:
            named[text].append(entity)
    others = [named[text] for text in rows.texts]
    aligned = align(tokenizer, rows.texts, rows.entities, max_length, others)
    return aligned.tokens, aligned.cut


def labelled_batch(tokenizer: Any, tokens: Tokens, rows: Rows, head: Head) -> TextBatch:
    names = label_tokens(tokenizer, head) if rows.entities is None else None
    return TextBatch(tokens, rows.targets_for(head), head, names)


def _cached_tokens(tokenizer: Any, rows: Rows, max_length: int) -> tuple[Tokens, np.ndarray]:
    parser = "" if rows.entities is None else parser_version()
    columns = (own for own in (rows.texts, rows.pairs, rows.entities) if own is not None)
    key = chain([tokenizer_key(tokenizer, max_length), parser, str(len(rows))], *columns)
    return cached(key, partial(row_tokens, tokenizer, rows, max_length, training=True))


def report_cut(title: str, count: int, max_length: int) -> None:
    if count:
        log.warning("%s: %d texts were cut at the limit of %d tokens.", title, count, max_length)
