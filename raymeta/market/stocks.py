"""One way in for posts and prices: a timeline for each stock, and the days to fit or score."""

import logging
import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from raymeta.data.cells import fold
from raymeta.errors import RaymetaError, listing, suggestion
from raymeta.market import stocknet
from raymeta.market.reading import read_posts, read_prices, ticker_key
from raymeta.market.timeline import Timeline, build_timeline
from raymeta.settings.source import Reading
from raymeta.storage.addresses import DataDir

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Stock:
    timeline: Timeline
    days: np.ndarray  # those to predict at; earlier ones still fill the lag

    @property
    def ends(self) -> np.ndarray:
        return self.timeline.ends[self.days]

    def where(self, chosen: np.ndarray | slice) -> Stock:
        return replace(self, days=self.days[chosen])

    def labelled(self, classes: int) -> Stock:
        return self.where(self.timeline.classes(classes)[self.days] >= 0)


@dataclass(frozen=True)
class Market:
    stocks: list[Stock]
    summary: str
    provenance: dict[str, Any]


def is_market(data: Any, reading: dict[str, Any]) -> bool:
    return reading.get("prices") is not None or stocknet.is_named(data)


def open_market(data: Any, reading: Reading, data_dir: DataDir, usual_split: str) -> Market:
    counts: Counter[str] = Counter()
    since, until = reading.since, reading.until
    wanted = [ticker_key(name) for name in reading.tickers or ()]
    title = Path(data).name if isinstance(data, str | os.PathLike) else "the data"
    licence = None
    if stocknet.is_named(data):
        if reading.prices is not None:
            raise RaymetaError("stocknet has its own prices, so it takes no --prices.")
        corpus, licence = stocknet.read_stocknet(data_dir), stocknet.LICENCE
        dated = (since or until) and not reading.split
        first, last = _split("all" if dated else reading.split or usual_split)
        since, until = since or first, until or last
        wanted = [own for name in wanted for own in _in_sector(name, corpus.sectors) or [name]]
        posts, quotes = corpus.posts, corpus.prices
        # Prices run on for years without posts. A month before gives the first days their lag.
        quotes = quotes[quotes["date"].between("2013-12-01", "2015-12-31")]
        wanted = wanted or sorted(corpus.sectors)
        tickers = set(corpus.sectors)
    else:
        posts, quotes = _own_tables(data, reading, wanted, counts)
        tickers = set(quotes["ticker"]) - {""}
    for name in set(wanted) - tickers:
        raise RaymetaError(f"There are no prices for {name!r}. {suggestion(name, sorted(tickers))}")

    span = [None if day is None else np.datetime64(day, "D") for day in (since, until)]
    by_ticker = [table.groupby("ticker").indices for table in (posts, quotes)]
    stocks = []
    for ticker in sorted(set(wanted) or tickers):
        own = [
            t.iloc[rows.get(ticker, [])] for t, rows in zip((posts, quotes), by_ticker, strict=True)
        ]
        timeline = build_timeline(ticker, own[0], own[1], reading, counts)
        if len(days := timeline.days(*span)):
            stocks.append(Stock(timeline, days))
        else:
            counts["stocks with no prices on these dates"] += 1
    if not stocks:
        raise RaymetaError(
            "There are no prices on these dates. Check --prices, --since and --until."
        )
    summary = f"{title}: {_described(stocks, counts)}"
    mended = any(counts[name] for name in counts if "split" in name or "null" in name)
    log.log(logging.WARNING if mended else logging.INFO, "%s", summary)
    return Market(stocks, summary, {"source": title, "licence": licence})


def _own_tables(
    data: Any, reading: Reading, wanted: Sequence[str], counts: Counter[str]
) -> tuple[pd.DataFrame, pd.DataFrame]:
    if reading.prices is None:
        raise RaymetaError("The stock model reads posts and their prices. Add --prices FILE.")
    posts = read_posts(data, reading)
    named = set(posts["ticker"].dropna()) - {""}
    quotes = read_prices(reading.prices, reading, wanted or named)
    priced = sorted(set(quotes["ticker"]) - {""})
    if posts["ticker"].isna().all():
        if len(wanted or priced) > 1 and len(posts):
            raise RaymetaError(f"The posts need a ticker column: there are {listing(priced)}.")
        posts["ticker"] = next(iter(wanted or priced), "")
    elif not named & set(priced):
        raise RaymetaError(
            f"The posts are about {listing(sorted(named))}, but the prices of {listing(priced)}."
        )
    whole = posts["time"].notna() & (posts["text"] != "")
    counts["posts without a time or text"] += int((~whole).sum())
    counts["posts about stocks without prices"] += int((~posts["ticker"][whole].isin(priced)).sum())
    counts["price rows without a ticker"] += int((quotes["ticker"] == "").sum())
    return posts[whole], quotes


def _split(name: str) -> tuple[Any, Any]:
    if name not in stocknet.SPLITS:
        raise RaymetaError(f"stocknet has no split {name!r}. {suggestion(name, stocknet.SPLITS)}")
    return stocknet.SPLITS[name]


def _in_sector(name: str, sectors: dict[str, str]) -> list[str]:
    return [ticker for ticker, sector in sectors.items() if fold(sector) == fold(name)]


def _described(stocks: Sequence[Stock], counts: Counter[str]) -> str:
    dates = np.concatenate([stock.timeline.dates[stock.days] for stock in stocks])
    posts = sum(np.diff(stock.timeline.offsets)[stock.days].sum() for stock in stocks)
    noted = "; ".join(f"{name}: {count:,}" for name, count in (+counts).items())
    return (
        f"{len(stocks)} stock(s), {len(dates):,} days from {dates.min()} to {dates.max()}, "
        f"{posts:,} posts.{f' In the whole input, {noted}.' * bool(noted)}"
    )
