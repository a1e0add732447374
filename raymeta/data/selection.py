"""Which rows of a recipe make which task: groups, held-out groups, heads and the leak guard."""

import logging
from collections import Counter, defaultdict
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from raymeta.batches import Head
from raymeta.data.corpora import available_splits
from raymeta.data.inputs import Input, open_source
from raymeta.data.labels import label_key
from raymeta.data.leaks import row_hashes, with_excerpts
from raymeta.data.rows import Rows, head_for, read_rows
from raymeta.errors import RaymetaError, listing, suggestion
from raymeta.settings.recipe import Recipe
from raymeta.settings.source import Source
from raymeta.storage.addresses import DataDir

log = logging.getLogger(__name__)
_FEWEST_VALIDATION_ROWS = 4


@dataclass(frozen=True)
class Part:
    """The rows of one task, as places in a table."""

    name: str
    table: int
    places: np.ndarray
    held_out: bool
    dropped: int = 0  # rows that also occur in a held-out or excluded set


@dataclass(frozen=True)
class Selection:
    tables: list[Rows]
    heads: list[Head]  # for each table
    parts: list[Part]

    def rows(self, part: Part) -> Rows:
        return self.tables[part.table].take(part.places)


def select(recipe: Recipe, data_dir: DataDir) -> Selection:
    sources = [*recipe.tasks, *recipe.validation]
    if recipe.model == "ssenm":
        sources = list(map(_with_targets, sources))
    tables = [_read(source, data_dir) for source in sources]
    parts = []
    for place, (source, rows) in enumerate(zip(sources, tables, strict=True)):
        rows.report(source.title)
        parts += _parts(source, rows, place, held_out=place >= len(recipe.tasks))
    for held_out in (False, True):
        names = Counter(part.name for part in parts if part.held_out == held_out)
        if repeated := [name for name, count in names.items() if count > 1]:
            raise RaymetaError(
                f"Two tasks are named {listing(repeated)}. Give each its own `name`."
            )

    guarded = [tables[part.table].hashes[part.places] for part in parts if part.held_out]
    excluded = [own for source in recipe.exclude for own in _excluded(source, data_dir)]
    forbidden = np.concatenate([np.empty(0, np.uint64), *guarded, *map(_hashes, excluded)])
    inputs = [*(rows.source for rows in tables), *excluded]
    forbidden = with_excerpts(forbidden, [own.table for own in inputs if own.corpus])
    leaked = [np.isin(rows.hashes, forbidden) for rows in tables]
    parts = [part if part.held_out else _without(part, leaked[part.table]) for part in parts]
    for place, source in enumerate(sources):
        if dropped := sum(part.dropped for part in parts if part.table == place):
            log.warning(
                "%s: dropped %d rows that are also held out or excluded.", source.title, dropped
            )
    parts = _large_enough(parts, sources, recipe.inner.steps + 1)
    return Selection(tables, _heads(sources, tables), parts)


def _with_targets(source: Source) -> Source:
    head = source.head or (source.corpus and not source.bins and "sentiment") or None
    return source.model_copy(update={"target": source.target or "target", "head": head})


def _read(source: Source, data_dir: DataDir) -> Rows:
    rows = read_rows(open_source(source, data_dir), "scores" if source.bins else None)
    if source.bins and source.bin_labels:
        classes = np.digitize(rows.values, source.bins).astype(float)
        return replace(rows, values=classes, classes=tuple(source.bin_labels))
    return rows


def _parts(source: Source, rows: Rows, table: int, held_out: bool) -> list[Part]:
    if rows.groups is None:
        return [Part(source.title, table, np.arange(len(rows)), held_out)]
    keys = {spelling: label_key(spelling) for spelling in set(rows.groups)}
    members = (
        pd.Series(rows.values).groupby(np.array([keys[g] for g in rows.groups], object)).indices
    )
    if "" in members:
        log.warning("%s: left out %d rows without a group.", source.title, len(members.pop("")))
    chosen = _validation_groups(source, sorted(members))
    return [
        Part(f"{source.title}/{rows.groups[places[0]]}", table, places, held_out or key in chosen)
        for key, places in sorted(members.items())
    ]


def _validation_groups(source: Source, groups: list[str]) -> set[str]:
    asked = source.validation_groups
    if isinstance(asked, list):
        for name in asked:
            if label_key(name) not in groups:
                hint = suggestion(label_key(name), groups)
                raise RaymetaError(f"{source.title} has no group {name!r} to hold out. {hint}")
        return set(map(label_key, asked))
    # By the hash of their names, so that no seed or row order changes the choice.
    count = max(1, round(asked * len(groups))) if asked else 0
    return {groups[place] for place in np.argsort(row_hashes(groups), kind="stable")[:count]}


def _excluded(source: Source, data_dir: DataDir) -> list[Input]:
    """A corpus without a `split` means all its splits."""
    if source.corpus and not source.split:
        splits = available_splits(source.corpus, data_dir)
        return [open_source(source.model_copy(update={"split": s}), data_dir) for s in splits]
    return [open_source(source, data_dir)]


def split_hashes(corpus: str, split: str, data_dir: DataDir) -> np.ndarray:
    return _hashes(open_source(Source(corpus=corpus, split=split), data_dir))


def _hashes(source: Input) -> np.ndarray:
    """Of every row, labelled or not."""
    return np.concatenate(
        [
            row_hashes(
                chunk.texts("text", source.title) or [], chunk.texts("text_pair", source.title)
            )
            for chunk in source.chunks(labelled=False)
        ]
    )


def _without(part: Part, leaked: np.ndarray) -> Part:
    kept = part.places[~leaked[part.places]]
    return Part(part.name, part.table, kept, part.held_out, len(part.places) - len(kept))


def _large_enough(parts: list[Part], sources: list[Source], fewest_rows: int) -> list[Part]:
    """Real tables have a tail of tiny groups: those are left out. Other small tasks are errors."""
    small = {
        (part.name, part.held_out)
        for part in parts
        if sources[part.table].group_by
        and len(part.places) < (_FEWEST_VALIDATION_ROWS if part.held_out else fewest_rows)
    }
    if small:
        names = listing(sorted(name for name, _ in small), 5)
        log.warning("Left out %d groups with too few rows for an episode: %s.", len(small), names)
    kept = [part for part in parts if (part.name, part.held_out) not in small]
    for part in kept:
        if part.dropped and not len(part.places):
            raise RaymetaError(
                f"Every row of task {part.name!r} is also held out or excluded. Hold out another "
                "`split` or other rows."
            )
    if all(part.held_out for part in kept):
        raise RaymetaError(
            f"No group to train on has the {fewest_rows} rows that an episode needs. Check "
            "group_by and validation_groups, or lower inner.steps."
        )
    return kept


def _heads(sources: list[Source], tables: list[Rows]) -> list[Head]:
    places = defaultdict(list)
    for place, (source, rows) in enumerate(zip(sources, tables, strict=True)):
        corpus = rows.source.corpus
        places[source.head or source.name or (corpus and corpus.head) or source.title].append(place)
    heads: dict[int, Head] = {}
    for name, sharing in places.items():
        source, corpus = sources[sharing[0]], tables[sharing[0]].source.corpus
        default = corpus.head_dropout if corpus else 0.1
        dropout = default if source.head_dropout is None else source.head_dropout
        head = head_for(name, [tables[place] for place in sharing], dropout)
        heads |= dict.fromkeys(sharing, head)
    return [heads[place] for place in range(len(sources))]
