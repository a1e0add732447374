"""A run, sweep or comparison on disk: claimed by one process, resumed with the same inputs."""

import json
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any, Literal

from raymeta.errors import RaymetaError, first_line
from raymeta.files import PARTIAL, remove, staged
from raymeta.settings.yaml_files import read_yaml, write_yaml
from raymeta.storage import places
from raymeta.storage.addresses import Address, remote

FORMAT_VERSION = 1
Kind = Literal["run", "sweep", "comparison"]
# These change where and how fast a run goes, not what it computes. Data and encoders are
# compared by their content instead.
_FREE_ON_RESUME = re.compile(
    r"workers|gpus_per_worker|cuda_graphs|transport|deadline_seconds"
    r"|checkpoints\..*|inner\.recompute"
    r"|encoder|\w+\.\d+\.(path|dataset|prices)"
)


@dataclass(frozen=True)
class Run:
    address: Address

    def __fspath__(self) -> str:
        return os.fspath(self.address)

    @property
    def path(self) -> Path:
        """The folder on this machine. A run in a bucket is downloaded."""
        return places.local_copy(self.address)

    @property
    def metrics(self) -> list[dict[str, Any]]:
        """One record for each finished step."""
        lines = places.read_text(self.address, "metrics.jsonl").splitlines(keepends=True)
        return [json.loads(line) for line in lines if line.endswith("\n")]

    @property
    def losses(self) -> list[float | None]:
        return [record["loss"] for record in self.metrics]


def checked_output(output: Address | None, kind: Kind, resume: bool) -> str:
    """Without a place, a new folder under `runs/`."""
    output = output or Path("runs", datetime.now().strftime("%Y%m%d-%H%M%S-%f"))
    address = remote(output) or str(Path(output).expanduser())
    if not resume:
        places.require_vacant(
            address, f"Choose another --output, or continue a {kind} with --resume."
        )
    elif places.is_file(address, f"{kind}.json"):
        places.require_writable(address)
    else:
        places.require_vacant(address, f"It is not a {kind} folder, so there is nothing to resume.")
    return address


@contextmanager
def claimed(
    address: str, kind: Kind, recipe: Mapping[str, Any], inputs: Mapping[str, Any], resume: bool
) -> Iterator[places.Folder]:
    """`inputs` describes the data and starting weights, with fingerprints of each."""
    with places.held(address) as folder:
        manifest = folder.path / f"{kind}.json"
        fresh = not manifest.is_file()
        if not fresh and not resume:
            raise RaymetaError(f"Another {kind} has taken {address}. Choose another --output.")
        try:
            if fresh:
                write_yaml(recipe, folder.path / "recipe.yaml")
                with staged(manifest) as draft:
                    record = {"format_version": FORMAT_VERSION, **inputs}
                    draft.write_text(json.dumps(record, indent=1))
            else:
                _require_same(address, manifest, {**recipe, **inputs})
            for leftover in list(folder.path.rglob(f"{PARTIAL}*")):
                remove(leftover)
            yield folder
        except (RaymetaError, OSError) as error:
            if fresh and not _has_results(folder.path):  # the corrected command can use it
                for name in (manifest.name, "recipe.yaml", "metrics.jsonl", "tensorboard"):
                    remove(folder.path / name)
                remove(folder.path / places.LOCK)
            if isinstance(error, RaymetaError):
                raise
            raise RaymetaError(
                f"Cannot write in {folder.path}: {first_line(error)}. Earlier checkpoints are "
                "whole: mend that, then continue with --resume."
            ) from error


def _has_results(folder: Path) -> bool:
    records = (folder / name for name in ("metrics.jsonl", "trials.json", "results.jsonl"))
    return any(path.is_file() and path.stat().st_size for path in records)


def _require_same(address: str, manifest: Path, given: Mapping[str, Any]) -> None:
    try:
        stored = json.loads(manifest.read_text())
        if stored.pop("format_version") > FORMAT_VERSION:
            raise RaymetaError(f"{address} is from a newer raymeta. Upgrade to resume it.")
        before = dict(_leaves(read_yaml(manifest.with_name("recipe.yaml")) | stored))
    except (FileNotFoundError, KeyError, TypeError, ValueError) as error:
        raise RaymetaError(
            f"Cannot resume {address}: its {manifest.name} or recipe.yaml is damaged."
        ) from error
    now = dict(_leaves(given))
    changes = [
        f"{key} was {before.get(key)!r} and is now {now.get(key)!r}"
        for key in before | now
        if before.get(key) != now.get(key) and not _FREE_ON_RESUME.fullmatch(key)
    ]
    if changes:
        raise RaymetaError(
            f"Cannot resume {address} with other settings or data: {'; '.join(changes[:5])}. "
            "Restore them, or choose another --output."
        )


def _leaves(value: Any, *path: object) -> Iterator[tuple[str, Any]]:
    if isinstance(value, Mapping | list):
        for key, child in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _leaves(child, *path, key)
    else:
        yield ".".join(map(str, path)), value
