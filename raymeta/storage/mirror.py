"""A local folder whose changes go to a bucket in the background, under a lease."""

import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import xxhash

from raymeta.errors import RaymetaError
from raymeta.files import cache_folder, remove
from raymeta.storage import lease
from raymeta.storage.bucket import Bucket, in_upload_order

_PUSH_SECONDS = 5
_OUTAGE_SECONDS = 30  # a shorter one is ridden out


class Mirror:
    def __init__(self, bucket: Bucket) -> None:
        self.bucket, self.lease = bucket, lease.Lease(bucket)
        self.pushed: dict[str, tuple[int, ...]] = {}
        self.failure: RaymetaError | None = None

    @contextmanager
    def held(self) -> Iterator[Path]:
        """Yields the local copy, which starts with what the bucket holds."""
        self.lease.acquire()
        uploads, prefix = (
            cache_folder("uploads"),
            xxhash.xxh3_64_hexdigest(self.bucket.address.encode()),
        )
        for stale in uploads.glob(f"{prefix}*"):  # left by a killed run
            remove(stale)
        self.path = Path(tempfile.mkdtemp(prefix=prefix, dir=uploads))
        try:
            with self._repeating(self.lease.renew, lease.RENEW_SECONDS):
                self._pull()
                try:
                    with self._repeating(self._push, _PUSH_SECONDS):
                        yield self.path
                finally:
                    self._last_push()
        finally:
            if not self.failure:
                with suppress(RaymetaError):  # it expires by itself
                    self.lease.release()

    def check(self) -> None:
        if self.failure:
            raise self.failure

    def _pull(self) -> None:
        try:
            for name in set(self.bucket.names()) - {lease.NAME}:
                self.bucket.download(name, self.path / name)
        except BaseException:
            remove(self.path)
            raise
        self.pushed = self._versions()

    def _last_push(self) -> None:
        try:
            self.check()
            self._push()
        except RaymetaError as error:
            self.failure = error
            raise RaymetaError(
                f"{error} Earlier checkpoints there are whole: continue with --resume. The newest "
                f"files are kept in {self.path}."
            ) from error
        remove(self.path)

    def _push(self) -> None:
        """Deletes only after every upload, so that the bucket always holds a whole checkpoint."""
        versions = self._versions()
        changed = [name for name in versions if versions[name] != self.pushed.get(name)]
        with ExitStack() as stack:
            # Opened first: a checkpoint may be replaced while its upload is under way.
            files = {name: stack.enter_context((self.path / name).open("rb")) for name in changed}
            for name in in_upload_order(files):
                self.lease.confirm()
                self.bucket.upload(name, files[name])
                self.pushed[name] = versions[name]
        folders = {folder for name in versions for folder in Path(name).parents} | {Path()}
        for name in self.pushed.keys() - versions.keys():
            self.lease.confirm()
            gone = [path for path in (Path(name), *Path(name).parents) if path not in folders]
            self.bucket.delete(gone[-1].as_posix())
            del self.pushed[name]

    def _versions(self) -> dict[str, tuple[int, ...]]:
        """Locks and drafts, whose names start with a dot, stay local."""
        versions: dict[str, tuple[int, ...]] = {}
        for folder, subfolders, files in self.path.walk(on_error=_raise):
            subfolders[:] = [name for name in subfolders if not name.startswith(".")]
            for path in (folder / name for name in files if not name.startswith(".")):
                status = path.stat()
                name = path.relative_to(self.path).as_posix()
                versions[name] = (status.st_ino, status.st_size, status.st_mtime_ns)
        return versions

    @contextmanager
    def _repeating(self, action: Callable[[], None], seconds: float) -> Iterator[None]:
        stop = threading.Event()

        def repeat() -> None:
            worked = time.monotonic()
            while not stop.wait(seconds):
                try:
                    action()
                    worked = time.monotonic()
                except FileNotFoundError:  # the folder changed under the listing: next time
                    continue
                except RaymetaError as error:
                    lost = isinstance(error, lease.LeaseLost)
                    if lost or time.monotonic() - worked > _OUTAGE_SECONDS:
                        self.failure = error
                        return

        thread = threading.Thread(target=repeat, daemon=True)
        thread.start()
        try:
            yield
        finally:
            stop.set()
            thread.join()


def _raise(error: OSError) -> None:
    raise error
