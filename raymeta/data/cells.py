"""What every table format shares: column names, the header row, cell text and the limits."""

import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import Any

import pandas as pd

from raymeta.errors import RaymetaError, listing

MAX_CELL_CHARS = 1_000_000
MAX_LINE_CHARS = 10_000_000
MAX_WHOLE_FILE_BYTES = 1_000_000_000  # JSON and unzipped xlsx, which cannot be streamed
MAX_TITLE_ROWS = 50
CHUNK_ROWS = 4096

# For each column that must be present, by the flag that names it.
Wanted = dict[str, str]


def fold(name: object) -> str:
    """Names and labels that differ only in case or spacing are the same."""
    plain = unicodedata.normalize("NFKC", str(name)).replace("\ufeff", "")
    return " ".join(plain.split()).casefold()


def cell_text(value: Any) -> str:
    if isinstance(value, str):
        return value.strip()
    if pd.api.types.is_list_like(value):
        raise RaymetaError(
            f"A text or label is a list or an object ({str(value)[:60]}). Flatten it."
        )
    return "" if pd.isna(value) else str(value)


def cell_too_long(origin: object) -> RaymetaError:
    return RaymetaError(
        f"{origin} has a cell over the limit of {MAX_CELL_CHARS:,} characters. "
        "Shorten it, or look for a quote that is never closed."
    )


def require_loadable(origin: object, size_bytes: int) -> None:
    if size_bytes > MAX_WHOLE_FILE_BYTES:
        raise RaymetaError(
            f"{origin} holds more than the limit of {MAX_WHOLE_FILE_BYTES:,} bytes for its format. "
            "Save it as CSV, JSON Lines or Parquet, which have no such limit."
        )


def find_column(columns: Iterable[Any], name: str, origin: object) -> Any | None:
    matches = [column for column in columns if fold(column) == fold(name)]
    exact = [column for column in matches if column == name]
    if len(exact or matches) > 1:
        raise RaymetaError(f"{origin} has more than one column {name!r}. Rename one of them.")
    return next(iter(exact or matches), None)


def missing_column(origin: object, columns: Sequence[Any], wanted: Wanted) -> RaymetaError:
    present = {fold(column) for column in columns}
    flag, name = next((flag, name) for flag, name in wanted.items() if fold(name) not in present)
    return RaymetaError(
        f"{origin} has no column {name!r}; it has {listing(columns)}. Name the right one with "
        f"--{flag.replace('_', '-')} (`{flag}` in a recipe), or, if the file has no header row, "
        "name all its columns with --columns."
    )


def header_place(rows: Sequence[Sequence[Any]], wanted: Wanted) -> int | None:
    """The row that names every wanted column. Rows above it are a title."""
    names = {fold(name) for name in wanted.values()}
    places = [place for place, row in enumerate(rows) if names <= set(map(fold, row))]
    # A one-word title can equal a column's name; the real header is wider.
    if len(places) > 1 and filled_width(rows[places[0]]) == 1:
        below = next(
            place for place in range(places[0] + 1, len(rows)) if filled_width(rows[place])
        )
        if below == places[1] and filled_width(rows[below]) > 1:
            return below
    return next(iter(places), None)


def filled_width(row: Sequence[Any]) -> int:
    return sum(1 for value in row if _is_filled(value))


def _is_filled(value: Any) -> bool:
    return bool(value.strip()) if isinstance(value, str) else value is not None


def framed(
    header: Sequence[Any], rows: Iterable[tuple[int, Sequence[Any]]], origin: object
) -> Iterator[pd.DataFrame]:
    """Chunks of numbered rows under a header, without empty rows. There is at least one chunk."""
    names = [cell_text(name) for name in header]
    while names and not names[-1]:
        names.pop()
    width = len(names)

    def fitted() -> Iterator[tuple[int, list[Any]]]:
        for number, row in rows:
            if len(row) > width and filled_width(row[width:]):
                raise RaymetaError(
                    f"{origin}, line {number}, has more cells than the header's {width}. Put "
                    "texts that hold the delimiter in double quotes, name every column, or set "
                    "--delimiter."
                )
            # Files joined end to end repeat their header.
            if any(map(_is_filled, row)) and (width == 1 or list(row) != list(header)):
                yield number, [*row[:width], *[None] * (width - len(row))]

    remaining = fitted()
    while True:
        chunk = dict(islice(remaining, CHUNK_ROWS))
        yield pd.DataFrame(list(chunk.values()), index=list(chunk), columns=names, dtype=object)
        if len(chunk) < CHUNK_ROWS:
            return


def distinct_names(names: Iterable[Any]) -> list[str]:
    """`a, a` becomes `a, a.1`, for formats that cannot hold one name twice."""
    seen: Counter[str] = Counter()
    result = []
    for name in map(str, names):
        unique = name
        while unique in seen:
            unique = f"{name}.{seen[name]}"
            seen[name] += 1
        seen[unique] += 1
        result.append(unique)
    return result
