"""What trading on predictions would have returned, beside buying and holding."""

import numpy as np
import pandas as pd

_DAYS_A_YEAR = 252
_POSITIONS = {"down": -1.0, "flat": 0.0, "up": 1.0}


def backtest(predictions: pd.DataFrame, cost_bps: float) -> pd.DataFrame:
    """Each day's return, by strategy, from rows with `ticker`, `end`, `prediction` and `move`.

    Money is split evenly over a day's stocks. Each unit bought or sold at a close costs `cost_bps`.
    """
    table = predictions.assign(side=predictions["prediction"].map(_POSITIONS)).dropna(subset="move")
    moves, sides = (
        table.pivot(index="end", columns="ticker", values=name) for name in ("move", "side")
    )
    weights = sides.div(sides.count(axis=1), axis=0).fillna(0)
    moves, cost = moves.fillna(0), cost_bps / 1e4

    def traded(held: pd.DataFrame) -> pd.Series:
        gross = (held * moves).sum(axis=1)
        drifted = (held * (1 + moves)).div(1 + gross, axis=0).shift(fill_value=0)
        return gross - cost * (held - drifted).abs().sum(axis=1)

    wealth = (1 - cost) * (1 + moves).cumprod().mean(axis=1)
    return pd.DataFrame(
        {
            "long and short": traded(weights),
            "long only": traded(weights.clip(lower=0)),
            "buy and hold": wealth / wealth.shift(fill_value=1) - 1,
        }
    )


def drawdowns(returns: pd.DataFrame) -> pd.DataFrame:
    wealth = (1 + returns).cumprod()
    return wealth / wealth.cummax().clip(lower=1) - 1


def performance(returns: pd.DataFrame) -> pd.DataFrame:
    figures = {
        "return, %": 100 * ((1 + returns).prod() - 1),
        "worst drawdown, %": 100 * drawdowns(returns).min(),
        "Sharpe ratio": returns.mean() / returns.std() * np.sqrt(_DAYS_A_YEAR),
    }
    return pd.DataFrame(figures).rename_axis("strategy").reset_index()
