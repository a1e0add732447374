"""Labelled rows: what training, adapting, scoring and checking all start from."""

import logging
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from raymeta.batches import Head, Label
from raymeta.data.cells import fold
from raymeta.data.inputs import Input
from raymeta.data.labels import all_numbers, label_key, read_labels
from raymeta.data.leaks import row_hashes
from raymeta.errors import RaymetaError, listing
from raymeta.metrics import decode
from raymeta.settings.source import Kind

log = logging.getLogger(__name__)
_TOTALS = {"total", "totals", "grand total", "sum", "average", "mean"}


@dataclass(frozen=True)
class Rows:
    source: Input
    texts: np.ndarray
    pairs: np.ndarray | None
    entities: np.ndarray | None  # the target that each row is about
    groups: np.ndarray | None
    values: np.ndarray  # indices into `classes`, or scores
    classes: tuple[Label, ...] | None
    hashes: np.ndarray
    rows_read: int
    without_label: int
    without_text: int

    def __len__(self) -> int:
        return len(self.texts)

    def take(self, chosen: np.ndarray) -> Rows:
        def part(column: np.ndarray | None) -> Any:
            return None if column is None else column[chosen]

        columns = ("texts", "pairs", "entities", "groups", "values", "hashes")
        return replace(self, **{name: part(getattr(self, name)) for name in columns})

    def class_counts(self) -> dict[Label, int]:
        """The classes that these rows have, with how many rows each."""
        if not self.classes:
            return {}
        counts = np.bincount(self.values.astype(int), minlength=len(self.classes)).tolist()
        return {label: count for label, count in zip(self.classes, counts, strict=True) if count}

    def summary(self) -> str:
        counts = self.class_counts()
        shown = ", ".join(f"{label} ({count:,})" for label, count in list(counts.items())[:12])
        labels = (
            f"{len(counts)} classes: {shown}{', ...' if len(counts) > 12 else ''}"
            if self.classes
            else f"scores from {self.values.min():g} to {self.values.max():g}"
        )
        text = "text" if self.entities is None else "text or a target"
        left_out = "".join(
            f" Left out {count:,} without {what}."
            for count, what in ((self.without_label, "a label"), (self.without_text, text))
            if count
        )
        return f"{len(self):,} of {self.rows_read:,} rows, read as {labels}.{left_out}"

    def report(self, title: str) -> None:
        """A warning if rows were left out, so that it shows in Python too."""
        level = logging.WARNING if self.without_label or self.without_text else logging.INFO
        log.log(level, "%s: %s", title, self.summary())

    def provenance(self) -> dict[str, Any]:
        return {
            "source": self.source.origin,
            "sample": self.source.sample,
            "licence": self.source.corpus.licence if self.source.corpus else None,
            "rows_read": self.rows_read,
            "rows": len(self),
        }

    def targets_for(self, head: Head) -> np.ndarray:
        """Class indices in the head's order, or scores."""
        if not (head.labels and self.classes):
            return self.values
        places = {label_key(label): place for place, label in enumerate(head.labels)}
        if unknown := [label for label in self.class_counts() if label_key(label) not in places]:
            raise RaymetaError(
                f"{self.source.title} has labels that the model never had: {listing(unknown)}. It "
                f"knows {listing(head.labels)}. Correct them, or adapt on rows that have them."
            )
        order = np.array([places.get(label_key(label), -1) for label in self.classes])
        return order[self.values.astype(int)]


