"""`adapt`, `predict` and `evaluate` for the stock model."""

import logging
import os
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import softmax

from raymeta.batches import DayBatch, Head, Tokens
from raymeta.data.tokens import tokenise, tokenizer_key
from raymeta.errors import RaymetaError
from raymeta.fingerprint import fingerprint
from raymeta.market.scoring import judge, verdict
from raymeta.market.stocks import Market, Stock, open_market
from raymeta.market.tasks import day_batch
from raymeta.market.timeline import LABELS
from raymeta.market.vectors import cached_vectors
from raymeta.meta.stock_adapting import FEWEST_DAYS_TO_CHOOSE, fit_days, split_in_time
from raymeta.models.saving import TextBundle
from raymeta.models.stock import Shape, StockModel
from raymeta.models.stock_saving import StockBundle, save_stock_bundle
from raymeta.settings.recipe import StockShape
from raymeta.settings.source import Reading
from raymeta.storage.addresses import DataDir
from raymeta.storage.places import require_vacant, written

log = logging.getLogger(__name__)
_METHODS = {"head": "a closed-form head", "steps": "the learned steps", "finetune": "training"}
_CLOCK = {"exchange_zone", "close_time"}
FEWEST_DAYS = 4


def new_stock_bundle(
    start: TextBundle | StockBundle, shape: Shape, seed: int, mixup_alpha: float = 0.0
) -> StockBundle:
    """An untrained stock model on another model's encoder."""
    if isinstance(start, StockBundle):
        encoder = start.encoder
        until = start.trained_until  # its encoder may have learned from those days
    else:
        encoder, until = start.model.encoder, None
    model = StockModel(encoder, Head("move", LABELS[shape.classes]), shape, seed, mixup_alpha)
    return StockBundle(model, encoder, start.tokenizer, start.max_length, start.history, until)


