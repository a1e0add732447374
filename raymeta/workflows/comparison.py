"""`raymeta compare`: does a model help on this data, beside what a user would try instead?"""

import json
import logging
import os
import re
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import xxhash

from raymeta.comparing.cells import Bench, Cell, run_cell
from raymeta.comparing.methods import BASELINES, HeldOut
from raymeta.comparing.summary import read_results, readable, summarise, with_seeds, write_results
from raymeta.data.inputs import Input, open_input
from raymeta.data.leaks import with_excerpts
from raymeta.data.rows import Rows, head_for, read_rows, stratified
from raymeta.data.writing import writer_for
from raymeta.errors import RaymetaError, suggestion
from raymeta.files import staged
from raymeta.fingerprint import fingerprint
from raymeta.market.stocks import is_market
from raymeta.meta.devices import Precision
from raymeta.models.text import TextModel
from raymeta.pages.charts import learning_curve
from raymeta.predicting.predictor import Predictor, load
from raymeta.predicting.stock_predictor import StockPredictor
from raymeta.runs.folder import checked_output, claimed
from raymeta.storage.addresses import Address, DataDir
from raymeta.workflows.stock_comparison import StockComparison, compare_stocks

log = logging.getLogger(__name__)
_TEST_SHARE, _FEWEST_TEST_ROWS = 0.3, 5


@dataclass(frozen=True)
class Comparison:
    summary: pd.DataFrame  # as in summary.csv
    metrics: list[str]

    def __str__(self) -> str:
        return readable(self.summary, self.metrics).to_string(index=False)


def compare(
    models: Address | Sequence[Address],
    data: Any,
    *,
    sizes: Sequence[int | str] = (),
    seeds: int | Sequence[int] = 5,
    baselines: Sequence[str] | None = None,
    encoder: Address | None = None,
    test: Any = None,
    test_split: str | None = None,
    test_rows: int = 2000,
    workers: int | None = None,
    precision: Precision = "auto",
    output: Address | None = None,
    resume: bool = False,
    data_dir: DataDir = None,
    **reading: Any,
) -> Comparison | StockComparison:
    """`sizes` are counts, shares such as "10%", or "all". `seeds` is one count, or one a size."""
    address = checked_output(output, "comparison", resume)
    names = [os.fspath(m) for m in ([models] if isinstance(models, str | os.PathLike) else models)]
    if not names or len({*names, *BASELINES}) < len(names) + len(BASELINES):
        raise RaymetaError("Give at least one MODEL, each once, and none named as a baseline is.")
    loaded = {name: load(name, precision=precision) for name in names}
    seeds = [seeds] if isinstance(seeds, int) else seeds
    if is_market(data, reading) or any(isinstance(m, StockPredictor) for m in loaded.values()):
        if test is not None or encoder or workers:
            raise RaymetaError("Stocks are compared without --test, --encoder and --workers.")
        stocks = {
            name: StockPredictor.untrained(own.bundle, {}) if isinstance(own, Predictor) else own
            for name, own in loaded.items()
        }
        asked = (sizes, seeds, baselines, test_split, address, resume)
        return compare_stocks(stocks, data, *asked, data_dir=data_dir, **reading)
    # If one of them is SSENM, all of them get the targets.
    reader = max(loaded.values(), key=lambda model: model.reads_targets)
    pool, held = _split(reader.open(data, reading, data_dir), data, test, test_split, data_dir)
    chosen = _baselines(baselines, pool)
    draws = _draws(sizes, seeds, pool)
    bare = _bare_encoder(loaded[names[0]], encoder) if set(chosen) - {"majority"} else None
    held = _unseen(held, loaded, test_rows)
    bench = Bench(loaded, bare or loaded[names[0]], _light(pool), HeldOut(_light(held)))
    inputs = {
        "models": {name: fingerprint(model.bundle.model) for name, model in loaded.items()},
        "data": _fingerprint(pool),
        "test": _fingerprint(held),
        "test_rows": len(held),
    }
    order = {method: place for place, method in enumerate([*names, *BASELINES])}
    settings = {"models": names, "baseline_encoder": encoder and os.fspath(encoder)}
    settings |= {"precision": precision}
    with claimed(address, "comparison", settings, inputs, resume) as folder:
        results = read_results(folder.path)
        done = {Cell(r["method"], r["order"], r["rows"], r["seed"]) for r in results}
        every = [Cell(m, order[m], *draw) for draw in draws for m in [*names, *chosen]]
        cells = [cell for cell in every if cell not in done]
        for count, (result, answers) in enumerate(_run(bench, cells, workers), 1):
            if answers:
                _write(folder.path / f"answers/{result['rows']}.json", json.dumps(answers))
            results.append(result)
            write_results(folder.path, results)
            log.info("%d of %d: %s, %d rows.", count, len(cells), result["method"], result["rows"])
            folder.check()
        summary, metrics = summarise(folder.path)
        writer_for(folder.path / "summary.csv")([summary])
        with staged(folder.path / "curve.png") as draft:
            draft.write_bytes(learning_curve(summary, metrics[0]).png)
    return Comparison(summary, metrics)


