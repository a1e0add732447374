"""Write files and folders so that a reader sees them whole or not at all."""

import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

PARTIAL = ".partial-"


@contextmanager
def staged(target: Path) -> Iterator[Path]:
    """A path to write a file or folder at. It becomes `target` if the block succeeds."""
    target = target.resolve()
    target.parent.mkdir(parents=True, exist_ok=True)
    # A folder that exists may be a mounted volume or the working folder, so it is filled instead.
    filling = target.is_dir()
    draft = (
        target if filling else target.parent
    ) / f"{PARTIAL}{secrets.token_hex(4)}-{target.name}"
    try:
        yield draft
        for path in filter(Path.is_file, [draft, *draft.rglob("*")]):
            with path.open("rb+") as file:
                os.fsync(file.fileno())
        for path in list(draft.iterdir()) if filling else [draft]:
            path.replace(target / path.name if filling else target)
    finally:
        remove(draft)


def remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def cache_folder(name: str) -> Path:
    folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "raymeta", name)
    with suppress(OSError):  # a cache is optional; whoever needs the folder meets the error
        folder.mkdir(parents=True, exist_ok=True)
    return folder
