"""One way in for every kind of DATA: a file, a corpus, a Hub data set or an object in memory."""

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd

from raymeta.data import cells, hub
from raymeta.data.catalogue import CORPORA, Corpus
from raymeta.data.corpora import find_corpus, read_corpus, scoring_split
from raymeta.data.tables import READERS, read_table
from raymeta.errors import RaymetaError, suggestion
from raymeta.settings.source import Reading, Source
from raymeta.storage.addresses import DataDir, remote
from raymeta.storage.places import local_copy

_HUB_NAME = re.compile(r"\w[\w.-]*/[\w.-]+(:[\w.-]+)?")
_FAMILIES = {name.partition("/")[0] for name in CORPORA}
_SURROGATE = re.compile("[\ud800-\udfff]")


@dataclass(frozen=True)
class Chunk:
    frame: pd.DataFrame  # every column, as it was read
    columns: dict[str, Any]  # the frame's name for each role, such as `text` or `label`

    def cells(self, role: str) -> list[Any]:
        return self.frame[self.columns[role]].tolist()

    def texts(self, role: str, origin: str) -> list[str] | None:
        if role not in self.columns:
            return None
        texts = [cells.cell_text(cell) for cell in self.cells(role)]
        if max(map(len, texts), default=0) > cells.MAX_CELL_CHARS:
            raise cells.cell_too_long(origin)
        # Half an emoji, left where JSON text was cut short, is not valid Unicode.
        return [text if text.isascii() else _SURROGATE.sub("\ufffd", text) for text in texts]


@dataclass(frozen=True)
class Input:
    title: str
    table: Any
    reading: Reading
    corpus: Corpus | None = None
    origin: str | None = None
    sample: bool = False

    def chunks(self, *, labelled: bool) -> Iterator[Chunk]:
        reading = self.reading
        wanted = {
            "text": reading.text or "text",
            "text_pair": reading.text_pair,
            "target": reading.target,
            "label": (reading.label or "label") if labelled else None,
            "group_by": getattr(reading, "group_by", None),
        }
        required = {role: name for role, name in wanted.items() if name}
        optional = {} if reading.target else {"text_pair": "text_pair"}
        for frame in read_table(self.table, required, reading):
            columns = {
                role: column
                for role, name in (optional | required).items()
                if (column := cells.find_column(frame.columns, name, self.title)) is not None
            }
            if required.keys() - columns.keys():
                raise cells.missing_column(self.title, list(frame.columns), required)
            if labelled and columns["label"] in (columns["text"], columns.get("text_pair")):
                raise RaymetaError(f"{self.title}: the text and the label are the same column.")
            yield Chunk(frame, columns)


def open_source(source: Source, data_dir: DataDir) -> Input:
    data = source.corpus or source.path or source.dataset
    if source.corpus:
        find_corpus(source.corpus)
    return open_input(data, source, data_dir)


def open_input(data: Any, reading: Reading, data_dir: DataDir, *, scoring: bool = False) -> Input:
    """With `scoring`, a corpus or data set gives its held-out split, not its training one."""
    if isinstance(data, str) and data.lower() in CORPORA and not Path(data).is_file():
        split = read_corpus(
            data, reading.split or (scoring_split(data) if scoring else None), data_dir
        )
        return Input(data, split.frame, reading, find_corpus(data), split.origin, split.sample)
    title = "the data"
    if isinstance(data, str | os.PathLike):
        title, path = remote(data) or os.fspath(data), local_copy(data)
        if path.is_dir():
            data = hub.load_dataset(str(path), "Give one file, or a folder in the Hub's layout.")
        elif isinstance(data, os.PathLike) or path.exists() or path.suffix.lower() in READERS:
            if reading.split:
                raise RaymetaError(f"--split is for corpora and data sets, and {path} is a file.")
            return Input(title, path, reading, origin=path.name)
        elif _HUB_NAME.fullmatch(title) and title.partition("/")[0] not in _FAMILIES:
            data = hub.load_dataset(title, "It is not a file or a corpus either.")
        else:
            raise RaymetaError(
                f"There is no file or corpus {title!r}. {suggestion(title, CORPORA)}"
            )
    if scoring and not reading.split and type(data).__name__.endswith("DatasetDict"):
        held_out = (split for split in ("test", "validation", "dev") if split in data)
        reading = reading.model_copy(update={"split": next(held_out, None)})
    return Input(title, data, reading, origin=Path(title).name if Path(title).is_dir() else title)
