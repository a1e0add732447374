"""A walk-forward backtest of a stock model, as sections of a report."""

import logging
from typing import Any

import numpy as np
import pandas as pd

from raymeta.errors import RaymetaError
from raymeta.market.backtest import backtest, drawdowns, performance
from raymeta.market.scoring import judge, verdict
from raymeta.market.stocks import Stock
from raymeta.pages import charts
from raymeta.pages.sections import Section, error_sections
from raymeta.predicting.stock_predictor import FEWEST_DAYS, StockPredictor

log = logging.getLogger(__name__)
_DAYS_BETWEEN_FITS, _MOST_FITS = 21, 24


def walk_forward(model: StockPredictor, stocks: list[Stock]) -> tuple[pd.DataFrame, int]:
    """Predictions for the days after the model's training, and the days between fits.

    Before each block the model adapts afresh, to the moves that have ended by its first close.
    """
    classes = model.bundle.model.shape.classes
    ends = np.unique(np.concatenate([stock.ends for stock in stocks]))
    ends = ends[~model.seen(ends)]
    if len(ends) < 2:
        raise RaymetaError("A backtest needs days after the model's training dates. Add some.")
    block, tables = max(_DAYS_BETWEEN_FITS, -(-len(ends) // _MOST_FITS)), []
    for start in range(0, len(ends), block):
        dates = ends[start : start + block]
        ahead = [own for s in stocks if len((own := s.where(np.isin(s.ends, dates))).days)]
        first_close = min(stock.timeline.dates[stock.days[0]] for stock in ahead)
        past = model.days([s.where(s.ends <= first_close).labelled(classes) for s in stocks])
        # A few days would only undo what it has learned.
        new = (~model.seen(past.ends)).any() and len(past) >= max(FEWEST_DAYS, model.moves_fitted)
        current = model.fitted(past, 0)[0] if new else model
        for stock in ahead:
            timeline, days = stock.timeline, stock.days
            outcome = {"move": timeline.moves[days], "class": timeline.classes(classes)[days]}
            tables.append(current.answers(stock).assign(end=stock.ends, **outcome))
        log.info("Backtest: %d of %d days.", start + len(dates), len(ends))
    return pd.concat(tables, ignore_index=True), block


def backtest_sections(
    model: StockPredictor, data: Any, cost_bps: float, **options: Any
) -> list[Section]:
    answers, block = walk_forward(model, model.open(data, "all", **options).stocks)
    labels, scored = pd.Index(model.bundle.model.spec.labels), answers[answers["class"] >= 0]
    if scored.empty:
        raise RaymetaError("A backtest needs moves after the model's training dates. Add some.")
    predicted = labels.get_indexer(scored["prediction"])
    finding = verdict(judge(scored["class"], predicted, scored["end"], len(labels)))
    returns = backtest(answers, cost_bps)
    drawn = [
        charts.over_time("Return after costs, %", 100 * ((1 + returns).cumprod() - 1)),
        charts.over_time("Drawdown, %", 100 * drawdowns(returns)),
    ]
    text = (
        f"{finding} Every {block} days the model adapts afresh to the moves that have ended, once "
        f"they are as many as it was last fitted on. It trades at each close, for {cost_bps:g} "
        "basis points of each amount bought or sold. Borrowing fees, slippage and tax are left out."
    )
    errors = scored[["date", "ticker", "move", "prediction"]].assign(
        label=labels[scored["class"]], confidence=scored.filter(like="p_").max(axis=1)
    )
    return [
        Section("Walk-forward backtest", text, drawn, performance(returns)),
        *error_sections("the backtest", errors),
    ]
