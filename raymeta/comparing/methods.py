"""What is compared: `adapt`, and the baselines that a user would try instead."""

import copy
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch

from raymeta.batches import Head, TextBatch
from raymeta.data.rows import Rows
from raymeta.meta.finetune import Finetuning, finetune
from raymeta.models.encoder import Encoder
from raymeta.models.text import TextModel
from raymeta.predicting.predictor import Predictor

_FEWEST_PLAIN_STEPS = 60  # a random head needs more than a few rows' epochs give


@dataclass(frozen=True)
class HeldOut:
    """The test rows. Most methods fit only a head, so each starting encoder reads them once."""

    rows: Rows
    known: dict[tuple[Predictor, Encoder], torch.Tensor] = field(default_factory=dict)

    def features(self, start: Predictor, model: TextModel) -> torch.Tensor:
        shared = {*start.bundle.model.parameters(), *model.heads.parameters()}
        shared.update(start.bundle.bare.parameters() if start.bundle.bare else ())
        known = self.known if shared.issuperset(model.parameters()) else {}
        if (key := (start, model.encoder)) not in known:
            known[key] = model.features(start.tokens(self.rows, quiet=True))
        return known[key]


@dataclass(frozen=True)
class Fitted:
    logits: Callable[[HeldOut], np.ndarray]
    details: dict[str, Any]


# From a model, training rows, their head and a seed.
Method = Callable[[Predictor, Rows, Head, int], Fitted]


def adapted(start: Predictor, rows: Rows, head: Head, seed: int) -> Fitted:
    model = start.adapt_rows(rows, seed=seed, head=head, quiet=True)
    entry = model.bundle.history[-1]
    details = {f"expected_{key}": entry["expected"][key] for key in ("value", "low", "high")}
    return _of(
        start,
        model.bundle.model,
        head,
        how=entry["method"] + " on the bare encoder" * entry["bare"],
        **details,
    )


def majority(start: Predictor, rows: Rows, head: Head, seed: int) -> Fitted:
    """The commonest class, or the mean score."""
    guess = np.zeros(1)
    if head.labels:
        guess = np.log(np.bincount(rows.targets_for(head), minlength=head.width) + 1e-9)
    return Fitted(lambda test: np.tile(guess, (len(test.rows), 1)), {})


def probe(start: Predictor, rows: Rows, head: Head, seed: int) -> Fitted:
    """Ridge regression on the frozen encoder, without the labels' names."""
    return _of(start, start.bundle.model.for_new_task(_batch(start, rows, head)), head)


def plain_finetune(start: Predictor, rows: Rows, head: Head, seed: int) -> Fitted:
    model = TextModel(copy.deepcopy(start.bundle.model.encoder), [head], seed=seed)
    settings = Finetuning.suited_to(len(rows), model.encoder.width)
    schedule = replace(settings.schedule, steps=max(settings.schedule.steps, _FEWEST_PLAIN_STEPS))
    settings = replace(settings, schedule=schedule, precision=start.precision)
    finetune(model, _batch(start, rows, head), settings, seed)
    return _of(start, model, head)


def setfit(start: Predictor, rows: Rows, head: Head, seed: int) -> Fitted:
    from raymeta.comparing.setfit_baseline import train_setfit

    with torch.random.fork_rng():
        probabilities = train_setfit(start.bundle, rows, rows.targets_for(head), head.width, seed)
    return Fitted(lambda test: np.log(probabilities(test.rows) + 1e-12), {})


BASELINES: dict[str, Method] = {
    "majority": majority,
    "probe": probe,
    "finetune": plain_finetune,
    "setfit": setfit,
}


def _batch(start: Predictor, rows: Rows, head: Head) -> TextBatch:
    return TextBatch(start.tokens(rows, quiet=True), rows.targets_for(head), head)


def _of(start: Predictor, model: TextModel, head: Head, **details: Any) -> Fitted:
    def logits(test: HeldOut) -> np.ndarray:
        return model.head_logits(test.features(start, model), head).numpy()

    return Fitted(logits, details)
