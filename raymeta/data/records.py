"""JSON and JSON Lines: a list of records, or any of the other shapes that pandas writes."""

import json
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import pandas as pd

from raymeta.data import cells
from raymeta.data.delimited import bounded_lines
from raymeta.decoding import open_text
from raymeta.errors import RaymetaError
from raymeta.settings.source import Reading

Numbered = Iterable[tuple[int, Any]]


def read_json_lines(path: Path, wanted: cells.Wanted, reading: Reading) -> Iterator[pd.DataFrame]:
    def records() -> Numbered:
        with open_text(path, reading.encoding) as file:
            for number, line in enumerate(bounded_lines(file), 1):
                if line.strip():
                    yield number, _parse(line, path, number)

    return _framed(records, path)


def read_json(path: Path, wanted: cells.Wanted, reading: Reading) -> Iterator[pd.DataFrame]:
    cells.require_loadable(path, path.stat().st_size)
    with open_text(path, reading.encoding) as file:
        text = file.read()
    try:
        document = _parse(text, path, 1)
    except RaymetaError as error:
        if getattr(error.__cause__, "msg", None) != "Extra data":
            raise
        return read_json_lines(path, wanted, reading)  # datasets and pandas name these .json
    rows = _as_records(document, wanted)
    return _framed(lambda: enumerate(rows, 1), path)


def _parse(text: str, path: Path, first_line: int) -> Any:
    try:
        return json.loads(text, strict=False)
    except json.JSONDecodeError as error:
        line = first_line + min(error.lineno - 1, text.rstrip().count("\n"))
        raise RaymetaError(f"{path}, line {line}, is not valid JSON: {error.msg}.") from error
    except (RecursionError, ValueError) as error:
        raise RaymetaError(f"{path} is nested too deeply, or has a number too long.") from error


def _as_records(document: Any, wanted: cells.Wanted) -> list[Any]:
    if not isinstance(document, dict):
        return document if isinstance(document, list) else [document]
    if isinstance(document.get("columns"), list) and isinstance(document.get("data"), list):
        return pd.DataFrame(document["data"], columns=document["columns"], dtype=object).to_dict(
            "records"
        )
    values = list(document.values())
    if {cells.fold(name) for name in wanted.values()} & set(map(cells.fold, document)):
        if not all(isinstance(value, list | dict) for value in values):
            return [document]
        columns = {name: pd.Series(column, dtype=object) for name, column in document.items()}
        return pd.DataFrame(columns).to_dict("records")
    lists = [value for value in values if isinstance(value, list) and value]
    return lists[0] if len(lists) == 1 else values  # under one key such as "data", or by id


def _framed(records: Callable[[], Numbered], path: Path) -> Iterator[pd.DataFrame]:
    """Two passes, since a key may first appear in the last record."""
    keys: dict[str, None] = {}
    for number, record in records():
        if not isinstance(record, dict):
            raise RaymetaError(
                f'{path}, record {number}, should be an object, such as {{"text": "..."}}.'
            )
        keys.update(dict.fromkeys(record))
    if not keys:
        raise RaymetaError(f"{path} has no rows.")
    # A column may be spelt in two ways, unless some record tells them apart by holding both.
    spellings: dict[str, list[str]] = {}
    for key in keys:
        spellings.setdefault(cells.fold(key), []).append(key)
    columns = [
        column
        for same in spellings.values()
        for column in (
            [[key] for key in same]
            if len(same) > 1 and any(len(row.keys() & same) > 1 for _, row in records())
            else [same]
        )
    ]
    rows = (
        (number, [next((row[key] for key in same if key in row), None) for same in columns])
        for number, row in records()
    )
    yield from cells.framed([same[0] for same in columns], rows, path)
