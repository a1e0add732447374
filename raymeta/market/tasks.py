"""Stocks as batches of days, and as tasks whose support comes before their query."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pandas as pd
import xxhash

from raymeta.batches import DayBatch, Head, Tokens, gather, pick
from raymeta.market.stocks import Stock
from raymeta.protocol import Task

# From distinct texts to their vectors or tokens.
PostReader = Callable[[list[str]], np.ndarray | Tokens]
_WINDOW = 2  # an episode is drawn from this many times its days, in a row


def day_batch(stocks: Sequence[Stock], head: Head, lag: int, read: PostReader) -> DayBatch:
    """A sample for each of the stocks' days, stock by stock. Reads only the posts in their lags."""
    texts, counts, features, windows, targets, first = [], [], [], [], [], 0
    for stock in stocks:
        timeline, own = stock.timeline, stock.timeline.windows(stock.days, lag)
        used = np.unique(own[own >= 0])
        places, offsets = gather(timeline.offsets, used)
        texts.append(timeline.texts[places])
        counts.append(np.diff(offsets))
        features.append(timeline.features[used].astype(np.float32))
        windows.append(np.where(own < 0, -1, first + np.searchsorted(used, own)))
        targets.append(timeline.classes(head.width)[stock.days])
        first += len(used)
    copies, distinct = pd.factorize(np.concatenate(texts))
    return DayBatch(
        pick(read(list(distinct)), copies),
        np.concatenate([[0], *counts]).cumsum(),
        np.concatenate(features),
        np.concatenate(windows),
        np.concatenate(targets),
        np.concatenate([stock.ends for stock in stocks]),
        head,
    )


class StockTask(Task):
    def __init__(self, name: str, days: DayBatch) -> None:
        self.name, self.days, self.size, self.head = name, days, len(days), days.head.name
        if isinstance(days.posts, Tokens):
            self.row_cost = 1 + len(days.posts.ids) / max(1, len(days))

    def sample(self, rng: np.random.Generator, sizes: Sequence[int]) -> list[DayBatch]:
        window = min(self.size, _WINDOW * sum(sizes))
        start = rng.integers(self.size - window + 1)
        drawn = start + np.sort(rng.choice(window, sum(sizes), replace=False))
        rng.shuffle(drawn[: -sizes[-1]])
        return [self.days.take(places) for places in np.split(drawn, np.cumsum(sizes)[:-1])]

    def score(self, outputs: Any, batch: DayBatch) -> float:
        return float(np.mean(outputs.logits.argmax(1).cpu().numpy() == batch.targets))


def fingerprint(stock: Stock) -> str:
    timeline = stock.timeline
    digest = xxhash.xxh3_64("\n".join(timeline.texts).encode())
    for array in (stock.days, timeline.offsets, timeline.features, timeline.moves):
        digest.update(array.tobytes())
    return digest.hexdigest()
