"""The StockNet corpus (Xu and Cohen 2018), from its archive or its publisher's folder."""

import io
import json
import lzma
import tarfile
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

import pandas as pd

from raymeta.data.corpora import data_folder
from raymeta.errors import RaymetaError, first_line
from raymeta.market.dates import TWITTER_TIME
from raymeta.market.reading import PRICE_COLUMNS, ticker_key
from raymeta.storage.addresses import DataDir

NAME = "stocknet"
LICENCE = "MIT; posts from Twitter, prices from Yahoo Finance"
# The first and last day on which a move may end.
SPLITS = {
    "train": ("2014-01-01", "2015-07-31"),
    "dev": ("2015-08-01", "2015-09-30"),
    "test": ("2015-10-01", "2015-12-31"),
    "train+dev": ("2014-01-01", "2015-09-30"),
    "all": ("2014-01-01", "2015-12-31"),
}
_HOME = "https://github.com/yumoxu/stocknet-dataset"
_PLACES = ["stocknet/stocknet-dataset", "stocknet-dataset", "stocknet-dataset-master", "stocknet"]


@dataclass(frozen=True)
class StockNet:
    posts: pd.DataFrame
    prices: pd.DataFrame
    sectors: dict[str, str]  # by ticker


def read_stocknet(data_dir: DataDir) -> StockNet:
    folder = data_folder(data_dir)
    names = [name for place in _PLACES for name in (f"{place}/StockTable", f"{place}.tar.xz")]
    for path in filter(Path.is_file, (folder / name for name in names if folder)):
        try:
            return _read(path, path.stat().st_mtime)
        except (EOFError, LookupError, ValueError, lzma.LZMAError, tarfile.TarError) as error:
            raise RaymetaError(
                f"{path} is not in StockNet's layout ({first_line(error)}). Get it again from "
                f"{_HOME}."
            ) from error
    raise RaymetaError(
        f"StockNet is not in {folder or 'the data folder'}. Clone {_HOME} into a folder, and name "
        "that folder with --data-dir or RAYMETA_DATA."
    )


@lru_cache(maxsize=1)  # a recipe names it once for each list of stocks
def _read(path: Path, changed: float) -> StockNet:
    posts, prices, sectors = [], [], {}
    for name, content in _files(path):
        parts = name.split("/")
        if parts[-1] == "StockTable":
            rows = [line.split("\t") for line in content.decode().splitlines()[1:] if line]
            sectors = {
                ticker_key(row[1]): row[0].replace("Matierials", "Materials") for row in rows
            }
        # The preprocessed prices are left alone: a day's row there holds its own label.
        elif parts[-3:-1] == ["price", "raw"] and name.endswith(".csv"):
            table = pd.read_csv(io.BytesIO(content), parse_dates=["Date"])
            table = table.set_axis(["date", *PRICE_COLUMNS], axis=1)
            prices.append(table.assign(ticker=parts[-1].removesuffix(".csv")))
        # A file's name is not always its posts' day.
        elif parts[-4:-2] == ["tweet", "preprocessed"] and not parts[-1].startswith("."):
            for post in map(json.loads, content.splitlines()):
                posts.append((post["created_at"], parts[-2], " ".join(post["text"])))
    frame = pd.DataFrame(posts, columns=["time", "ticker", "text"], dtype=object)
    times = pd.to_datetime(frame["time"], format=TWITTER_TIME, utc=True)
    return StockNet(frame.assign(time=times), pd.concat(prices, ignore_index=True), sectors)


def _files(path: Path) -> Iterator[tuple[str, bytes]]:
    if path.name == "StockTable":
        wanted = [path.parent.glob(own) for own in ("price/raw/*", "tweet/preprocessed/*/*")]
        for file in (path, *wanted[0], *wanted[1]):
            yield file.as_posix(), file.read_bytes()
        return
    with tarfile.open(path) as archive:
        for member in archive:
            if content := archive.extractfile(member):
                yield member.name, content.read()


def is_named(data: object) -> bool:
    return isinstance(data, str) and data.lower() == NAME and not Path(data).is_file()
