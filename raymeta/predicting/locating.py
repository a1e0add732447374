"""What MODEL means: a run folder, a model folder or a Hugging Face encoder."""

import os
from pathlib import Path

import numpy as np

from raymeta.errors import RaymetaError
from raymeta.models.pretrained import load_pretrained
from raymeta.models.saving import MANIFEST, TextBundle, load_bundle, opened
from raymeta.models.stock_saving import StockBundle, load_stock_bundle
from raymeta.models.text import TextModel
from raymeta.settings.recipe import DEFAULT_MAX_LENGTH
from raymeta.storage.addresses import Address, absolute, remote
from raymeta.storage.places import is_file, local_copy


def model_folder(name: Address) -> Path | None:
    for folder in (name, absolute("model", name)):
        if is_file(folder, MANIFEST):
            return local_copy(folder)
    if is_file(name, "run.json"):
        raise RaymetaError(
            f"The run in {os.fspath(name)} has no model yet. Finish it with train --resume."
        )
    if is_file(name, "sweep.json"):
        raise RaymetaError(f"{os.fspath(name)} is a sweep. Train its best.yaml to get a model.")
    return None


def open_any_bundle(name: Address) -> TextBundle | StockBundle:
    if folder := model_folder(name):
        with opened(folder) as manifest:
            kind = manifest["model"]
        return load_stock_bundle(folder) if kind == "stock" else load_bundle(folder)
    return open_bundle(name)


def open_bundle(name: Address) -> TextBundle:
    if folder := model_folder(name):
        return load_bundle(folder)
    source = str(local_copy(name)) if remote(name) else os.fspath(name)
    encoder, tokenizer = load_pretrained(source)
    max_length = min(DEFAULT_MAX_LENGTH, encoder.longest_row)
    path = Path(source)
    history = [{"stage": "pretrained", "encoder": path.name if path.is_dir() else source}]
    return TextBundle(
        TextModel(encoder, []), tokenizer, max_length, np.empty(0, np.uint64), history
    )
