"""A model folder: safetensors and JSON under a format version, never pickle."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
import safetensors.torch
import torch
from safetensors import SafetensorError

from raymeta.batches import Head
from raymeta.errors import RaymetaError, first_line
from raymeta.models.encoder import Encoder
from raymeta.models.pretrained import load_encoder, load_pretrained, quiet_transformers
from raymeta.models.rates import InnerSteps, LearnedRates
from raymeta.models.ssenm import Parts, Ssenm
from raymeta.models.text import TextModel
from raymeta.protocol import Model

FORMAT_VERSION = 1
MANIFEST = "raymeta.json"


@dataclass(frozen=True)
class TextBundle:
    """A text model with all that it needs to read new rows and account for old ones."""

    model: TextModel
    tokenizer: Any
    max_length: int
    seen: np.ndarray  # sorted hashes of the rows it was trained or adapted on
    history: list[dict[str, Any]]  # where those rows came from
    inner_steps: InnerSteps | None = None
    bare: Encoder | None = None  # before meta-training, for tasks that it did not help

    def to(self, device: torch.device | str) -> TextBundle:
        for module in filter(None, (self.model, self.bare)):
            module.to(device)
        return self


def save_bundle(bundle: TextBundle, folder: Path) -> None:
    model = bundle.model
    if bundle.bare:
        with quiet_transformers():
            bundle.bare.transformer.save_pretrained(folder / "bare")
    safetensors.numpy.save_file({"hashes": bundle.seen}, folder / "seen.safetensors")
    manifest: dict[str, Any] = {
        "model": model.kind,
        "pooling": model.pooling,
        "heads": [asdict(head) for head in model.specs],
    }
    if isinstance(model, Ssenm):
        manifest |= {"parts": asdict(model.parts), "mixup_alpha": model.mixup_alpha}
    save_parts(bundle, model.encoder, manifest, folder)


def save_parts(bundle: Any, encoder: Encoder, manifest: dict[str, Any], folder: Path) -> None:
    """What every kind of model stores."""
    with quiet_transformers():
        encoder.transformer.save_pretrained(folder / "encoder")
        bundle.tokenizer.save_pretrained(folder / "encoder")
    top = {name: value.cpu().clone() for name, value in _top(bundle.model).items()}
    safetensors.torch.save_file(top, folder / "top.safetensors")
    rates = getattr(bundle.model, "inner_rates", None)
    common = {
        "format_version": FORMAT_VERSION,
        "max_length": bundle.max_length,
        "history": bundle.history,
        "inner_steps": bundle.inner_steps and asdict(bundle.inner_steps),
        "inner_rates": rates and {"layers": list(rates.columns), "steps": len(rates.log_factors)},
    }
    (folder / MANIFEST).write_text(json.dumps(common | manifest, indent=1))


def _top(model: Model) -> dict[str, torch.Tensor]:
    return {
        name: value for name, value in model.state_dict().items() if not name.startswith("encoder.")
    }


@contextmanager
def opened(folder: Path) -> Iterator[dict[str, Any]]:
    """The manifest. Whatever goes wrong with the folder's files becomes one message."""
    try:
        manifest = json.loads((folder / MANIFEST).read_text())
        if manifest["format_version"] > FORMAT_VERSION:
            raise RaymetaError(f"{folder} is from a newer raymeta. Upgrade to open it.")
        yield manifest
    except (KeyError, OSError, RuntimeError, SafetensorError, TypeError, ValueError) as error:
        raise RaymetaError(
            f"The model in {folder} is damaged or incomplete ({first_line(error)}). Copy it again."
        ) from error


def load_top(model: Model, manifest: dict[str, Any], folder: Path) -> InnerSteps | None:
    """Fill in all that is outside the encoder."""
    if rates := manifest["inner_rates"]:
        model.inner_rates = LearnedRates(**rates)
    stored = safetensors.torch.load_file(folder / "top.safetensors")
    model.eval().load_state_dict({name: stored[name] for name in _top(model)}, strict=False)
    return InnerSteps(**steps) if (steps := manifest["inner_steps"]) else None


def load_bundle(folder: Path) -> TextBundle:
    with opened(folder) as manifest:
        if manifest["model"] == "stock":
            raise RaymetaError(f"{folder} holds a stock model, which needs posts and --prices.")
        if manifest["model"] not in ("text", "ssenm"):
            raise RaymetaError(f"{folder} holds your own module. Open it with raymeta.load_module.")
        heads = [
            Head(**head | {"labels": head["labels"] and tuple(head["labels"])})
            for head in manifest["heads"]
        ]
        encoder, tokenizer = load_pretrained(str(folder / "encoder"))
        model = TextModel(encoder, heads, manifest["pooling"])
        if manifest["model"] == "ssenm":
            parts = Parts(**manifest["parts"])
            model = Ssenm(encoder, heads, model.pooling, manifest["mixup_alpha"], parts=parts)
        steps = load_top(model, manifest, folder)
        seen = safetensors.numpy.load_file(folder / "seen.safetensors")["hashes"]
        bare = load_encoder(str(folder / "bare")) if (folder / "bare").is_dir() else None
        return TextBundle(
            model, tokenizer, manifest["max_length"], seen, manifest["history"], steps, bare
        )
