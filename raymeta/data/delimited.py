"""CSV and TSV as people save them. The header row tells the delimiter and where the data starts."""

import csv
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any, TextIO

import pandas as pd

from raymeta.data import cells
from raymeta.decoding import open_text
from raymeta.errors import RaymetaError
from raymeta.settings.source import Reading

_DELIMITERS = ",;\t|"
_NO_DELIMITER = "\x1f"


def read_delimited(path: Path, wanted: cells.Wanted, reading: Reading) -> Iterator[pd.DataFrame]:
    csv.field_size_limit(max(csv.field_size_limit(), cells.MAX_LINE_CHARS))
    with open_text(path, reading.encoding) as file:
        top = list(islice(bounded_lines(file), cells.MAX_TITLE_ROWS))
        delimiter, header, skipped = _layout(path, top, wanted, reading)

        def lines() -> Iterator[str]:
            file.seek(0)
            return islice(bounded_lines(file), skipped, None)

        def parsed(**dialect: Any) -> Iterator[tuple[int, list[str]]]:
            reader = csv.reader(lines(), delimiter=delimiter, skipinitialspace=True, **dialect)
            start = skipped + 1
            try:
                for row in reader:
                    if row and max(map(len, row)) > cells.MAX_CELL_CHARS:
                        raise cells.cell_too_long(f"{path}, line {start},")
                    yield start, row
                    start = skipped + reader.line_num + 1
            except csv.Error as error:
                raise RaymetaError(
                    f"{path}, line {start}, has a quote that is not closed at the end of its cell "
                    f'({error}). Put the whole cell in double quotes, and write each " in it twice.'
                ) from error

        # Where every line is a whole row by its delimiters alone, a quote that would join lines
        # or break the parse is part of a text. GLUE's files and hand-typed ones are like that.
        literal = len(header) > 1 and all(
            line.count(delimiter) == len(header) - 1 for line in lines() if line.strip()
        )
        if literal and not all(_is_whole_row(line, delimiter) for line in lines() if '"' in line):
            rows = parsed(quoting=csv.QUOTE_NONE)
        else:
            rows = parsed(strict=True)
        yield from cells.framed(header, rows, path)


def bounded_lines(file: TextIO) -> Iterator[str]:
    for line in iter(lambda: file.readline(cells.MAX_LINE_CHARS + 1), ""):
        if len(line) > cells.MAX_LINE_CHARS:
            raise cells.cell_too_long(file.name)
        yield line


def _is_whole_row(line: str, delimiter: str) -> bool:
    try:
        next(csv.reader([line], delimiter=delimiter, skipinitialspace=True, strict=True))
    except csv.Error:
        return False
    return True


def _layout(
    path: Path, top: list[str], wanted: cells.Wanted, reading: Reading
) -> tuple[str, list[str], int]:
    """The delimiter, the column names, and how many lines come before the data."""
    if not any(line.strip() for line in top):
        raise RaymetaError(f"{path} is empty. It needs a header row and rows under it.")
    tables: dict[str, list[list[str]]] = {}
    ends: dict[str, list[int]] = {}  # the line on which each row ends
    for delimiter in reading.delimiter or _DELIMITERS:
        reader = csv.reader(top, delimiter=delimiter, skipinitialspace=True)
        try:
            parsed = [(row, reader.line_num) for row in reader]
        except csv.Error as error:
            raise cells.cell_too_long(path) from error
        tables[delimiter], ends[delimiter] = map(list, zip(*parsed, strict=True))
    if names := reading.columns:
        delimiter = max(tables, key=lambda key: sum(len(row) == len(names) for row in tables[key]))
        # The user's names may stand for a header that the file does have.
        skipped = int(list(map(cells.fold, tables[delimiter][0])) == list(map(cells.fold, names)))
        return (delimiter if len(names) > 1 else _NO_DELIMITER), names, skipped
    found = [
        (delimiter, rows[place], ends[delimiter][place])
        for delimiter, rows in tables.items()
        if (place := cells.header_place(rows, wanted)) is not None
    ]
    if not found:
        # The delimiter that splits the most lines, and under it the first row of full width.
        rows = max(tables.values(), key=lambda rows: sum(len(row) > 1 for row in rows))
        widths = [cells.filled_width(row) for row in rows]
        usual = max(filter(None, widths), key=widths.count, default=0)
        raise cells.missing_column(path, rows[widths.index(usual)], wanted)
    delimiter, header, skipped = max(found, key=lambda layout: len(layout[1]))
    return (delimiter if len(header) > 1 else _NO_DELIMITER), header, skipped
