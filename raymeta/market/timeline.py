"""What is known at each close, and what happens next. Time is enforced here and nowhere else.

Row `i` of a timeline's features, and its posts, come only from what existed at close `i`. All that
is later is in `moves` and `ends`, which no model reads.
"""

from collections import Counter
from dataclasses import dataclass, replace
from zoneinfo import ZoneInfo

import numpy as np
import pandas as pd

from raymeta.errors import RaymetaError
from raymeta.settings.source import Reading

NEW_YORK = "America/New_York"
LABELS = {2: ("down", "up"), 3: ("down", "flat", "up")}
_DOWN, _UP = -0.005, 0.0055  # StockNet's thresholds
_LONGEST_BREAK = np.timedelta64(7, "D")
_MOST_POSTS_A_DAY = 40
_VOLUME_DAYS = 20
# How near a night's change in price must be to each usual ratio to count as a split.
_SPLITS = {1.5: 0.02} | dict.fromkeys([2, 3, 4, 5, 6, 7, 8, 10, 15, 20, 25, 30, 40, 50], 0.08)


@dataclass(frozen=True)
class Timeline:
    ticker: str
    dates: np.ndarray  # each trading day
    features: np.ndarray
    texts: np.ndarray  # day `i` has `texts[offsets[i]:offsets[i + 1]]`
    offsets: np.ndarray
    moves: np.ndarray  # from each close to the next, as a share; NaN where unknown
    ends: np.ndarray  # the day of that next close; after the last, the next weekday

    def classes(self, count: int) -> np.ndarray:
        """Indices into `LABELS[count]`, and -1 for a day without one."""
        moves = self.moves.round(10)  # so that 100 to 99.5 is on the threshold
        flat = np.where(np.isnan(moves) | (count == 2), -1, 1)
        return np.select([moves <= _DOWN, moves > _UP], [0, count - 1], flat)

    def windows(self, days: np.ndarray, lag: int) -> np.ndarray:
        """For each day, the `lag` days that end with it. -1 is before the first."""
        return np.maximum(days[:, None] + np.arange(1 - lag, 1), -1)

    def without_posts(self) -> Timeline:
        features = np.column_stack([self.features[:, :-1], np.zeros(len(self.dates))])
        return replace(self, features=features, texts=self.texts[:0], offsets=0 * self.offsets)

    def days(self, since: np.datetime64 | None, until: np.datetime64 | None) -> np.ndarray:
        """Those whose move ends in that span."""
        inside = np.ones(len(self.ends), bool) if since is None else self.ends >= since
        return np.flatnonzero(inside if until is None else inside & (self.ends <= until))


def build_timeline(
    ticker: str, posts: pd.DataFrame, prices: pd.DataFrame, reading: Reading, counts: Counter[str]
) -> Timeline:
    """Adds what it left out or mended to `counts`."""
    prices = _trading_days(ticker, prices, counts)
    dates = prices["date"].to_numpy("datetime64[D]")
    changes = _changes(prices, counts)
    broken = np.diff(dates) > _LONGEST_BREAK
    counts["gaps of over a week in the prices"] += int(broken.sum())
    weekdays = np.busday_count(dates[:-1], dates[1:])[~broken]
    counts["holidays or missing weekdays"] += int(np.maximum(weekdays - 1, 0).sum())
    changes[1:][broken] = np.nan

    texts, offsets = _posts_by_close(posts, dates, reading, counts)
    counts["days without posts"] += int((np.diff(offsets) == 0).sum())
    volume = np.log(prices["volume"].where(prices["volume"] > 0))
    features = np.column_stack(
        [
            np.log(changes),
            *(np.log(prices[name] / prices["close"]) for name in ("open", "high", "low")),
            volume - volume.rolling(_VOLUME_DAYS, min_periods=1).mean(),
            np.log1p(np.diff(offsets)),
        ]
    )
    ends = np.append(dates[1:], np.busday_offset(dates[-1:], 1, "backward"))
    moves = np.append(changes[1:] - 1, np.nan)[: len(dates)]
    return Timeline(ticker, dates, np.nan_to_num(features), texts, offsets, moves, ends)


