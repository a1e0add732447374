"""Adapt a text model to labelled rows, by whichever method those rows favour.

Every choice, the calibration and the expected score rest on outputs for rows that were held out.
"""

import copy
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
import torch

from raymeta.batches import TextBatch
from raymeta.meta.finetune import Finetuning
from raymeta.meta.inner import InnerLoop
from raymeta.models.rates import InnerSteps
from raymeta.models.ridge import calibrating_factor
from raymeta.models.saving import TextBundle
from raymeta.models.text import TextModel, target_matrix

Method = Literal["head", "steps", "finetune"]
# Fine-tunes a model in place. The flag marks the short pass over the held-out rows.
Finetune = Callable[[TextModel, TextBatch, Finetuning, bool], None]
FEWEST_ROWS_TO_FINETUNE = 100
_MOST_ROWS_FOR_HEAD = 2000
_MOST_HELD_OUT = 1000
_FOLDS, _STEP_FOLDS = 5, 3
_KNOWN_LABELS_DOUBT, _FINETUNING_DOUBT = 1.5, 1.5


@dataclass(frozen=True)
class Candidate:
    method: Method
    model: TextModel
    checked: np.ndarray  # the rows that were held out
    logits: torch.Tensor  # for those rows, from a fit that had not seen them


@dataclass(frozen=True)
class _Heads:
    """Closed-form heads on one encoder, for parts of the rows."""

    model: TextModel
    rows: TextBatch
    usable: np.ndarray  # the rows that have features
    features: torch.Tensor

    @classmethod
    def of(cls, model: TextModel, rows: TextBatch, usable: np.ndarray) -> _Heads:
        return cls(model, rows, usable, model.features(rows.take(usable).tokens))

    def logits(self, fitted: TextModel, chosen: np.ndarray) -> torch.Tensor:
        if len(self.usable) < len(self.rows):
            return _logits(fitted, self.rows.take(chosen))
        return fitted.head_logits(self.features[chosen], self.rows.head)

    def on(self, chosen: np.ndarray) -> Candidate:
        inside = np.isin(self.usable, chosen)
        features = self.features[torch.from_numpy(inside)]
        fit = self.model.fit_head(features, self.rows.take(self.usable[inside]))
        fitted = self.model.with_head(self.rows.head, fit)
        return Candidate("head", fitted, self.usable[inside], fit.left_out.float().cpu())


def adapt(
    bundle: TextBundle, rows: TextBatch, hashes: np.ndarray, seed: int, finetune: Finetune
) -> tuple[Candidate, bool]:
    """The chosen candidate, calibrated, and whether it went back to the bare encoder.

    `hashes` keep the copies of a text on one side of every split.
    """
    rng = np.random.default_rng(seed)
    some = np.sort(rng.permutation(len(rows))[:_MOST_ROWS_FOR_HEAD])
    # A copy would give a left-out row away.
    distinct = np.sort(some[np.unique(hashes[some], return_index=True)[1]])
    distinct = distinct if len(distinct) > 1 else some

    heads, steps = _Heads.of(bundle.model, rows, some), bundle.inner_steps
    best, bare = heads.on(distinct), False
    if bundle.bare:
        other = _Heads.of(bundle.model.restarted(bundle.bare, seed), rows, some)
        rival = other.on(distinct)
        # Labels that the model was trained on speak for it.
        doubt = 0.0 if bundle.model.trained_weight(rows.head) is None else _KNOWN_LABELS_DOUBT
        if bare := _better(rival, best, rows, doubt):
            heads, best, steps = other, rival, None
    if len(distinct) < len(some):
        best = replace(best, model=heads.on(some).model)

    if len(distinct) >= FEWEST_ROWS_TO_FINETUNE:
        best = _finetuned(heads, hashes, rng, finetune) or best
    elif steps and steps.lr and steps.count and len(distinct) >= 2 * _STEP_FOLDS:
        best = _after_steps(heads, best.model, steps, hashes, rng) or best
    with torch.no_grad():
        factor = _factor(best, rows)
        for parameter in best.model.layer(rows.head).parameters():
            parameter.mul_(factor)
    return best, bare


