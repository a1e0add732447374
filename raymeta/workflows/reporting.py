"""`raymeta report`: a run, a sweep, a comparison or a model's answers as one HTML page."""

import json
import logging
import os
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from raymeta.comparing.stock_summary import readable_stocks, steps_chart, summarise_stocks
from raymeta.comparing.summary import readable, summarise
from raymeta.data.alignment import align
from raymeta.data.rows import Rows
from raymeta.data.selection import select
from raymeta.errors import RaymetaError
from raymeta.expectation import in_words
from raymeta.market.scoring import verdict
from raymeta.pages import charts
from raymeta.pages.sections import Section, error_sections, shown
from raymeta.pages.templates import render
from raymeta.runs.folder import Run
from raymeta.runs.trials import Ledger
from raymeta.settings.recipe import load_recipe
from raymeta.storage.addresses import Address, DataDir, absolute
from raymeta.storage.places import local_copy, require_writable, written

log = logging.getLogger(__name__)
_MOST_TASKS, _MOST_TASKS_WITH_ERRORS = 20, 3
_MOST_EXPLAINED = 8


def report(
    folder: Address,
    data: Any = None,
    *,
    output: Address | None = None,
    data_dir: DataDir = None,
    head: str | None = None,
    cost_bps: float = 10.0,
    **reading: Any,
) -> str:
    """Returns where the page is. With `data`, it shows the model's answers on those rows."""
    target = output or absolute("report.html", folder)
    if Path(target).suffix.lower() not in (".html", ".htm"):
        raise RaymetaError(f"--output {target} should be a file that ends in .html.")
    if not 0 <= cost_bps <= 1000:
        raise RaymetaError(f"--cost-bps is {cost_bps}, but must be from 0 to 1000.")
    require_writable(target)
    path = local_copy(folder)
    if (path / "sweep.json").is_file():
        sections = _sweep(path)
    elif (path / "comparison.json").is_file():
        sections = _comparison(path)
    elif (path / "run.json").is_file():
        sections = _curves(Run(path)) + (_tasks(path, data_dir) if data is None else [])
    elif (path / "raymeta.json").is_file():
        sections = _model(path)
    else:
        raise RaymetaError(f"{os.fspath(folder)} is not a run, a sweep, a comparison or a model.")
    if data is not None:
        sections += _answers(path, data, cost_bps, data_dir=data_dir, head=head, **reading)
    with written(target) as draft:
        page = render("report.html", title=path.resolve().name, sections=sections)
        draft.write_text(page, encoding="utf-8", errors="replace")
    return os.fspath(target)


def _curves(run: Run) -> list[Section]:
    records = run.metrics
    if not records:
        raise RaymetaError(f"The run in {run.address} has not taken a step yet.")
    steps = [record["step"] for record in records]
    losses = {"all tasks": pd.Series([record["loss"] for record in records], steps)}
    for task, values in pd.DataFrame([record["tasks"] for record in records], steps).items():
        losses[str(task)] = values
    drawn = [charts.lines("Loss, smoothed", losses, "step", "loss")]
    scores = {
        record["step"]: {task: result["score"] for task, result in record["validation"].items()}
        for record in records
        if "validation" in record
    }
    if scores:
        by_task = dict(pd.DataFrame(scores).T.items())
        drawn.append(charts.lines("Held-out tasks, after adapting", by_task, "step", "score"))
    minutes = sum(record["seconds"] for record in records) / 60
    return [Section("Curves", f"{len(records):,} steps in {minutes:.1f} minutes.", drawn)]


