"""The objects under one `s3://` address, through pyarrow's file system."""

import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from pyarrow import ArrowException, fs

from raymeta.errors import RaymetaError, first_line

# A reader takes a folder for whole once one of these is in it, so they are uploaded last.
_MANIFESTS = (
    "manifest.json",
    "raymeta.json",
    "run.json",
    "sweep.json",
    "comparison.json",
    "trials.json",
)
_CHUNK_BYTES = 64 * 2**20
_SILENT_SECONDS = 8  # then a request is tried again, three times in all


def in_upload_order(names: Iterable[str]) -> list[str]:
    return sorted(names, key=lambda name: (Path(name).name in _MANIFESTS, -name.count("/"), name))


class Bucket:
    """Names are relative to the address. The empty name is the address itself."""

    def __init__(self, address: str) -> None:
        self.address, self.root = address, address.removeprefix("s3://")
        self.name = self.root.partition("/")[0]
        server = os.environ.get("AWS_ENDPOINT_URL")
        with self._reaching():
            self.files = fs.S3FileSystem(
                endpoint_override=server,
                region=None if server else fs.resolve_s3_region(self.name),
                request_timeout=_SILENT_SECONDS,
            )

    def require_bucket(self) -> None:
        with self._reaching():
            if self.files.get_file_info(self.name).type == fs.FileType.NotFound:
                raise RaymetaError(f"There is no bucket {self.name!r}. Create it first.")

    def is_file(self, name: str = "") -> bool:
        with self._reaching():
            return self.files.get_file_info(self._key(name)).is_file

    def names(self) -> list[str]:
        with self._reaching():
            selector = fs.FileSelector(self.root, allow_not_found=True, recursive=True)
            found = [entry.path for entry in self.files.get_file_info(selector) if entry.is_file]
        names = [key.removeprefix(self.root).lstrip("/") for key in found]
        return [name for name in names if ".." not in name.split("/")]

    def read(self, name: str) -> bytes | None:
        with self._reaching():
            try:
                with self.files.open_input_stream(self._key(name), compression=None) as source:
                    return source.read()
            except FileNotFoundError:
                return None

    def upload(self, name: str, source: BinaryIO) -> None:
        with (
            self._reaching(),
            self.files.open_output_stream(self._key(name), compression=None) as target,
        ):
            shutil.copyfileobj(source, target, _CHUNK_BYTES)

    def download(self, name: str, path: Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        with (
            self._reaching(),
            self.files.open_input_stream(self._key(name), compression=None) as source,
            path.open("wb") as target,
        ):
            shutil.copyfileobj(source, target, _CHUNK_BYTES)

    def delete(self, name: str) -> None:
        """A file, or a folder with all that is in it."""
        with self._reaching(), suppress(FileNotFoundError):
            entry = self.files.get_file_info(self._key(name))
            (self.files.delete_file if entry.is_file else self.files.delete_dir)(entry.path)

    def _key(self, name: str) -> str:
        return f"{self.root}/{name}".rstrip("/")

    @contextmanager
    def _reaching(self) -> Iterator[None]:
        try:
            yield
        except (OSError, ArrowException) as error:
            raise RaymetaError(
                f"Cannot use {self.address}: {first_line(error).rstrip('.')}. Check the network, "
                "the bucket's name and your AWS credentials."
            ) from error
