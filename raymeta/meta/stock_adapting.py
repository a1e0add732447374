"""Fit a stock model to days, by whichever method does best on the latest of them."""

import copy
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
import torch

from raymeta.batches import DayBatch
from raymeta.meta.finetune import Finetuning, finetune
from raymeta.meta.inner import InnerLoop
from raymeta.meta.update import Schedule
from raymeta.models.rates import InnerSteps
from raymeta.models.stock import StockModel

Fit = Callable[[DayBatch], StockModel]
FEWEST_DAYS_TO_CHOOSE = 50
_EPOCHS = (1, 3, 10, 30)
_TOP_LR = 3e-3
_NOISE = 0.03  # in the loss of the latest days
_MOST_STEPS_AN_EPOCH = 50


def split_in_time(days: DayBatch) -> tuple[DayBatch, DayBatch] | None:
    """The earlier days, and about the last fifth. No date is on both sides."""
    late = days.ends >= np.sort(days.ends)[int(0.8 * len(days))]
    if len(days) < FEWEST_DAYS_TO_CHOOSE or (~late).sum() < 2:
        return None
    return days.take(np.flatnonzero(~late)), days.take(np.flatnonzero(late))


def fit_days(
    start: StockModel, days: DayBatch, steps: InnerSteps | None, seed: int, *, trained: bool
) -> tuple[StockModel, str]:
    """The fitted model and its method's name. `start` stays as it is."""
    if not trained:
        start = copy.deepcopy(start)
        start.fit_scaling([days])
    methods = _methods(start, steps, seed)
    name, fit = next(methods)
    if sides := split_in_time(days):
        earlier, later = sides
        best, shorter = _loss(fit(earlier), later), np.inf
        for other_name, other in methods:
            loss = _loss(other(earlier), later)
            if loss < best:
                name, fit, best = other_name, other, loss
            if other_name == "finetune":
                if loss > shorter + _NOISE:  # longer training only gets worse from here
                    break
                shorter = loss
    return fit(days).eval(), name


def _methods(start: StockModel, steps: InnerSteps | None, seed: int) -> Iterator[tuple[str, Fit]]:
    """The first is for too few days to choose by."""
    if steps and steps.count:
        yield "steps", partial(stepped, start, steps)
    yield "head", start.with_solved_head
    for epochs in _EPOCHS:
        yield "finetune", partial(_finetuned, start, epochs, seed)


def stepped(start: StockModel, steps: InnerSteps, days: DayBatch) -> StockModel:
    loop = InnerLoop(start, steps.lr, heads_only=steps.heads_only)
    latest = np.sort(np.argsort(days.ends, kind="stable")[-_most_days(start) :])
    adapted = loop.adapted_model([days.take(latest)] * steps.count)
    assert isinstance(adapted, StockModel)
    return adapted


def _most_days(model: StockModel) -> int:
    """For one step: a trainable encoder keeps a graph for each post."""
    return 4096 if model.encoder is None else 32


def _finetuned(start: StockModel, epochs: int, seed: int, days: DayBatch) -> StockModel:
    model = copy.deepcopy(start)
    size, lr = max(32, len(days) // _MOST_STEPS_AN_EPOCH), _TOP_LR
    if model.encoder:
        size, lr = 16, Finetuning.suited_to(len(days), model.encoder.width).schedule.lr
    schedule = Schedule(lr, epochs * -(-len(days) // size), 0.1, 1.0)
    finetune(model, days, Finetuning(schedule, size, top_factor=_TOP_LR / lr), seed)
    return model


def _loss(model: StockModel, days: DayBatch) -> float:
    logits = torch.from_numpy(model.logits(days))
    return float(torch.nn.functional.cross_entropy(logits, torch.tensor(days.targets)))