def _tasks(path: Path, data_dir: DataDir) -> list[Section]:
    from raymeta.predicting.predictor import load

    title = "Before and after adapting"
    try:
        recipe, model = load_recipe(path / "recipe.yaml"), load(path)
        if recipe.model == "stock":
            return [Section("Backtest", "Give posts and --prices, or stocknet, to see one.")]
        selection = select(recipe, data_dir)
    except RaymetaError as error:
        log.warning("The report has the curves alone: %s", error)
        return [Section(title, f"Left out, since it needs the run's text model and data. {error}")]
    table, errors, sizes = [], [], recipe.evaluation
    parts = sorted(selection.parts, key=lambda part: not part.held_out)[:_MOST_TASKS]
    for part in parts:
        rows, name = selection.rows(part), selection.heads[part.table].name
        distinct = np.random.default_rng(0).permutation(
            np.unique(rows.hashes, return_index=True)[1]
        )
        cut = min(sizes.support_rows, len(distinct) // 2)
        support, query = rows.take(distinct[:cut]), rows.take(distinct[cut:][: sizes.query_rows])
        if support.classes:
            query = query.take(np.flatnonzero(np.isin(query.values, support.values)))
        if len(set(support.values)) < 2 or not len(query):
            continue
        adapted = model.adapt_rows(support, quiet=True)
        known = name in {head.name for head in model.bundle.model.specs}
        metric = "accuracy" if rows.classes else "r2"
        table.append(
            {
                "task": part.name,
                "rows": "held out" if part.held_out else "trained on",
                "metric": metric,
                "before": model.score_rows(query, name)[metric]
                if known
                else _guess(support, query),
                "before is": "its trained head" if known else "a constant guess",
                "after": adapted.score_rows(query)[metric],
                "adapted on": len(support),
                "scored on": len(query),
            }
        )
        if len(table) == 1 or (part.held_out and len(table) <= _MOST_TASKS_WITH_ERRORS):
            errors += error_sections(part.name, adapted.answers(query))
    text = f"One draw for each of the first {len(parts)} of {len(selection.parts)} tasks. Only "
    return [
        Section(title, f"{text}held-out rows are a fair test.", table=pd.DataFrame(table)),
        *errors,
    ]


def _guess(support: Rows, query: Rows) -> float:
    if support.classes:
        return float(np.mean(query.values == np.bincount(support.values.astype(int)).argmax()))
    return float(
        1 - np.square(query.values - support.values.mean()).mean() / (query.values.var() or 1)
    )


def _sweep(path: Path) -> list[Section]:
    ledger = Ledger(path)
    if not ledger.trials:
        raise RaymetaError(f"The sweep in {path} has no trial yet.")
    trials, search = ledger.table(), json.loads((path / "sweep.json").read_text())["search"]
    ranked = sorted(ledger.trials, key=lambda trial: trial.scores[-1:], reverse=True)
    curves = {t.name: pd.Series(t.scores, range(1, len(t.scores) + 1)) for t in ranked}
    best = f"The best is trial {ledger.best.name}." if ledger.best else ""
    return [
        Section(
            "Settings against the score",
            "A stopped trial shows its last score.",
            [charts.against_score(trials, key, next(iter(span))) for key, span in search.items()],
        ),
        Section("Curves", charts=[charts.lines("The best trials", curves, "validation", "score")]),
        Section("Trials", best, table=trials.sort_values("score", ascending=False)),
    ]


def _comparison(path: Path) -> list[Section]:
    record = json.loads((path / "comparison.json").read_text())
    if record.get("stock"):
        text = "Intervals come from resampling whole days."
        return [
            Section("Scores", text, [steps_chart(path)], readable_stocks(summarise_stocks(path)))
        ]
    summary, metrics = summarise(path)
    text = f"On {record['test_rows']:,} test rows. A gap is paired by draw, with its 95% interval."
    drawn = [charts.learning_curve(summary, metric) for metric in metrics]
    sections = [Section("Scores", text, drawn, readable(summary, metrics))]
    for answers in sorted(path.glob("answers/*.json"), key=lambda file: int(file.stem))[-1:]:
        name = f"{summary.method.iloc[0]}, from {answers.stem} rows"
        sections += error_sections(name, pd.DataFrame(json.loads(answers.read_text())))
    return sections


def _model(path: Path) -> list[Section]:
    manifest = json.loads((path / "raymeta.json").read_text())
    describe = verdict if manifest["model"] == "stock" else in_words
    expected = describe(own) if (own := manifest["history"][-1].get("expected")) else ""
    return [Section("The model", f"{expected} Give DATA to see its answers on labelled rows.")]


def _answers(path: Path, data: Any, cost_bps: float, **options: Any) -> list[Section]:
    from raymeta.predicting.predictor import load
    from raymeta.predicting.stock_predictor import StockPredictor
    from raymeta.workflows.stock_reporting import backtest_sections

    model = load(path)
    if isinstance(model, StockPredictor):
        return backtest_sections(model, data, cost_bps, **options)
    rows, head = model.labelled_rows(data, **options)
    scores = model.score_rows(rows, head)
    table = [{"on": "all rows", **scores}]
    if unseen := table[0].pop("unseen", None):
        table.append({"on": "rows it has not seen", **unseen})
    answers = model.answers(rows, head)
    sections = [Section("Scores", table=pd.DataFrame(table))]
    if model.reads_targets and model.bundle.model.memories:
        sections.append(_attention(model.bundle, answers[:_MOST_EXPLAINED]))
    return [*sections, *error_sections(rows.source.title, answers)]


def _attention(bundle: Any, answers: pd.DataFrame) -> Section:
    tokens, _, words = align(bundle.tokenizer, answers.text, answers.target, bundle.max_length)
    drawn = [
        charts.sentence(
            f"{row.target[:60]}: predicted {shown(row.prediction)}, labelled {shown(row.label)}",
            words[place],
            bundle.model.explain(tokens.take(np.array([place]))),
        )
        for place, row in enumerate(answers.itertuples())
    ]
    text = (
        f"The first {len(answers)} rows. Shading is the semantic memory's attention, a frame marks "
        "the target, and grey words are masked as other targets. Arcs are dependencies, with the "
        "mean of the weights that their two words give each other."
    )
    return Section("Attention and dependencies", text, drawn)
