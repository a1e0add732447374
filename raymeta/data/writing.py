"""Write a stream of frames as CSV, JSON Lines, Parquet or xlsx. A user's text stays text."""

import datetime
import json
import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, TextIO

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from raymeta.errors import RaymetaError, listing
from raymeta.storage.addresses import Address
from raymeta.storage.places import require_writable, written

Frames = Iterable[pd.DataFrame]
# A spreadsheet would run these. A signed number, or a lone sign, is not a formula.
_FORMULA = re.compile(r"(?![-+]\d[\d.,]*(?:[eE][-+]?\d+)?%?\Z)(?:\s*[-+=@].|[\t\r])", re.DOTALL)
_XLSX_ROWS, _XLSX_CELL_CHARS = 1_048_576, 32_767


def writer_for(address: Address) -> Callable[[Frames], None]:
    """Checks the path at once. The file appears only when all of it is written."""
    path = Path(address)
    write = _WRITERS.get(path.suffix.lower())
    if write is None or path.is_dir():
        raise RaymetaError(f"--output {address} should be a file that ends in {listing(_WRITERS)}.")
    require_writable(address)

    def write_whole(frames: Frames) -> None:
        with written(address) as draft:
            write(frames, draft)

    return write_whole


def write_csv(frames: Frames, file: TextIO, delimiter: str = ",") -> None:
    for place, frame in enumerate(frames):
        inert = [[_inert(value) for value in row] for row in _rows(frame)]
        pd.DataFrame(inert, columns=list(map(_inert, frame.columns)), dtype=object).to_csv(
            file, sep=delimiter, header=place == 0, index=False, lineterminator="\n"
        )


def _inert(value: Any) -> Any:
    value = _flat(value)
    return f"'{value}" if isinstance(value, str) and _FORMULA.match(value) else value


def _flat(value: Any) -> Any:
    return _json(value) if isinstance(value, list | dict) else value


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)


def _rows(frame: pd.DataFrame) -> Iterator[list[Any]]:
    """Plain Python values, with None for every kind of missing one."""
    columns = [column.tolist() for _, column in frame.items()]
    for row in zip(*columns, strict=True):
        yield [None if pd.isna(value) is True else value for value in row]


def _write_delimited(frames: Frames, path: Path) -> None:
    with path.open("w", encoding="utf-8", errors="replace", newline="") as file:
        write_csv(frames, file, "\t" if path.suffix.lower() == ".tsv" else ",")


def _write_json_lines(frames: Frames, path: Path) -> None:
    with path.open("w", encoding="utf-8", errors="replace") as file:
        for frame in frames:
            names = list(frame.columns)
            file.writelines(
                f"{_json(dict(zip(names, row, strict=True)))}\n" for row in _rows(frame)
            )


def _write_parquet(frames: Frames, path: Path) -> None:
    """A column's type is known only at its end, so the chunks wait on disk until then."""
    with TemporaryDirectory(dir=path.parent, prefix=path.name) as folder:
        parts: list[Path] = []
        types: dict[str, list[pa.DataType]] = {}
        for frame in frames:
            table = pa.table({name: _arrow(column) for name, column in frame.items()})
            parts.append(Path(folder, str(len(parts))))
            pq.write_table(table, parts[-1])
            for field in table.schema:
                types.setdefault(field.name, []).append(field.type)
        schema = pa.schema({name: _common_type(found) for name, found in types.items()})
        with pq.ParquetWriter(path, schema) as writer:
            for part in parts:
                table = pq.read_table(part)
                columns = [_as_type(table[field.name], field.type) for field in schema]
                writer.write_table(pa.table(columns, schema=schema))


def _arrow(column: pd.Series) -> pa.Array:
    try:
        return pa.array(column, from_pandas=True)
    except pa.ArrowException, OverflowError, UnicodeError:  # mixed types
        return _strings(row[0] for row in _rows(column.to_frame()))


def _strings(values: Iterable[Any]) -> pa.Array:
    texts = [None if v is None else str(_flat(v)).encode(errors="replace") for v in values]
    return pa.array(texts, pa.string())


def _common_type(types: list[pa.DataType]) -> pa.DataType:
    try:
        schemas = [pa.schema({"column": found}) for found in types]
        return pa.unify_schemas(schemas, promote_options="permissive").types[0]
    except pa.ArrowException:
        return pa.string()


def _as_type(column: pa.ChunkedArray, wanted: pa.DataType) -> Any:
    return _strings(column.to_pylist()) if wanted == pa.string() else column.cast(wanted)


def _write_xlsx(frames: Frames, path: Path) -> None:
    from openpyxl import Workbook
    from openpyxl.cell.cell import ILLEGAL_CHARACTERS_RE, WriteOnlyCell

    book = Workbook(write_only=True)
    sheet = book.create_sheet("predictions")

    def cell(value: Any) -> Any:
        dated = isinstance(value, datetime.date | datetime.time) and not getattr(value, "tzinfo", 0)
        # A spreadsheet keeps 15 digits, which would change a long id.
        exact = isinstance(value, float) or (isinstance(value, int) and abs(value) < 10**15)
        if value is None or dated or exact:
            return value
        text = ILLEGAL_CHARACTERS_RE.sub(" ", str(_flat(value))).encode(errors="replace").decode()
        if len(text) > _XLSX_CELL_CHARS:
            raise RaymetaError(f"An xlsx cell holds {_XLSX_CELL_CHARS:,} characters. Write CSV.")
        result = WriteOnlyCell(sheet, text)
        result.data_type = "s"  # never a formula
        return result

    written = 1
    try:
        for place, frame in enumerate(frames):
            if (written := written + len(frame)) > _XLSX_ROWS:
                raise RaymetaError(f"An xlsx sheet holds {_XLSX_ROWS:,} rows. Write CSV.")
            for row in [list(frame.columns)] * (place == 0) + list(_rows(frame)):
                sheet.append([cell(value) for value in row])
    finally:
        book.save(path)  # also closes the sheet's temporary file


_WRITERS = {
    ".csv": _write_delimited,
    ".tsv": _write_delimited,
    ".jsonl": _write_json_lines,
    ".parquet": _write_parquet,
    ".xlsx": _write_xlsx,
}
