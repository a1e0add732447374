"""Any table that a user has, as a stream of frames."""

import os
import zipfile
from collections.abc import Iterator
from contextlib import closing
from itertools import islice
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import ParseError

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from raymeta.data import cells
from raymeta.data.delimited import read_delimited
from raymeta.data.hub import dataset_chunks
from raymeta.data.records import read_json, read_json_lines
from raymeta.errors import RaymetaError, first_line, listing, suggestion
from raymeta.settings.source import Reading

Chunks = Iterator[pd.DataFrame]


def read_table(table: Any, wanted: cells.Wanted, reading: Reading) -> Chunks:
    """`table` is a path, a frame, a `datasets.Dataset`, or what a frame can be made from.

    Every chunk has the same columns, and its index numbers the rows for messages.
    """
    if isinstance(table, str | os.PathLike):
        return _read_file(Path(table), wanted, reading)
    if type(table).__module__.startswith("datasets."):
        return dataset_chunks(table, reading.split)
    try:
        frame = pd.DataFrame(table)
    except (TypeError, ValueError) as error:
        raise RaymetaError(f"The data is not a table ({first_line(error)}).") from error
    starts = range(0, max(1, len(frame)), cells.CHUNK_ROWS)
    return (frame.iloc[start : start + cells.CHUNK_ROWS] for start in starts)


def _read_file(path: Path, wanted: cells.Wanted, reading: Reading) -> Chunks:
    if not path.is_file():
        raise RaymetaError(f"There is no file {path}. Check the path.")
    reader = READERS.get(path.suffix.lower())
    if reader is None:
        raise RaymetaError(f"Cannot tell the format of {path}. Save it as {listing(READERS)}.")
    return reader(path, wanted, reading)


def _read_parquet(path: Path, wanted: cells.Wanted, reading: Reading) -> Chunks:
    try:
        with pq.ParquetFile(path, buffer_size=2**20, pre_buffer=False) as file:
            for group in map(file.metadata.row_group, range(file.num_row_groups)):
                for column in map(group.column, range(group.num_columns)):
                    # At up to 4 bytes a character, some cell must then be too long to unpack.
                    if column.total_uncompressed_size > 5 * cells.MAX_CELL_CHARS * (
                        1 + group.num_rows
                    ):
                        raise cells.cell_too_long(path)
            batches = file.iter_batches(cells.CHUNK_ROWS)
            done = 0
            for batch in batches if file.metadata.num_rows else [file.read()]:
                frame = batch.to_pandas(types_mapper=pd.ArrowDtype, ignore_metadata=True)
                yield frame.set_axis(range(done + 1, done + 1 + len(frame)))
                done += len(frame)
    except pa.ArrowException as error:
        raise RaymetaError(f"{path} is not a whole Parquet file ({first_line(error)}).") from error


def _read_xlsx(path: Path, wanted: cells.Wanted, reading: Reading) -> Chunks:
    import openpyxl

    try:
        with zipfile.ZipFile(path) as archive:
            cells.require_loadable(path, sum(part.file_size for part in archive.infolist()))
        with closing(openpyxl.load_workbook(path, read_only=True, data_only=True)) as book:
            sheet = _sheet(book, path, wanted, reading)
            rows = enumerate(sheet.values, 1)
            if reading.columns:
                yield from cells.framed(reading.columns, rows, path)
                return
            top = _top(sheet)
            place = cells.header_place(top, wanted)
            if place is None:
                header = max(top, key=cells.filled_width, default=())
                raise cells.missing_column(path, list(map(cells.cell_text, header)), wanted)
            yield from cells.framed(top[place], islice(rows, place + 1, None), path)
    except (KeyError, ParseError, ValueError, zipfile.BadZipFile) as error:
        raise RaymetaError(
            f"{path} is not a whole xlsx workbook ({first_line(error)}). Save it again as xlsx, "
            "without a password."
        ) from error


def _top(sheet: Any) -> list[tuple[Any, ...]]:
    return list(islice(sheet.values, cells.MAX_TITLE_ROWS))


def _sheet(book: Any, path: Path, wanted: cells.Wanted, reading: Reading) -> Any:
    sheets = {sheet.title: sheet for sheet in book.worksheets}
    for sheet in sheets.values():
        sheet.reset_dimensions()  # some programs store wrong ones, which would cut rows off
    if reading.sheet:
        if (title := cells.find_column(sheets, reading.sheet, path)) is None:
            raise RaymetaError(
                f"{path} has no sheet {reading.sheet!r}. {suggestion(reading.sheet, sheets)}"
            )
        return sheets[title]
    fitting = [
        title
        for title, sheet in sheets.items()
        if cells.header_place(_top(sheet), {} if reading.columns else wanted) is not None
    ]
    if len(fitting) > 1:
        raise RaymetaError(f"{path} has rows on sheets {listing(fitting)}. Choose with --sheet.")
    return sheets[next(iter(fitting or sheets))]


READERS = {
    ".csv": read_delimited,
    ".tsv": read_delimited,
    ".txt": read_delimited,
    ".json": read_json,
    ".jsonl": read_json_lines,
    ".ndjson": read_json_lines,
    ".parquet": _read_parquet,
    ".xlsx": _read_xlsx,
}
