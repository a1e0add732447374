"""A model folder: safetensors and JSON under a format version, never pickle."""

import json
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
from raymeta.models.rates import LearnedRates
from raymeta.models.text import TextModel

FORMAT_VERSION = 1
MANIFEST = "raymeta.json"


@dataclass(frozen=True)
class InnerSteps:
    """The steps that a model was meta-trained to adapt by."""

    lr: float
    count: int
    heads_only: bool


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

    def to(self, device: torch.device | str) -> "TextBundle":
        for module in filter(None, (self.model, self.bare)):
            module.to(device)
        return self


def save_bundle(bundle: TextBundle, folder: Path) -> None:
    model = bundle.model
    with quiet_transformers():
        model.encoder.transformer.save_pretrained(folder / "encoder")
        bundle.tokenizer.save_pretrained(folder / "encoder")
        if bundle.bare:
            bundle.bare.transformer.save_pretrained(folder / "bare")
    heads = {name: value.cpu().clone() for name, value in model.heads.state_dict().items()}
    safetensors.torch.save_file(heads, folder / "heads.safetensors")
    safetensors.numpy.save_file({"hashes": bundle.seen}, folder / "seen.safetensors")
    manifest = {
        "format_version": FORMAT_VERSION,
        "model": "text",
        "pooling": model.pooling,
        "max_length": bundle.max_length,
        "heads": [asdict(head) for head in model.specs],
        "history": bundle.history,
        "inner_steps": bundle.inner_steps and asdict(bundle.inner_steps),
    }
    if isinstance(rates := getattr(model, "inner_rates", None), LearnedRates):
        factors = rates.log_factors.tolist()
        manifest["inner_rates"] = {"layers": list(rates.columns), "log_factors": factors}
    (folder / MANIFEST).write_text(json.dumps(manifest, indent=1))


def load_bundle(folder: Path) -> TextBundle:
    try:
        manifest = json.loads((folder / MANIFEST).read_text())
        if manifest["format_version"] > FORMAT_VERSION:
            raise RaymetaError(f"{folder} is from a newer raymeta. Upgrade to open it.")
        if manifest["model"] != "text":
            raise RaymetaError(f"{folder} holds your own module. Open it with raymeta.load_module.")
        heads = [
            Head(**head | {"labels": head["labels"] and tuple(head["labels"])})
            for head in manifest["heads"]
        ]
        encoder, tokenizer = load_pretrained(str(folder / "encoder"))
        model = TextModel(encoder, heads, manifest["pooling"]).eval()
        model.heads.load_state_dict(safetensors.torch.load_file(folder / "heads.safetensors"))
        seen = safetensors.numpy.load_file(folder / "seen.safetensors")["hashes"]
        if stored := manifest.get("inner_rates"):
            model.inner_rates = LearnedRates(stored["layers"], len(stored["log_factors"]))
            model.inner_rates.load_state_dict({"log_factors": torch.tensor(stored["log_factors"])})
        steps = InnerSteps(**stored) if (stored := manifest.get("inner_steps")) else None
        bare = load_encoder(str(folder / "bare")) if (folder / "bare").is_dir() else None
        return TextBundle(
            model, tokenizer, manifest["max_length"], seen, manifest["history"], steps, bare
        )
    except (KeyError, OSError, RuntimeError, SafetensorError, TypeError, ValueError) as error:
        raise RaymetaError(
            f"The model in {folder} is damaged or incomplete ({first_line(error)}). Copy it again."
        ) from error
