"""`raymeta compare` for stocks: every method adapts to each stock, then predicts its later days."""

import copy
import json
import logging
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from importlib.util import find_spec
from typing import Any

import numpy as np
import pandas as pd

from raymeta.comparing.stock_methods import BASELINES, adapted, untrained
from raymeta.comparing.stock_summary import readable_stocks, steps_chart, summarise_stocks
from raymeta.comparing.summary import read_results, with_seeds, write_results
from raymeta.data.writing import writer_for
from raymeta.errors import RaymetaError, suggestion
from raymeta.files import staged
from raymeta.fingerprint import fingerprint
from raymeta.market import stocknet, tasks
from raymeta.market.stocks import Stock
from raymeta.meta.stock_adapting import stepped
from raymeta.models.rates import InnerSteps
from raymeta.predicting.stock_predictor import FEWEST_DAYS, StockPredictor
from raymeta.runs.folder import claimed

log = logging.getLogger(__name__)
_TEST_SHARE = 0.3
_STEP_COUNTS = (0, 1, 2, 3, 5, 10)
Pair = tuple[Stock, Stock]  # the days to fit, and the days to score


@dataclass(frozen=True)
class StockComparison:
    summary: pd.DataFrame  # as in summary.csv

    def __str__(self) -> str:
        return readable_stocks(self.summary).to_string(index=False)


def compare_stocks(
    models: dict[str, StockPredictor],
    data: Any,
    sizes: Sequence[int | str],
    seeds: Sequence[int],
    baselines: Sequence[str] | None,
    test_split: str | None,
    address: str,
    resume: bool,
    **options: Any,
) -> StockComparison:
    first = next(iter(models.values()))
    classes = first.bundle.model.shape.classes
    if any(model.bundle.model.shape.classes != classes for model in models.values()):
        raise RaymetaError("The models have different numbers of classes. Compare like with like.")
    if named := models.keys() & BASELINES.keys():
        raise RaymetaError(f"A baseline is named {named.pop()!r} too. Give that model's full path.")
    draws = _draws(sizes, seeds)
    chosen = _baselines(baselines)
    pairs = _pairs(models, data, test_split, options)
    for model in models.values():
        model.embed_all([stock for pair in pairs for stock in pair])
    gold = np.concatenate([test.timeline.classes(classes)[test.days] for _, test in pairs])
    inputs = {
        "stock": True,
        "models": {name: fingerprint(model.bundle.model) for name, model in models.items()},
        "data": [tasks.fingerprint(stock) for pair in pairs for stock in pair],
    }
    with claimed(address, "comparison", {"models": list(models)}, inputs, resume) as folder:
        ends = np.concatenate([test.ends for _, test in pairs]).astype(str)
        with staged(folder.path / "test.json") as draft:
            draft.write_text(json.dumps({"label": gold.tolist(), "end": ends.tolist()}))
        results = read_results(folder.path)
        done = {(result["size"], result["seed"], result["method"]) for result in results}
        every = [(*draw, method) for draw in draws for method in [*models, *chosen]]
        for size, seed, method in (cell for cell in every if cell not in done):
            latest = slice(None) if size == "all" else slice(-int(size), None)
            own = [(fit.where(latest), test) for fit, test in pairs]
            start, started = models.get(method, first), time.perf_counter()
            run = adapted if method in models else BASELINES[method]
            predicted = np.concatenate([run(start, *pair, seed) for pair in own])
            result = {"size": size, "seed": seed, "method": method, "classes": classes}
            result |= {"order": [*models, *BASELINES].index(method)}
            result |= {"seconds": time.perf_counter() - started, "by_steps": None}
            steps = start.bundle.inner_steps
            if steps and steps.count and not seed and method in [*models, "bare"]:
                start = start if method in models else untrained(start, seed)
                result["by_steps"] = _accuracy_by_steps(start, steps, own)
            results.append(result | {"predicted": "".join(map(str, predicted))})
            write_results(folder.path, results)
            log.info("%d of %d: %s, seed %d.", len(results), len(every), method, seed)
            folder.check()
        summary = summarise_stocks(folder.path)
        writer_for(folder.path / "summary.csv")([summary])
        with staged(folder.path / "curve.png") as draft:
            draft.write_bytes(steps_chart(folder.path).png)
    return StockComparison(summary)


def _draws(sizes: Sequence[int | str], seeds: Sequence[int]) -> list[tuple[str, int]]:
    names = [str(size) for size in sizes] or ["all"]
    if not all(name == "all" or (name.isdecimal() and int(name) >= FEWEST_DAYS) for name in names):
        raise RaymetaError(f"For stocks, --sizes takes `all` and counts from {FEWEST_DAYS} moves.")
    return with_seeds(names, seeds)


def _baselines(asked: Sequence[str] | None) -> list[str]:
    for name in asked or ():
        if name not in BASELINES:
            raise RaymetaError(f"Stocks have no baseline {name!r}. {suggestion(name, BASELINES)}")
    chosen = list(dict.fromkeys(BASELINES if asked is None else asked))
    if "arima" in chosen and not find_spec("statsmodels"):
        obstacle = "ARIMA needs statsmodels: add it with `pip install statsmodels`."
        if asked:
            raise RaymetaError(obstacle)
        log.info("%s It is left out.", obstacle)
        chosen.remove("arima")
    return chosen


def _pairs(
    models: dict[str, StockPredictor], data: Any, test_split: str | None, options: dict[str, Any]
) -> list[Pair]:
    """One date divides all the stocks, and no model was trained past it."""
    first = next(iter(models.values()))
    classes, named = first.bundle.model.shape.classes, stocknet.is_named(data)
    if test_split not in ((None, "dev", "test") if named else (None,)):
        raise RaymetaError("For stocks, --test-split is for stocknet: dev or test.")
    split = "train+dev" if test_split == "dev" else "all"
    stocks = [stock.labelled(classes) for stock in first.open(data, split, **options).stocks]
    ends = np.unique(np.concatenate([stock.ends for stock in stocks]))
    if named:
        late = ends[ends >= np.datetime64(stocknet.SPLITS[test_split or "test"][0])]
    else:
        late = ends[int((1 - _TEST_SHARE) * len(ends)) :]
    for model in models.values():
        late = late[~model.seen(late)]
    pairs = [(s.where(~np.isin(s.ends, late)), s.where(np.isin(s.ends, late))) for s in stocks]
    pairs = [pair for pair in pairs if len(pair[0].days) >= FEWEST_DAYS and len(pair[1].days)]
    if not pairs:
        raise RaymetaError("No stock has moves both to adapt on and after the models' training.")
    log.info("Scoring %d of %d stocks, on moves from %s.", len(pairs), len(stocks), late[0])
    return pairs


def _accuracy_by_steps(
    start: StockPredictor, steps: InnerSteps, pairs: list[Pair]
) -> dict[int, float]:
    right, total = dict.fromkeys(_STEP_COUNTS, 0), sum(len(test.days) for _, test in pairs)
    for fit, test in pairs:
        support, query, model = start.days([fit]), start.days([test]), start.bundle.model
        if not start.trained:
            (model := copy.deepcopy(model)).fit_scaling([support])
        for count in _STEP_COUNTS:
            logits = stepped(model, replace(steps, count=count), support).logits(query)
            right[count] += int((logits.argmax(1) == query.targets).sum())
    return {count: own / total for count, own in right.items()}
