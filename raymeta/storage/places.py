"""Read from, write to and hold a path or an `s3://` address, all as local files."""

import atexit
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from filelock import FileLock, Timeout

from raymeta.errors import RaymetaError
from raymeta.files import cache_folder, remove, staged
from raymeta.storage.addresses import Address, absolute, remote, require_lasting

if TYPE_CHECKING:
    from raymeta.storage.bucket import Bucket

LOCK = ".lock"


def _bucket(url: str) -> Bucket:
    from raymeta.storage.bucket import Bucket  # pyarrow is slow to import

    return Bucket(url)


def is_file(folder: Address, name: str) -> bool:
    url = remote(folder)
    return _bucket(url).is_file(name) if url else Path(absolute(name, folder)).is_file()


def read_text(folder: Address, name: str) -> str:
    if url := remote(folder):
        return (_bucket(url).read(name) or b"").decode()
    return Path(absolute(name, folder)).read_text()


def local_copy(address: Address) -> Path:
    """The path itself, or a download that lasts as long as this process."""
    if not (url := remote(address)):
        return Path(address).expanduser()
    bucket = _bucket(url)
    names = [""] if bucket.is_file() else bucket.names()
    if not names:
        raise RaymetaError(f"There is nothing at {url}.")
    folder = Path(tempfile.mkdtemp(prefix="raymeta-"))
    atexit.register(remove, folder)
    for name in names:
        bucket.download(name, folder / Path(url).name / name)
    return folder / Path(url).name


def require_writable(address: Address) -> None:
    require_lasting(address)
    if url := remote(address):
        _bucket(url).require_bucket()


def require_vacant(address: Address, remedy: str = "Choose another --output.") -> None:
    require_writable(address)
    if url := remote(address):
        bucket = _bucket(url)
        taken = bucket.is_file() or any(name != ".lease" for name in bucket.names())
    else:
        folder = Path(address).expanduser()
        taken = folder.exists() and (
            not folder.is_dir() or any(path.name != LOCK for path in folder.iterdir())
        )
    if taken:
        raise RaymetaError(f"{address} already holds something, and is never overwritten. {remedy}")


@contextmanager
def written(address: Address) -> Iterator[Path]:
    """A path to write a file or folder at. It reaches `address` if the block succeeds."""
    if not (url := remote(address)):
        with staged(Path(address).expanduser()) as draft:
            yield draft
        return
    from raymeta.storage.bucket import in_upload_order

    folder = Path(tempfile.mkdtemp(dir=cache_folder("uploads")))
    draft = folder / Path(url).name
    try:
        yield draft
    except BaseException:
        remove(folder)
        raise
    try:
        bucket = _bucket(url)
        paths = filter(Path.is_file, [draft, *draft.rglob("*")])
        for name in in_upload_order("/".join(path.relative_to(draft).parts) for path in paths):
            with (draft / name).open("rb") as file:
                bucket.upload(name, file)
    except RaymetaError as error:
        raise RaymetaError(f"{error} The result is kept in {draft}.") from error
    remove(folder)


@dataclass(frozen=True)
class Folder:
    address: str
    path: Path  # where its files are written on this machine
    check: Callable[[], None] = lambda: None  # raises once they no longer reach the address


@contextmanager
def held(address: Address) -> Iterator[Folder]:
    """The folder for this process alone, with what it holds already."""
    if url := remote(address):
        from raymeta.storage.mirror import Mirror

        mirror = Mirror(_bucket(url))
        with mirror.held() as path:
            yield Folder(url, path, mirror.check)
        return
    path = Path(absolute(address))
    path.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(path / LOCK).acquire(blocking=False)
    except Timeout as error:
        raise RaymetaError(f"Another run is using {address}. Stop it first.") from error
    with lock:
        yield Folder(str(address), path)