class StockPredictor:
    """`data` is the posts, with `prices` beside them, or the name `stocknet`."""

    def __init__(self, bundle: StockBundle, *, trained: bool = True) -> None:
        self.bundle, self.trained = bundle, trained

    @classmethod
    def untrained(cls, start: TextBundle, options: dict[str, Any]) -> StockPredictor:
        """With the shape and the seed that `options` ask for."""
        asked = {name: options.get(name) for name in StockShape.model_fields}
        shape = Shape(
            **StockShape.checked(asked, "Options").model_dump(), pooling=start.model.pooling
        )
        return cls(new_stock_bundle(start, shape, options.get("seed", 0)), trained=False)

    def adapt(self, data: Any, *, seed: int = 0, **options: Any) -> StockPredictor:
        """One new model for all the stocks in `data`. This one stays as it is."""
        if options.pop("workers", None):
            raise RaymetaError("The stock model adapts in one process, so it takes no --workers.")
        for name in StockShape.model_fields:
            own = getattr(self.bundle.model.shape, name)
            if options.pop(name, None) not in (None, own):
                raise RaymetaError(
                    f"This model was trained with {name} {own}, which cannot change."
                )
        market = self.open(data, "train", **options)
        days = self.labelled_days(market.stocks, FEWEST_DAYS)
        adapted, method = self.fitted(days, seed)
        expected = self._expected(days, seed)
        outlook = (
            f"On the last fifth of the days, fitted without them: {verdict(expected)}"
            if expected
            else f"It takes {FEWEST_DAYS_TO_CHOOSE} new moves to say how well it does."
        )
        log.info("Chose %s, from %d moves. %s", _METHODS[method], len(days), outlook)
        clock = self._clock | {name: options[name] for name in _CLOCK if options.get(name)}
        entry = {"stage": "adapt", "method": method, "seed": seed, "rows": len(days)}
        record = entry | market.provenance | {"expected": expected, "clock": clock}
        return StockPredictor(replace(adapted.bundle, history=[*self.bundle.history, record]))

    def fitted(self, days: DayBatch, seed: int) -> tuple[StockPredictor, str]:
        bundle = self.bundle
        model, method = fit_days(bundle.model, days, bundle.inner_steps, seed, trained=self.trained)
        bundle = replace(bundle, model=model, encoder=model.encoder or bundle.encoder)
        fitted = StockPredictor(bundle.having_learned(days.ends.max()))
        if model.shape.frozen:
            fitted.encoder_key = self.encoder_key
        return fitted, method

    def _expected(self, days: DayBatch, seed: int) -> dict[str, Any] | None:
        if not (sides := split_in_time(days)):
            return None
        earlier, later = sides
        later = later.take(np.flatnonzero(~self.seen(later.ends)))
        return self.fitted(earlier, seed)[0].scores(later) if len(later) else None

    @property
    def expected(self) -> dict[str, Any] | None:
        return self.bundle.history[-1].get("expected")

    @property
    def moves_fitted(self) -> int:
        return self.bundle.history[-1].get("rows", 0)

    def predict(self, data: Any, **options: Any) -> list[str]:
        return self.predict_table(data, **options)["prediction"].tolist()

    def predict_table(self, data: Any, **options: Any) -> pd.DataFrame:
        """A row for each stock and close, the last included, with the move to the next close."""
        return pd.concat(self.predict_chunks(data, **options), ignore_index=True)

    def predict_chunks(self, data: Any, **options: Any) -> Iterator[pd.DataFrame]:
        stocks = self.open(data, "test", **options).stocks
        self.embed_all(stocks)
        if seen := sum(int(self.seen(stock.ends).sum()) for stock in stocks):
            log.warning("%d of these days are not after the model's training dates.", seen)
        return (self.answers(stock) for stock in stocks)

    def answers(self, stock: Stock) -> pd.DataFrame:
        timeline, labels = stock.timeline, LABELS[self.bundle.model.shape.classes]
        logits = self.bundle.model.logits(self.days([stock]))
        shares = softmax(logits.astype(float), axis=1)
        table = {
            "date": timeline.dates[stock.days].astype(str),
            "ticker": timeline.ticker,
            "posts": np.diff(timeline.offsets)[stock.days],
            "prediction": np.array(labels)[logits.argmax(1)],
        }
        return pd.DataFrame(
            table | {f"p_{label}": shares[:, at] for at, label in enumerate(labels)}
        )

    def evaluate(self, data: Any, **options: Any) -> dict[str, Any]:
        """`seen_rows` counts the moves up to the last that the model learned from, on any stock."""
        days = self.labelled_days(self.open(data, "test", **options).stocks, 1)
        seen = self.seen(days.ends)
        result = {"rows": len(days), "seen_rows": int(seen.sum())} | self.scores(days)
        fair: dict[str, Any] | None = result
        if seen.any():
            log.warning("%d of these moves are not after the model's training dates.", seen.sum())
            fair = None if seen.all() else self.scores(days.take(np.flatnonzero(~seen)))
            result["unseen"] = fair or {"rows": 0}
        words = verdict(fair) if fair else "It was trained on all these dates: no edge was found."
        prefix = "After its training dates: " * bool(fair and seen.any())
        return result | {"edge": bool(fair and fair["edge"]), "verdict": prefix + words}

    def scores(self, days: DayBatch) -> dict[str, Any]:
        predicted = self.bundle.model.logits(days).argmax(1)
        return {"rows": len(days)} | judge(days.targets, predicted, days.ends, days.head.width)

    def seen(self, ends: np.ndarray) -> np.ndarray:
        until = self.bundle.trained_until
        return np.zeros(len(ends), bool) if until is None else ends <= until

    def save(self, folder: str | os.PathLike[str]) -> None:
        require_vacant(folder)
        with written(folder) as draft:
            draft.mkdir()
            save_stock_bundle(self.bundle, draft)

    def export(self, folder: str | os.PathLike[str], *, head: str | None = None) -> None:
        raise RaymetaError(
            "The stock model needs its timeline, so only text models can be exported."
        )

    def open(self, data: Any, usual_split: str, data_dir: DataDir = None, **reading: Any) -> Market:
        if reading.pop("head", None):
            raise RaymetaError("The stock model has one head, so it takes no --head.")
        checked = Reading.checked(self._clock | reading, "Options")
        checked.require_for("stock")
        return open_market(data, checked, data_dir, usual_split)

    @property
    def _clock(self) -> dict[str, Any]:
        """The exchange that it was fitted for, so that a later command cannot forget it."""
        return self.bundle.history[-1].get("clock", {})

    def labelled_days(self, stocks: Sequence[Stock], fewest: int) -> DayBatch:
        days = self.days([stock.labelled(self.bundle.model.shape.classes) for stock in stocks])
        if len(days) < fewest:
            raise RaymetaError(
                f"The prices hold {len(days)} moves, and this needs {fewest}. With two classes, "
                "moves from -0.5% to 0.55% do not count. Add days."
            )
        return days

    def days(self, stocks: Sequence[Stock]) -> DayBatch:
        model = self.bundle.model
        return day_batch(stocks, model.spec, model.shape.lag, self._read)

    def embed_all(self, stocks: Sequence[Stock]) -> None:
        """Fill the cache in one go, with full batches and one count of the progress."""
        if self.bundle.model.shape.frozen:
            self.days(stocks)

    def _read(self, texts: list[str]) -> np.ndarray | Tokens:
        bundle, shape = self.bundle, self.bundle.model.shape

        def tokens(own: list[str]) -> Tokens:
            found = tokenise(bundle.tokenizer, own or [""], None, bundle.max_length)[0]
            return found.take(np.arange(len(own)))

        def embed(own: list[str]) -> np.ndarray:
            return bundle.encoder.embed(tokens(own), shape.pooling).cpu().numpy()

        if not shape.frozen:
            return tokens(texts)
        return cached_vectors(texts, self.encoder_key, bundle.encoder.width, embed)

    @cached_property
    def encoder_key(self) -> str:
        bundle = self.bundle
        reading = tokenizer_key(bundle.tokenizer, bundle.max_length)
        return f"{fingerprint(bundle.encoder)}-{bundle.model.shape.pooling}-{reading}"
