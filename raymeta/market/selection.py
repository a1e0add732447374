"""Which stocks and days of a recipe are trained on, and which are held out."""

import logging
from collections import Counter
from dataclasses import dataclass
from typing import Any

import numpy as np

from raymeta.errors import RaymetaError, listing
from raymeta.market.stocks import Stock, open_market
from raymeta.settings.recipe import Recipe
from raymeta.settings.source import Source
from raymeta.storage.addresses import DataDir

log = logging.getLogger(__name__)
_FEWEST_VALIDATION_DAYS = 4


@dataclass(frozen=True)
class StockPart:
    name: str
    stock: Stock
    held_out: bool
    provenance: dict[str, Any]


@dataclass(frozen=True)
class StockSelection:
    parts: list[StockPart]  # the training stocks first
    summaries: list[str]


def select_stocks(recipe: Recipe, data_dir: DataDir) -> StockSelection:
    """Stocks move together, so every training move ends before any held-out one begins."""
    parts, summaries = [], []
    for held_out, sources in ((False, recipe.tasks), (True, recipe.validation)):
        for source in sources:
            data = source.corpus or source.path or source.dataset
            market = open_market(data, source, data_dir, ("train", "dev")[held_out])
            summaries.append(market.summary)
            parts += [
                StockPart(
                    _name(source, stock),
                    stock.labelled(recipe.stock.classes),
                    held_out,
                    market.provenance,
                )
                for stock in market.stocks
            ]
    names = Counter((part.name, part.held_out) for part in parts)
    if repeated := [name for (name, _), count in names.items() if count > 1]:
        raise RaymetaError(f"Two tasks are named {listing(repeated)}. Give each its own `name`.")

    if (border := _first_held_out_end(recipe, parts)) is not None:
        before = sum(len(part.stock.days) for part in parts if not part.held_out)
        parts = [_on_its_side(part, border) for part in parts]
        if dropped := before - sum(len(part.stock.days) for part in parts if not part.held_out):
            log.warning(
                "Validation has the dates from %s: dropped %d training days.", border, dropped
            )
    fewest = (recipe.inner.steps + 1, _FEWEST_VALIDATION_DAYS)
    if small := [part.name for part in parts if len(part.stock.days) < fewest[part.held_out]]:
        log.warning("Left out %d stocks with too few days: %s.", len(small), listing(small, 5))
    parts = [part for part in parts if len(part.stock.days) >= fewest[part.held_out]]
    if all(part.held_out for part in parts):
        raise RaymetaError(
            f"No stock has the {fewest[0]} moves that an episode needs, before the validation's "
            "dates. Add days, or start the validation later with `since`."
        )
    return StockSelection(parts, summaries)


def _name(source: Source, stock: Stock) -> str:
    return f"{source.name}/{stock.timeline.ticker}" if source.name else stock.timeline.ticker


def _first_held_out_end(recipe: Recipe, parts: list[StockPart]) -> np.datetime64 | None:
    """Where both have the same dates and the recipe names none, validation gets the last fifth."""
    trained, held = (
        np.unique(
            np.concatenate(
                [parts[0].stock.ends[:0], *(p.stock.ends for p in parts if p.held_out == side)]
            )
        )
        for side in (False, True)
    )
    if not len(held) or not len(trained):
        return None
    if any(source.since or source.corpus for source in recipe.validation):
        return held[0]
    return min(held[int(0.8 * len(held))], trained[-1] + np.timedelta64(1, "D"))


def _on_its_side(part: StockPart, border: np.datetime64) -> StockPart:
    stock = part.stock.where((part.stock.ends >= border) == part.held_out)
    return StockPart(part.name, stock, part.held_out, part.provenance)
