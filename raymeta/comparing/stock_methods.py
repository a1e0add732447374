"""What a stock model is compared with. Each method fits a stock's days and predicts later ones."""

import warnings
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from raymeta.market.stocks import Stock
from raymeta.predicting.stock_predictor import StockPredictor, new_stock_bundle

# From a model, the days to fit, the days to predict and a seed, to class indices.
Method = Callable[[StockPredictor, Stock, Stock, int], np.ndarray]
_ARIMA_ORDERS = [(1, 0, 0), (2, 0, 0), (1, 0, 1)]  # on returns, which are differenced prices


def adapted(start: StockPredictor, fit: Stock, test: Stock, seed: int) -> np.ndarray:
    model = start.fitted(start.days([fit]), seed)[0].bundle.model
    return model.logits(start.days([test])).argmax(1)


def untrained(like: StockPredictor, seed: int) -> StockPredictor:
    bundle = new_stock_bundle(like.bundle, like.bundle.model.shape, seed)
    fresh = StockPredictor(bundle, trained=False)
    fresh.encoder_key = like.encoder_key
    return fresh


def bare(start: StockPredictor, fit: Stock, test: Stock, seed: int) -> np.ndarray:
    """No meta-training."""
    return adapted(untrained(start, seed), fit, test, seed)


def prices_only(start: StockPredictor, fit: Stock, test: Stock, seed: int) -> np.ndarray:
    timeline = fit.timeline.without_posts()
    return bare(start, replace(fit, timeline=timeline), replace(test, timeline=timeline), seed)


def random(start: StockPredictor, fit: Stock, test: Stock, seed: int) -> np.ndarray:
    rng = np.random.default_rng([seed, *test.timeline.ticker.encode()])
    return rng.integers(start.bundle.model.shape.classes, size=len(test.days))


def majority(start: StockPredictor, fit: Stock, test: Stock, seed: int) -> np.ndarray:
    classes = fit.timeline.classes(start.bundle.model.shape.classes)[fit.days]
    return np.full(len(test.days), np.bincount(classes).argmax())


def arima(start: StockPredictor, fit: Stock, test: Stock, seed: int) -> np.ndarray:
    """The order with the best AIC. Each forecast is one step ahead, with the fit unchanged."""
    from statsmodels.tsa.arima.model import ARIMA

    returns = 100 * np.nan_to_num(fit.timeline.moves)
    known = returns[fit.days[0] : fit.days[-1] + 1]
    with warnings.catch_warnings(action="ignore"):
        best = min(
            (ARIMA(known, order=order).fit() for order in _ARIMA_ORDERS), key=lambda f: f.aic
        )
        forecasts = best.apply(returns).predict() / 100
    if (count := start.bundle.model.shape.classes) == 2:
        return (forecasts[test.days] > 0).astype(int)
    return replace(fit.timeline, moves=forecasts).classes(count)[test.days]


BASELINES: dict[str, Method] = {
    "random": random,
    "majority": majority,
    "arima": arima,
    "prices": prices_only,
    "bare": bare,
}
