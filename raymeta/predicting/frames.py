"""Unlabelled rows on their way to a text model, and back with their predictions."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd
import torch

from raymeta.batches import Head
from raymeta.data.alignment import align
from raymeta.data.cells import distinct_names
from raymeta.data.inputs import Chunk
from raymeta.data.mentions import find_targets
from raymeta.data.tokens import tokenise
from raymeta.errors import RaymetaError
from raymeta.metrics import decode
from raymeta.models.saving import TextBundle


def predicted(bundle: TextBundle, chunk: Chunk, head: Head, title: str) -> tuple[pd.DataFrame, int]:
    """The chunk with its predictions, and how many of its texts were cut."""
    texts, pairs = chunk.texts("text", title) or [], chunk.texts("text_pair", title)
    require_same_shape(head, pairs is not None, title)
    if (targets := chunk.texts("target", title)) is not None:
        texts = [target and text for text, target in zip(texts, targets, strict=True)]
    filled = np.flatnonzero([bool(text) for text in texts])
    logits, cut = np.full((len(texts), head.width), np.nan), 0
    if filled.size:
        if targets is None:
            tokens, was_cut = tokenise(bundle.tokenizer, texts, pairs, bundle.max_length)
        else:
            tokens, was_cut, _ = align(bundle.tokenizer, texts, targets, bundle.max_length)
        logits[filled], cut = bundle.model.logits(tokens.take(filled), head), int(was_cut.sum())
    values = decode(logits, head).tolist()
    predictions = [
        None if not text else head.labels[value] if head.labels else value
        for text, value in zip(texts, values, strict=True)
    ]
    added = {"prediction": pd.Series(predictions, dtype=object)}
    for label, column in zip(head.labels or (), torch.tensor(logits).softmax(1).T, strict=False):
        added[f"p_{label}"] = pd.Series(column.numpy())
    # An earlier run's columns are kept too, under another name.
    names = distinct_names([*added, *chunk.frame.columns])[len(added) :]
    kept = chunk.frame.set_axis(names, axis=1).reset_index(drop=True)
    return pd.concat([kept, pd.DataFrame(added)], axis=1), cut


def with_found_targets(chunk: Chunk, title: str) -> Chunk:
    """A row for each target of each text. A text with none keeps one row."""
    found = [names or [""] for names in find_targets(chunk.texts("text", title) or [])]
    frame = chunk.frame.iloc[np.repeat(np.arange(len(found)), [len(names) for names in found])]
    targets = np.array([name or None for names in found for name in names], dtype=object)
    return Chunk(frame.assign(target=targets), chunk.columns | {"target": "target"})


def texts_as_table(data: Any, second: str) -> Any:
    if not isinstance(data, list | tuple | pd.Series | np.ndarray) and not _is_column(data):
        return data
    items = list(data)
    if items and isinstance(items[0], dict):
        return items
    if items and isinstance(items[0], list | tuple | np.ndarray):
        if any(len(item) != 2 for item in items):
            raise RaymetaError("Give a list of texts, or a list of pairs of two texts.")
        return pd.DataFrame(items, columns=["text", second], dtype=object)
    return pd.DataFrame({"text": items}, dtype=object)


def _is_column(data: Any) -> bool:
    return isinstance(data, Iterator) or type(data).__name__ == "Column"  # of a datasets.Dataset


def require_same_shape(head: Head, has_pairs: bool, title: str) -> None:
    if head.pairs and not has_pairs:
        raise RaymetaError(
            f"The model reads pairs of texts. Name the second column of {title} with --text-pair."
        )
    if has_pairs and not head.pairs:
        raise RaymetaError(f"The model reads single texts, but {title} has pairs.")
