"""Checkpoints: the outer update's state in safetensors, with a JSON manifest."""

import hashlib
import json
import logging
from pathlib import Path

import xxhash
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file

from raymeta.errors import RaymetaError, first_line
from raymeta.files import remove, staged
from raymeta.meta.blocks import BlockLayout
from raymeta.meta.update import State

log = logging.getLogger(__name__)
FORMAT_VERSION = 1


class CheckpointStore:
    def __init__(self, folder: Path, layout: BlockLayout, keep: int) -> None:
        self.folder, self.keep = folder, keep
        # Flat buffers mean nothing without the order and shapes of their parameters.
        self.layout = {
            block: [[name, list(shape)] for name, shape in shapes.items()]
            for block, shapes in layout.shapes.items()
        }

    def save(self, step: int, state: State, best_step: int | None) -> None:
        """Keeps the newest few, and that of `best_step`."""
        try:
            with staged(self._path(step)) as draft:
                draft.mkdir()
                save_file(state, draft / "state.safetensors")
                manifest = {
                    "format_version": FORMAT_VERSION,
                    "step": step,
                    "checksum": _checksum(draft / "state.safetensors"),
                    "layout": self.layout,
                }
                (draft / "manifest.json").write_text(json.dumps(manifest))
        except (OSError, SafetensorError) as error:
            raise RaymetaError(
                f"Cannot write a checkpoint in {self.folder}: {first_line(error)}. Earlier ones "
                "are whole: free some space, then continue with --resume."
            ) from error
        for old in self._steps()[: -self.keep]:
            if old != best_step:
                remove(self._path(old))

    def latest(self) -> tuple[int, State] | None:
        for step in reversed(self._steps()):
            if state := self.load(step, "using the one before"):
                return step, state
        return None

    def load(self, step: int, otherwise: str) -> State | None:
        """None for a damaged checkpoint, which is set aside."""
        path = self._path(step)
        try:
            manifest = json.loads((path / "manifest.json").read_text())
            if manifest["format_version"] > FORMAT_VERSION:
                raise RaymetaError(f"{path} is from a newer raymeta. Upgrade to resume it.")
            if manifest["checksum"] != _checksum(path / "state.safetensors"):
                raise ValueError("its checksum differs")
            if manifest["layout"] != self.layout:
                raise RaymetaError(f"{path} holds other parameters than this model has.")
        except (FileNotFoundError, KeyError, TypeError, ValueError) as error:
            log.warning(
                "Checkpoint %s is damaged (%s); %s.", path.name, first_line(error), otherwise
            )
            if path.exists():
                aside = path.with_name(f"damaged-{path.name}")
                remove(aside)
                path.rename(aside)
            return None
        return load_file(path / "state.safetensors")

    def _path(self, step: int) -> Path:
        return self.folder / f"step-{step:08d}"

    def _steps(self) -> list[int]:
        return sorted(int(path.name[5:]) for path in self.folder.glob("step-" + "[0-9]" * 8))


def _checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_64).hexdigest()
