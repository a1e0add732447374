"""A user's posts and prices as two clean frames."""

import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from raymeta.data.cells import cell_text, find_column, fold
from raymeta.data.inputs import Chunk, open_input
from raymeta.data.labels import read_labels
from raymeta.data.tables import READERS, read_table
from raymeta.errors import RaymetaError, listing
from raymeta.market.dates import read_dates, read_times
from raymeta.settings.source import Reading
from raymeta.storage.places import local_copy

PRICE_COLUMNS = ["open", "high", "low", "close", "adjusted", "volume"]
# Other names for each column, with letters alone.
_NAMES = {
    "time": ["time", "createdat", "timestamp", "datetime", "date"],
    "date": ["date", "datetime", "timestamp", "day", "price"],  # "Price" heads yfinance's dates
    "ticker": ["ticker", "symbol"],
    "close": ["close", "closelast"],
    "adjusted": ["adjclose", "adjustedclose", "closeadj", "adjusted"],
}


def ticker_key(name: object) -> str:
    return cell_text(name).upper().removeprefix("$")


def read_posts(data: Any, reading: Reading) -> pd.DataFrame:
    """`time` in UTC, `ticker` and `text`. Without a ticker column, the ticker is None."""
    source = open_input(data, reading, None)
    parts = [_post_columns(chunk, source.title) for chunk in source.chunks(labelled=False)]
    posts = pd.concat(parts, ignore_index=True)
    return posts.assign(time=read_times(posts["time"], reading, source.title))


def _post_columns(chunk: Chunk, title: str) -> pd.DataFrame:
    frame = chunk.frame.reset_index(drop=True)
    time, day = _required(frame, "time", title), _column(frame, "date", title, ["date"])
    if day is not None and day.name != time.name:  # a day and a clock time in two columns
        clocks = time.map(cell_text).astype(str)
        days = day.map(cell_text).astype(str).str.removesuffix(" 00:00:00")
        time = time.astype(object).mask(clocks.str.match(r"\d{1,2}:\d\d"), days + " " + clocks)
    tickers = _column(frame, "ticker", title)
    return pd.DataFrame(
        {
            "time": time.astype(object),
            "ticker": None if tickers is None else tickers.astype(object).map(ticker_key),
            "text": pd.Series(chunk.texts("text", title), dtype=object),
        }
    )


def read_prices(data: Any, reading: Reading, tickers: Iterable[str]) -> pd.DataFrame:
    """From a table, or a folder with one for each stock. `tickers` are those of the posts."""
    tables = [data]
    if isinstance(data, str | os.PathLike):
        tables = [path := local_copy(data)]
        if path.is_dir():
            tables = [own for own in sorted(path.iterdir()) if own.suffix.lower() in READERS]
        if not tables:
            raise RaymetaError(f"The folder {path} holds no table of prices.")
    known = set(tickers)
    return pd.concat(
        [_price_table(table, reading, known, alone=len(tables) == 1) for table in tables],
        ignore_index=True,
    )


def _price_table(table: Any, reading: Reading, tickers: set[str], alone: bool) -> pd.DataFrame:
    title = str(table) if isinstance(table, Path) else "the prices"
    if isinstance(table, pd.DataFrame) and any(table.index.names):
        table = table.reset_index()
    try:
        chunks = read_table(table, {"prices": "open"}, Reading(encoding=reading.encoding))
        frame = pd.concat(chunks, ignore_index=True)
    except RaymetaError as error:  # the flags that it names are for the posts
        raise RaymetaError(str(error).partition(" Name the right one")[0]) from error
    dates, names = _required(frame, "date", title), _column(frame, "ticker", title)
    first_cells = dates.map(fold)
    # Yahoo lists dividends and splits among the prices; yfinance has two more header rows.
    events = _required(frame, "open", title).map(fold).astype(str).str.contains("dividend|split")
    named = frame[first_cells == "ticker"].to_numpy()[:, 1:].ravel().tolist()
    frame = frame[~events & ~first_cells.isin(["ticker", "date"])]
    if names is None:
        names = pd.Series(_only_ticker(table, named, tickers, alone), frame.index)
    prices = {
        "date": read_dates(dates[frame.index], reading, title),
        "ticker": names[frame.index].astype(object).map(ticker_key),
    }
    for name in PRICE_COLUMNS:
        cells = (_column if name in ("adjusted", "volume") else _required)(frame, name, title)
        prices[name] = np.nan if cells is None else _numbers(cells, reading, title)
    return pd.DataFrame(prices)


def _numbers(cells: pd.Series, reading: Reading, title: str) -> np.ndarray:
    texts = cells.astype(object).map(cell_text).astype(str)
    plain = pd.to_numeric(texts, errors="coerce")
    if reading.decimal != "," and (plain.notna() | texts.isin(["", "null"])).all():
        return plain.to_numpy(float)
    try:
        return read_labels(texts.tolist(), "scores", reading.decimal, title).values
    except RaymetaError as error:
        reason = str(error).replace("holds scores", f"has a column {cells.name!r}")
        raise RaymetaError(reason.partition(" Correct it, or")[0]) from error


def _only_ticker(table: Any, named: list[Any], tickers: set[str], alone: bool) -> str:
    """Whose prices a table without a ticker column holds."""
    stem = ticker_key(table.stem) if isinstance(table, Path) else ""
    if named:
        return named[0]
    if stem in tickers or not alone or not tickers:
        return stem or "STOCK"
    fitting = tickers if len(tickers) == 1 else tickers & set(re.split(r"[\s_()]+", stem))
    if len(fitting) != 1:
        raise RaymetaError(
            f"The prices have no ticker column, and the posts name {listing(sorted(tickers))}. "
            "Add one, name the file after its stock, or choose a stock with --tickers."
        )
    return next(iter(fitting))


def _column(
    frame: pd.DataFrame, role: str, title: str, names: list[str] | None = None
) -> pd.Series | None:
    plain = [re.sub("[^a-z]", "", fold(column)) for column in frame.columns]
    for name in names or _NAMES.get(role, [role]):
        if find_column(plain, name, title) is not None:
            return frame.iloc[:, plain.index(name)]
    return None


def _required(frame: pd.DataFrame, role: str, title: str) -> pd.Series:
    if (cells := _column(frame, role, title)) is None:
        raise RaymetaError(f"{title} has no column {role!r}; it has {listing(frame.columns)}.")
    return cells