def _trading_days(ticker: str, prices: pd.DataFrame, counts: Counter[str]) -> pd.DataFrame:
    quotes = ["open", "high", "low", "close", "adjusted"]
    prices = prices.assign(**{name: prices[name].where(prices[name] > 0) for name in quotes})
    usable = prices.dropna(subset=["date", "close"])
    distinct = usable.drop_duplicates().sort_values("date", ignore_index=True)
    counts["null price rows"] += len(prices) - len(usable)
    counts["repeated price rows"] += len(usable) - len(distinct)
    if (twice := distinct["date"].duplicated()).any():
        raise RaymetaError(
            f"{ticker} has different prices for {distinct['date'][twice].iloc[0]:%Y-%m-%d}. Keep "
            "one row for each stock and day."
        )
    return distinct


def _changes(prices: pd.DataFrame, counts: Counter[str]) -> np.ndarray:
    """Each close over the one before, for someone who held the stock."""
    before = prices["close"].shift()
    adjusted = prices["adjusted"] / prices["adjusted"].shift()
    night = np.log(before / prices["open"].fillna(prices["close"])).to_numpy()
    factors = np.ones(len(prices))
    for ratio, reach in _SPLITS.items():
        for factor in (ratio, 1 / ratio):
            nearer = np.abs(night - np.log(factor)) < np.abs(night - np.log(factors)).clip(
                max=reach
            )
            factors[nearer & adjusted.isna().to_numpy()] = factor
    counts["jumps read as splits, for want of an adjusted close"] += int((factors != 1).sum())
    return adjusted.fillna(prices["close"] / before * factors).to_numpy(copy=True)


def closing_times(dates: np.ndarray, reading: Reading) -> np.ndarray:
    """In UTC."""
    days, zone = pd.DatetimeIndex(dates), reading.exchange_zone or NEW_YORK
    closes = days + pd.Timedelta(f"{reading.close_time or '16:00'}:00")
    if zone == NEW_YORK:  # half days: before Independence Day and Christmas, after Thanksgiving
        friday = (days.month == 11) & (days.day_of_week == 4) & (days.day >= 23) & (days.day <= 29)
        early = friday | np.isin(100 * days.month + days.day, [703, 1224])
        closes = closes.where(~early, np.minimum(closes, days + pd.Timedelta(hours=13)))
    return _in_utc(closes, zone)


def _in_utc(local: pd.DatetimeIndex, zone: str) -> np.ndarray:
    earlier = np.ones(len(local), bool)
    zoned = local.tz_localize(ZoneInfo(zone), ambiguous=earlier, nonexistent="shift_backward")
    return zoned.tz_convert(None).to_numpy("datetime64[us]")


def _posts_by_close(
    posts: pd.DataFrame, dates: np.ndarray, reading: Reading, counts: Counter[str]
) -> tuple[np.ndarray, np.ndarray]:
    """A post goes to the first close after it; one at the very close is too late for it."""
    closes = closing_times(dates, reading)
    opening = _in_utc(pd.DatetimeIndex(dates[:1]), reading.exchange_zone or NEW_YORK)
    earliest = np.concatenate([opening, closes[1:] - _LONGEST_BREAK, [np.datetime64("NaT", "us")]])
    times = posts["time"].dt.tz_convert(None).to_numpy("datetime64[us]")
    days = np.searchsorted(closes, times, "right")
    inside = posts.assign(day=days)[times >= earliest[days]].sort_values(["time", "text"])
    distinct = inside.drop_duplicates(["day", "text"])
    kept = distinct.groupby("day").tail(_MOST_POSTS_A_DAY)
    counts["posts outside the priced days"] += len(posts) - len(inside)
    counts["posts repeated within a day"] += len(inside) - len(distinct)
    counts[f"posts before a day's last {_MOST_POSTS_A_DAY}"] += len(distinct) - len(kept)
    return kept["text"].to_numpy(object), np.searchsorted(kept["day"], np.arange(len(dates) + 1))