def read_rows(source: Input, kind: Kind | None = None, seed: int = 0) -> Rows:
    """`seed` draws the subset where the reading asks for a number of rows."""
    columns: dict[str, list[Any]] = {}
    for chunk in source.chunks(labelled=True):
        for role in chunk.columns:
            values = chunk.cells(role) if role == "label" else chunk.texts(role, source.title)
            columns.setdefault(role, []).extend(values or [])
    reading, corpus = source.reading, source.corpus
    kind = kind or reading.kind
    if corpus and not kind:
        kind = "classes" if corpus.labels else "scores"
    cells = columns.pop("label")
    if reading.target and not kind and all_numbers(cells):
        kind = "scores"  # such as 1 to 5
    labels = read_labels(cells, kind, reading.decimal, source.title)
    arrays = {role: np.array(values, dtype=object) for role, values in columns.items()}
    has_label, has_text = ~np.isnan(labels.values), arrays["text"] != ""
    if "target" in arrays:
        has_text &= arrays["target"] != ""
    if not labels.classes and len(has_label) and fold(arrays["text"][-1]).rstrip(":") in _TOTALS:
        has_text[-1] = False  # a spreadsheet's closing row
    rows = Rows(
        source,
        arrays["text"],
        arrays.get("text_pair"),
        arrays.get("target"),
        arrays.get("group_by"),
        labels.values,
        labels.classes,
        row_hashes(columns["text"], columns.get("text_pair")),
        rows_read=len(has_label),
        without_label=int((~has_label).sum()),
        without_text=int((has_label & ~has_text).sum()),
    ).take(has_label & has_text)
    if not len(rows):
        raise RaymetaError(
            f"{source.title} has {rows.rows_read:,} rows, and none with both a text and a label. "
            "Check --text and --label, or choose a labelled --split."
        )
    if reading.rows and reading.rows < len(rows):
        rows = rows.take(stratified(rows, reading.rows, seed))
    return rows


def stratified(rows: Rows, count: int, seed: int) -> np.ndarray:
    """A random subset with the classes in proportion, and two of each where they fit."""
    order = np.random.default_rng(seed).permutation(len(rows))
    strata = rows.values[order] if rows.classes else np.zeros(len(rows))
    priority = np.empty(len(rows))
    for stratum in np.unique(strata):
        members = np.flatnonzero(strata == stratum)
        rank = np.arange(len(members))
        priority[members] = np.where(rank < 2, rank - 2, (rank + 0.5) / len(members))
    return np.sort(order[np.argsort(priority, kind="stable")[:count]])


def answer_table(rows: Rows, logits: np.ndarray, head: Head) -> pd.DataFrame:
    """Each row's texts, label and prediction and, for classes, the prediction's probability."""
    columns = {"text": rows.texts, "text_pair": rows.pairs, "target": rows.entities}
    table = {name: own for name, own in columns.items() if own is not None}
    gold, predicted = rows.targets_for(head), decode(logits, head)
    if not head.labels:
        return pd.DataFrame(table | {"label": gold, "prediction": predicted})
    names = np.array(head.labels, dtype=object)
    confidence = 1 / np.exp(logits - logits.max(1, keepdims=True)).sum(1)
    return pd.DataFrame(
        table | {"label": names[gold], "prediction": names[predicted], "confidence": confidence}
    )


def head_for(name: str, tables: list[Rows], dropout: float = 0.1) -> Head:
    """One head for all these rows. Refuses rows that nothing can be learned from."""
    first, pairs = tables[0], tables[0].pairs is not None
    if any(bool(rows.classes) != bool(first.classes) for rows in tables):
        raise RaymetaError(f"Tasks with the head {name!r} mix classes and scores. Set `kind`.")
    if not first.classes:
        scores = np.concatenate([rows.values for rows in tables])
        if not np.ptp(scores):
            raise RaymetaError(
                f"Every score in {first.source.title} is the same. Add other scores."
            )
        if first.entities is not None:  # SSENM's outputs span -1 to 1
            reach = float(np.ptp(scores)) / 2
            return Head(name, None, dropout, float(scores.min()) + reach, reach)
        return Head(name, None, dropout, float(scores.mean()), float(scores.std()), pairs)
    labels: dict[str, Label] = {}
    for rows in tables:
        for label in rows.class_counts():
            labels.setdefault(label_key(label), label)
    if len(labels) < 2:
        raise RaymetaError(
            f"{first.source.title} has only one class, {listing(labels.values())}. Add rows of "
            "another, or check --label."
        )
    if len(labels) > 10 and len(labels) > 0.8 * sum(map(len, tables)):
        raise RaymetaError(
            f"Nearly every row of {first.source.title} has a label of its own, such as "
            f"{listing(labels.values(), 3)}. Check --label, or use --kind scores."
        )
    declared = first.source.corpus.labels if first.source.corpus else None
    if declared and set(declared) == set(labels.values()):
        return Head(name, declared, dropout, pairs=pairs)  # F1 counts the last label as positive
    return Head(name, tuple(labels.values()), dropout, pairs=pairs)
