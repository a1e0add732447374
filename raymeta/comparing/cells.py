"""One cell of a comparison: a method, on one draw of one size."""

import time
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.special import softmax

from raymeta.comparing.methods import BASELINES, HeldOut, adapted
from raymeta.data.rows import Rows, answer_table, head_for, stratified
from raymeta.meta.devices import default_device
from raymeta.metrics import calibration_error, decode, measure
from raymeta.predicting.predictor import Predictor


@dataclass(frozen=True)
class Cell:
    method: str
    order: int  # 0 is the first model
    rows: int
    seed: int


@dataclass(frozen=True)
class Bench:
    """What every cell shares."""

    models: dict[str, Predictor]
    encoder: Predictor  # for the baselines
    pool: Rows
    test: HeldOut


def run_cell(bench: Bench, cell: Cell) -> tuple[dict[str, Any], dict[str, list[Any]] | None]:
    """Its result, and on the first model's first draw each test row's answer."""
    drawn, test = bench.pool.take(stratified(bench.pool, cell.rows, cell.seed)), bench.test.rows
    # Every class has an output, but a scale comes from the drawn rows alone.
    head = head_for("adapted", [bench.pool, test] if drawn.classes else [drawn])
    start = bench.models.get(cell.method, bench.encoder)
    start.bundle.to(default_device())
    method = adapted if cell.method in bench.models else BASELINES[cell.method]
    started = time.perf_counter()
    fitted = method(start, drawn, head, cell.seed)
    seconds = time.perf_counter() - started
    logits, gold = fitted.logits(bench.test), test.targets_for(head)
    result = vars(cell) | measure(gold, decode(logits, head), head) | fitted.details
    if head.labels:
        result["calibration_error"] = calibration_error(gold, softmax(np.float64(logits), axis=1))
    wanted = cell.order == cell.seed == 0
    answers = answer_table(test, logits, head).to_dict("list") if wanted else None
    return result | {"seconds": seconds}, answers