def _finetuned(
    heads: _Heads, hashes: np.ndarray, rng: np.random.Generator, finetune: Finetune
) -> Candidate | None:
    """None if the head alone is clearly better on a held-out fifth."""
    rows, width = heads.rows, heads.model.encoder.width
    folds = _folds(rows, hashes, max(_FOLDS, len(rows) // _MOST_HELD_OUT), rng)
    held, kept = np.flatnonzero(folds == 0), np.flatnonzero(folds != 0)
    start = heads.on(kept).model
    rival = Candidate("head", start, held, heads.logits(start, held))
    tuned = copy.deepcopy(start)
    finetune(tuned, rows.take(kept), Finetuning.suited_to(len(kept), width), False)
    trial = Candidate("finetune", tuned, held, _logits(tuned, rows.take(held)))
    if _better(rival, trial, rows, _FINETUNING_DOUBT):
        return None
    # The held-out rows are learned from too, among as many that it knows.
    last = np.concatenate([held, rng.permutation(kept)[: len(held)]])
    finetune(tuned, rows.take(last), Finetuning.to_finish(len(last), len(kept), width), True)
    return trial


def _after_steps(
    heads: _Heads, whole: TextModel, steps: InnerSteps, hashes: np.ndarray, rng: np.random.Generator
) -> Candidate | None:
    """None unless the steps clearly improve on the head, in cross-validation."""
    rows = heads.rows
    folds, every = _folds(rows, hashes, _STEP_FOLDS, rng), np.arange(len(rows))
    plain, stepped = torch.empty(2, len(rows), rows.head.width)
    for fold in range(_STEP_FOLDS):
        held, kept = rows.take(every[folds == fold]), every[folds != fold]
        start = heads.on(kept).model
        plain[folds == fold] = heads.logits(start, every[folds == fold])
        stepped[folds == fold] = _logits(_stepped(start, rows.take(kept), steps), held)
    trial = Candidate("steps", whole, every, stepped)
    if _better(trial, Candidate("head", whole, every, plain), rows, doubt=1):
        return replace(trial, model=_stepped(whole, rows, steps))
    return None


def _folds(rows: TextBatch, hashes: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
    """Each row's fold, with the classes, or the range of scores, dealt out evenly."""
    _, first, copies = np.unique(hashes, return_index=True, return_inverse=True)
    order = np.lexsort([rng.random(len(first)), rows.targets[first]])
    return (np.argsort(order) % count)[copies]


def _logits(model: TextModel, rows: TextBatch) -> torch.Tensor:
    return torch.from_numpy(model.logits(rows.tokens, rows.head))


def _stepped(model: TextModel, rows: TextBatch, steps: InnerSteps) -> TextModel:
    loop = InnerLoop(model, steps.lr, heads_only=steps.heads_only)
    adapted = loop.adapted_model([rows] * steps.count)
    assert isinstance(adapted, TextModel)
    return adapted


def _factor(candidate: Candidate, rows: TextBatch) -> float:
    if not rows.head.labels:
        return 1.0
    return calibrating_factor(candidate.logits, torch.tensor(rows.targets[candidate.checked]))


def _better(first: Candidate, second: Candidate, rows: TextBatch, doubt: float) -> bool:
    """By more than `doubt` standard errors, in calibrated loss on the same rows."""
    targets = target_matrix(rows.take(first.checked)).float()

    def losses(candidate: Candidate) -> torch.Tensor:
        logits = candidate.logits * _factor(candidate, rows)
        if rows.head.labels:
            return torch.nn.functional.cross_entropy(logits, targets, reduction="none")
        return (logits - targets).square().sum(1)

    gain = losses(second) - losses(first)
    return bool(gain.mean() > doubt * gain.std() / len(gain) ** 0.5)
