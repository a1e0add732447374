"""`raymeta check`: what is in the data, and what a recipe will cost. Starts no Ray."""

from collections.abc import Mapping, Sequence
from itertools import combinations
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from raymeta.data.corpora import available_splits
from raymeta.data.inputs import open_input
from raymeta.data.rows import Rows, read_rows
from raymeta.data.selection import split_hashes
from raymeta.errors import RaymetaError
from raymeta.market.selection import StockSelection
from raymeta.market.stocks import is_market, open_market
from raymeta.settings.recipe import find_recipe, load_recipe
from raymeta.settings.source import Reading
from raymeta.storage.addresses import DataDir
from raymeta.workflows.jobs import prepare_job, read_tasks

_MOST_TASKS_SHOWN = 40


def check(
    subject: Any, overrides: Sequence[str] = (), *, data_dir: DataDir = None, **reading: Any
) -> str:
    """A report on a recipe, or on anything that `adapt` takes as data."""
    if _is_recipe(subject):
        if reading:
            raise RaymetaError(
                f"--{next(iter(reading))} is for DATA. In a recipe, set it on a task."
            )
        return _check_recipe(subject, overrides, data_dir)
    if overrides:
        raise RaymetaError(f"{overrides[0]!r}: only a recipe takes key=value settings.")
    checked = Reading.checked(reading, "Options")
    checked.require_for("stock" if is_market(subject, reading) else "text")
    if is_market(subject, reading):
        return open_market(subject, checked, data_dir, "train").summary
    source = open_input(subject, checked, data_dir)
    rows = read_rows(source)
    lines = _describe(source.title, rows)
    if source.corpus:
        for split in available_splits(source.title, data_dir):
            if split not in (source.reading.split or "train", "all"):
                other = split_hashes(source.title, split, data_dir)
                lines.append(f"  rows also in {split}: {np.isin(rows.hashes, other).sum():,}")
    return "\n".join(lines)


def _is_recipe(subject: Any) -> bool:
    if isinstance(subject, Mapping):
        return "tasks" in subject
    return isinstance(subject, str | Path) and (
        (find_recipe(subject) or Path(subject)).suffix.lower() in (".yaml", ".yml")
    )


def _check_recipe(subject: Any, overrides: Sequence[str], data_dir: DataDir) -> str:
    recipe = load_recipe(subject, overrides)
    selection = read_tasks(recipe, data_dir)

    from raymeta.data.text_task import TextTask
    from raymeta.workflows.forecast import forecast

    job = prepare_job(recipe, selection)
    if isinstance(selection, StockSelection):
        return "\n".join([*selection.summaries, forecast(recipe, job)])
    lines, hashes = [], {}
    # The plan has the training tasks first.
    parts = sorted(selection.parts, key=lambda part: part.held_out)
    for part, task in list(zip(parts, job.plan.tasks, strict=True))[:_MOST_TASKS_SHOWN]:
        assert isinstance(task, TextTask)
        name, rows = f"{part.name}{' (held out)' * part.held_out}", selection.rows(part)
        lines += _describe(name, rows)
        lines.append(f"  tokens a row: {_spread(task.rows.tokens.lengths)}")
        if not part.held_out:
            lines.append(f"  dropped as also held out or excluded: {part.dropped:,}")
        hashes[name] = rows.hashes
    if (hidden := len(selection.parts) - _MOST_TASKS_SHOWN) > 0:
        lines.append(f"... and {hidden:,} more tasks")
    return "\n".join([*lines, *_overlaps(hashes), forecast(recipe, job)])


def _describe(name: str, rows: Rows) -> list[str]:
    columns = [rows.texts] if rows.pairs is None else [rows.texts, rows.pairs]
    words = np.array([sum(len(text.split()) for text in row) for row in zip(*columns, strict=True)])
    keys = [rows.hashes] if rows.entities is None else [rows.hashes, rows.entities]
    labels = pd.Series(rows.values).groupby(keys).nunique()
    return [
        f"{name}: {rows.summary()}{' This is a sample of the corpus.' * rows.source.sample}",
        f"  words a row: {_spread(words)}",
        f"  duplicates: {len(rows) - len(labels):,} rows repeat an earlier text; "
        f"{(labels > 1).sum():,} texts have more than one label",
    ]


def _spread(lengths: np.ndarray) -> str:
    median, high = np.percentile(lengths, [50, 95])
    return f"median {median:.0f}, 95th percentile {high:.0f}, longest {lengths.max():,}"


def _overlaps(hashes: Mapping[str, np.ndarray]) -> list[str]:
    distinct = {name: np.unique(own) for name, own in hashes.items()}
    lines = [
        f"Overlap: {first} and {second} share {shared:,} texts"
        for first, second in combinations(distinct, 2)
        if (shared := len(np.intersect1d(distinct[first], distinct[second], assume_unique=True)))
    ]
    return lines or ["Overlap: none between these tasks"]
