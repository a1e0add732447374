"""Tell a bucket's address from a path, and a path that lasts from one that does not."""

import os
import re
from pathlib import Path

from raymeta.errors import RaymetaError

Address = str | os.PathLike[str]
DataDir = Address | None


def remote(address: Address) -> str | None:
    """The `s3://` address in its plain form, or None for a path."""
    text = os.fspath(address)
    if found := re.fullmatch(r"s3:/+(.*?)/*", text, re.IGNORECASE):  # pathlib drops one slash
        bucket = found[1].partition("/")[0]
        if not re.fullmatch(r"[\w.-]+", bucket):
            raise RaymetaError(
                "An S3 address reads s3://bucket/folder. Give keys in AWS_ACCESS_KEY_ID and "
                "AWS_SECRET_ACCESS_KEY, and another server in AWS_ENDPOINT_URL."
            )
        return f"s3://{re.sub('/+', '/', found[1])}"
    if found := re.match(r"(\w{2,})://", text):
        raise RaymetaError(f"raymeta cannot use {found[0]} addresses. Give a path or s3://.")
    return None


def absolute(address: Address, folder: Address = ".") -> str:
    """`address`, read as relative to `folder`."""
    if url := remote(address):
        return url
    path = Path(address).expanduser()
    if (base := remote(folder)) and not path.is_absolute():
        return f"s3://{os.path.normpath(Path(base.removeprefix('s3://'), path))}"
    return str((Path(folder).expanduser() / path).absolute())


def same_place(first: Address, second: Address) -> bool:
    paths = [Path(absolute(address)) for address in (first, second)]
    return paths[0] == paths[1] or (all(map(Path.exists, paths)) and paths[0].samefile(paths[1]))


def vanishes_with_job(address: Address) -> bool:
    """Ray unpacks a job's working folder among its own files, and deletes it later."""
    return not remote(address) and "runtime_resources" in Path(absolute(address)).resolve().parts


def require_lasting(address: Address) -> None:
    if vanishes_with_job(address):
        raise RaymetaError(
            f"The output {address} is inside the job's working folder, which Ray deletes. Give "
            "an s3:// address, or an absolute path on a disk that lasts."
        )
