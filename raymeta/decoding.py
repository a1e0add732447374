"""Open a file as text: UTF-8, UTF-16 or Windows-1252, with or without a byte-order mark."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import dropwhile, islice
from pathlib import Path
from typing import TextIO

import chardet

from raymeta.errors import RaymetaError

_ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252"]


@contextmanager
def open_text(
    path: Path, encoding: str | None = None, remedy: str = "Name its encoding with --encoding."
) -> Iterator[TextIO]:
    """Line ends of any kind are read as `\\n`."""
    encoding = encoding or chardet.detect(_sample(path), include_encodings=_ENCODINGS)["encoding"]
    try:
        file = path.open(encoding=encoding or "utf-8")
    except LookupError as error:
        raise RaymetaError(f"There is no encoding {encoding!r}. Try utf-8 or cp1252.") from error
    try:
        with file:
            yield file
    except UnicodeError as error:
        raise RaymetaError(f"{path} is not text in {file.encoding}. {remedy}") from error


def _sample(path: Path) -> bytes:
    """The part that tells encodings apart, which may lie far into a large file."""
    with path.open("rb") as file:
        blocks = iter(lambda: file.read(2**16), b"")
        telling = dropwhile(lambda block: block.isascii() and b"\0" not in block, blocks)
        return b"".join(islice(telling, 2))
