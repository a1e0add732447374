"""A stock model's folder, in the same format as the others."""

from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from raymeta.batches import Head
from raymeta.models.encoder import Encoder
from raymeta.models.pretrained import load_pretrained
from raymeta.models.rates import InnerSteps
from raymeta.models.saving import load_top, opened, save_parts
from raymeta.models.stock import Shape, StockModel


@dataclass(frozen=True)
class StockBundle:
    model: StockModel
    encoder: Encoder  # the model's own, unless it is frozen
    tokenizer: Any
    max_length: int
    history: list[dict[str, Any]]
    # The day on which the last move that it learned from ended, for any stock.
    trained_until: np.datetime64 | None = None
    inner_steps: InnerSteps | None = None

    def having_learned(self, last: np.datetime64) -> StockBundle:
        known = self.trained_until
        return replace(self, trained_until=last if known is None or last > known else known)

    def to(self, device: torch.device | str) -> StockBundle:
        self.model.to(device)
        self.encoder.to(device)
        return self


def save_stock_bundle(bundle: StockBundle, folder: Path) -> None:
    model = bundle.model
    manifest = {
        "model": "stock",
        "shape": asdict(model.shape),
        "head": asdict(model.spec),
        "solves_head": model.solves_head,
        "trained_until": str(bundle.trained_until),
    }
    save_parts(bundle, bundle.encoder, manifest, folder)


def load_stock_bundle(folder: Path) -> StockBundle:
    with opened(folder) as manifest:
        encoder, tokenizer = load_pretrained(str(folder / "encoder"))
        head = Head(**manifest["head"] | {"labels": tuple(manifest["head"]["labels"])})
        model = StockModel(encoder, head, Shape(**manifest["shape"]))
        model.solves_head = manifest["solves_head"]
        steps = load_top(model, manifest, folder)
        until = np.datetime64(manifest["trained_until"], "D")
        return StockBundle(
            model, encoder, tokenizer, manifest["max_length"], manifest["history"], until, steps
        )