def _split(
    source: Input, data: Any, test: Any, test_split: str | None, data_dir: DataDir
) -> tuple[Rows, Rows]:
    """The rows to draw from and the rows to score on, with no text in both."""
    pool, reading = read_rows(source), source.reading
    pool.report(pool.source.title)
    head_for("adapted", [pool])
    own_test = source.corpus and source.corpus.scored_test and reading.split != "all"
    if test is None and not test_split and not own_test:
        distinct = pool.take(np.unique(pool.hashes, return_index=True)[1])
        count = int(_TEST_SHARE * len(distinct))
        held = distinct.take(
            np.setdiff1d(np.arange(len(distinct)), stratified(distinct, len(distinct) - count, 0))
        )
        if pool.entities is not None:  # with every target of those sentences
            held = pool.take(np.flatnonzero(np.isin(pool.hashes, held.hashes)))
    else:
        other = reading.model_copy(update={"split": test_split, "rows": None})
        source = open_input(data if test is None else test, other, data_dir, scoring=True)
        held = read_rows(source, "classes" if pool.classes else "scores")
    tables = [rows.source.table for rows in (pool, held) if rows.source.corpus]
    pool = pool.take(np.flatnonzero(~np.isin(pool.hashes, with_excerpts(held.hashes, tables))))
    if len(pool) < 2:
        raise RaymetaError("The test rows are the training rows. Give other rows to --test.")
    held.targets_for(head_for("adapted", [pool]))  # refuses labels that only the test rows have
    return pool, held


def _unseen(held: Rows, models: dict[str, Predictor], most: int) -> Rows:
    seen = np.isin(held.hashes, np.concatenate([model.bundle.seen for model in models.values()]))
    if seen.any():
        log.warning("Left out %d test rows that a model was trained on.", seen.sum())
    held = held.take(np.flatnonzero(~seen))
    if len(held) < _FEWEST_TEST_ROWS:
        raise RaymetaError(
            f"Only {len(held)} rows are left to test on. Add rows that no model was trained on."
        )
    return held.take(stratified(held, most, 0))


def _baselines(asked: Sequence[str] | None, pool: Rows) -> list[str]:
    obstacle = None
    if not pool.classes or pool.pairs is not None or pool.entities is not None:
        obstacle = "SetFit only classifies single texts."
    elif not find_spec("setfit"):
        obstacle = "SetFit is not installed: add it with `pip install setfit`."
    if asked is None:
        if obstacle:
            log.info("%s It is left out.", obstacle)
        return [name for name in BASELINES if name != "setfit" or not obstacle]
    for name in asked:
        if name not in BASELINES:
            raise RaymetaError(f"There is no baseline {name!r}. {suggestion(name, BASELINES)}")
    if obstacle and "setfit" in asked:
        raise RaymetaError(obstacle)
    return list(dict.fromkeys(asked))


def _draws(sizes: Sequence[int | str], seeds: Sequence[int], pool: Rows) -> list[tuple[int, int]]:
    fewest = min(len(pool), len(pool.class_counts()) or 3)
    usual = sorted({min(max(size, 2 * fewest), len(pool)) for size in (16, 64, 256)})
    counts = [_count(str(size).strip(), len(pool)) for size in sizes or usual]
    if wrong := [count for count in counts if not fewest <= count <= len(pool)]:
        raise RaymetaError(
            f"--sizes has {wrong[0]} rows, but must be from {fewest} to {len(pool)}."
        )
    return with_seeds(counts, seeds)


def _count(size: str, available: int) -> int:
    if found := re.fullmatch(r"(\d+)|(\d*\.?\d+)%|all", size):
        return int(found[1] or round(float(found[2] or 100) / 100 * available))
    raise RaymetaError(f"--sizes has {size!r}. Give counts, shares or all, such as 29,10%,all.")


def _bare_encoder(first: Predictor, name: Address | None) -> Predictor:
    bundle = first.bundle
    if not name and (bundle.bare or len(bundle.history) == 1):
        model = TextModel(bundle.bare or bundle.model.encoder, [])
        return Predictor(replace(bundle, model=model, bare=None), first.precision)
    try:
        named = load(name or bundle.history[0]["encoder"]).bundle
        model = TextModel(named.model.encoder, [])
        return Predictor(replace(named, model=model, bare=None), first.precision)
    except RaymetaError as error:
        raise RaymetaError(f"{error} --encoder names the baselines' encoder.") from error


def _light(rows: Rows) -> Rows:
    """Without the table that they were read from, which would travel to every worker."""
    return replace(rows, source=replace(rows.source, table=None))


def _fingerprint(rows: Rows) -> str:
    content = rows.hashes.tobytes() + rows.values.tobytes() + repr(rows.classes).encode()
    return xxhash.xxh3_64_hexdigest(content)


def _run(bench: Bench, cells: list[Cell], workers: int | None) -> Iterator[Any]:
    joined = "ray" in sys.modules and sys.modules["ray"].is_initialized()
    if not cells or not (workers or joined or os.environ.get("RAY_ADDRESS")):
        return (run_cell(bench, cell) for cell in cells)
    from raymeta.cluster.spread import spread

    for model in (bench.encoder, *bench.models.values()):
        model.bundle.to("cpu")
    return spread(run_cell, bench, cells, workers)


def _write(path: Path, text: str) -> None:
    with staged(path) as draft:
        draft.write_text(text)
