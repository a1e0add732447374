"""A run folder: claimed by one process, and resumed only with the same settings and data."""

import json
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from raymeta.errors import RaymetaError
from raymeta.files import PARTIAL, remove, require_vacant, staged
from raymeta.settings.yaml_files import read_yaml, write_yaml

FORMAT_VERSION = 1
# These change where and how fast a run goes, not what it computes. Data and encoders are
# compared by their content instead.
_FREE_ON_RESUME = re.compile(
    r"workers|gpus_per_worker|checkpoints\..*|inner\.recompute|encoder|\w+\.\d+\.path"
)


@dataclass(frozen=True)
class Run:
    path: Path

    @classmethod
    def at(cls, output: str | os.PathLike[str] | None) -> "Run":
        """Without a place, a new folder under `runs/`."""
        default = Path("runs", datetime.now().strftime("%Y%m%d-%H%M%S-%f"))
        return cls(Path(output or default).expanduser())

    def __fspath__(self) -> str:
        return str(self.path)

    @property
    def metrics(self) -> list[dict[str, Any]]:
        """One record for each finished step."""
        lines = (self.path / "metrics.jsonl").read_text().splitlines(keepends=True)
        return [json.loads(line) for line in lines if line.endswith("\n")]

    @property
    def losses(self) -> list[float | None]:
        return [record["loss"] for record in self.metrics]

    def check_output(self, resume: bool) -> None:
        if not resume:
            require_vacant(self.path, "Choose another --output, or continue a run with --resume.")
        elif not (self.path / "run.json").is_file():
            require_vacant(self.path, "It is not a run folder, so there is nothing to resume.")

    @contextmanager
    def claimed(
        self, recipe: Mapping[str, Any], inputs: Mapping[str, Any], resume: bool
    ) -> Iterator[None]:
        """`inputs` describes the data and starting weights, with fingerprints of each."""
        self.check_output(resume)
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            lock = FileLock(self.path / ".lock").acquire(blocking=False)
        except Timeout as error:
            raise RaymetaError(f"Another run is using {self.path}. Stop it first.") from error
        with lock:
            fresh = not (self.path / "run.json").is_file()
            if fresh:
                write_yaml(recipe, self.path / "recipe.yaml")
                (self.path / "metrics.jsonl").touch()
                with staged(self.path / "run.json") as draft:
                    record = {"format_version": FORMAT_VERSION, **inputs}
                    draft.write_text(json.dumps(record, indent=1))
            else:
                self._require_same(recipe, inputs)
            for leftover in list(self.path.rglob(f"{PARTIAL}*")):
                remove(leftover)
            try:
                yield
            except RaymetaError:
                if fresh and not self.metrics:  # so that the corrected command can use the folder
                    for name in (
                        "run.json",
                        "recipe.yaml",
                        "metrics.jsonl",
                        "tensorboard",
                        ".lock",
                    ):
                        remove(self.path / name)
                raise

    def _require_same(self, recipe: Mapping[str, Any], inputs: Mapping[str, Any]) -> None:
        stored = json.loads((self.path / "run.json").read_text())
        if stored.pop("format_version") > FORMAT_VERSION:
            raise RaymetaError(f"{self.path} is from a newer raymeta. Upgrade to resume it.")
        before = dict(_leaves(read_yaml(self.path / "recipe.yaml") | stored))
        now = dict(_leaves({**recipe, **inputs}))
        changes = [
            f"{key} was {before.get(key)!r} and is now {now.get(key)!r}"
            for key in before | now
            if before.get(key) != now.get(key) and not _FREE_ON_RESUME.fullmatch(key)
        ]
        if changes:
            raise RaymetaError(
                f"Cannot resume {self.path} with other settings or data: {'; '.join(changes[:5])}. "
                "Restore them, or choose another --output."
            )


def _leaves(value: Any, *path: object) -> Iterator[tuple[str, Any]]:
    if isinstance(value, Mapping | list):
        for key, child in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _leaves(child, *path, key)
    else:
        yield ".".join(map(str, path)), value
