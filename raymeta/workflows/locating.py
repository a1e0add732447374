"""What MODEL means: a run folder, a model folder or a Hugging Face encoder."""

import os
from pathlib import Path

import numpy as np

from raymeta.errors import RaymetaError
from raymeta.models.pretrained import load_pretrained
from raymeta.models.saving import MANIFEST, TextBundle, load_bundle
from raymeta.models.text import TextModel
from raymeta.settings.recipe import DEFAULT_MAX_LENGTH


def model_folder(name: str | os.PathLike[str]) -> Path | None:
    path = Path(name).expanduser()
    for folder in (path, path / "model"):
        if (folder / MANIFEST).is_file():
            return folder
    if (path / "run.json").is_file():
        raise RaymetaError(f"The run in {path} has no model yet. Finish it with train --resume.")
    return None


def open_bundle(name: str | os.PathLike[str]) -> TextBundle:
    if folder := model_folder(name):
        return load_bundle(folder)
    encoder, tokenizer = load_pretrained(os.fspath(name))
    max_length = min(DEFAULT_MAX_LENGTH, encoder.longest_row)
    path = Path(name)
    history = [{"stage": "pretrained", "encoder": path.name if path.is_dir() else os.fspath(name)}]
    return TextBundle(
        TextModel(encoder, []), tokenizer, max_length, np.empty(0, np.uint64), history
    )
