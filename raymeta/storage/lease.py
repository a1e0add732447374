"""One writer for a bucket folder. S3 has no locks, so the holder keeps rewriting a small file."""

import io
import logging
import secrets
import time

from raymeta.errors import RaymetaError
from raymeta.storage.bucket import Bucket

log = logging.getLogger(__name__)
NAME = ".lease"
RENEW_SECONDS = 2
_EXPIRY_SECONDS = 20


class LeaseLost(RaymetaError):
    pass


class Lease:
    def __init__(self, bucket: Bucket) -> None:
        self.bucket, self.holder = bucket, secrets.token_hex(8).encode()

    def acquire(self) -> None:
        """Expiry is judged by watching the file, since machines' clocks may differ."""
        if seen := self.bucket.read(NAME):
            log.info("Checking that the run which holds %s has ended.", self.bucket.address)
            expiry = time.monotonic() + _EXPIRY_SECONDS
            while time.monotonic() < expiry and (now := self.bucket.read(NAME)):
                if now != seen:
                    raise self._taken()
                time.sleep(0.5)
        self._write()
        time.sleep(1)  # of two runs that start together, the later write wins
        self.confirm()

    def confirm(self) -> None:
        if not (self.bucket.read(NAME) or self.holder).startswith(self.holder):
            raise self._taken()

    def renew(self) -> None:
        self.confirm()
        self._write()

    def release(self) -> None:
        self.confirm()
        self.bucket.delete(NAME)

    def _write(self) -> None:
        self.bucket.upload(NAME, io.BytesIO(b"%s %d" % (self.holder, time.time_ns())))

    def _taken(self) -> LeaseLost:
        return LeaseLost(f"Another run is using {self.bucket.address}. Stop it first.")
