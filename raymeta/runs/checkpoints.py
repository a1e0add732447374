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

    def save(self, step: int, state: State) -> None:
        try:
            with staged(self.folder / f"step-{step:08d}") as draft:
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
        for old in self._newest_first()[self.keep :]:
            remove(old)

    def latest(self) -> tuple[int, State] | None:
        """The newest whole checkpoint. Damaged ones are set aside."""
        for path in self._newest_first():
            try:
                manifest = json.loads((path / "manifest.json").read_text())
                if manifest["format_version"] > FORMAT_VERSION:
                    raise RaymetaError(f"{path} is from a newer raymeta. Upgrade to resume it.")
                if manifest["checksum"] != _checksum(path / "state.safetensors"):
                    raise ValueError("its checksum differs")
            except (FileNotFoundError, KeyError, TypeError, ValueError) as error:
                log.warning("%s is damaged (%s); using the one before.", path, first_line(error))
                aside = path.with_name(f"damaged-{path.name}")
                remove(aside)
                path.rename(aside)
                continue
            if manifest["layout"] != self.layout:
                raise RaymetaError(f"{path} holds other parameters than this model has.")
            return manifest["step"], load_file(path / "state.safetensors")
        return None

    def _newest_first(self) -> list[Path]:
        return sorted(self.folder.glob("step-*"), reverse=True)


def _checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_64).hexdigest()
