"""Made-up stocks, whose posts may give the next move away."""

import numpy as np
import pandas as pd

WORDS = {1: ["rose", "gained", "beat", "grew"], -1: ["fell", "lost", "missed", "shrank"]}
FILLER = ["the", "firm", "bank", "profit", "sales", "today", "again", "shares", "in", "may"]


def made_up_stock(days, seed=0, ticker="ACME", clock="11:00", words=WORDS, chatter=1):
    """Each day, a post at `clock` in New York has a word from `words` for the next move."""
    rng = np.random.default_rng(seed)
    dates = pd.bdate_range("2019-01-02", periods=days)
    moves = rng.choice([-1, 1], days)
    close = 100 * np.cumprod([1, *(1 + moves * rng.uniform(0.01, 0.03, days))])[:-1]
    opening = close * rng.uniform(0.99, 1.01, days)
    prices = pd.DataFrame(
        {
            "date": dates.strftime("%Y-%m-%d"),
            "ticker": ticker,
            "open": opening,
            "high": np.maximum(opening, close) * 1.005,
            "low": np.minimum(opening, close) * 0.995,
            "close": close,
        }
    ).round(4)
    posts = []
    for date, move in zip(prices.date, moves, strict=True):
        said = [(clock, [rng.choice(words[move])]), *[("09:45", [])] * chatter]
        for time, telling in said:
            text = " ".join(rng.permutation([*telling, *rng.choice(FILLER, rng.integers(2, 5))]))
            posts.append((pd.Timestamp(f"{date} {time}", tz="America/New_York"), ticker, text))
    posts = pd.DataFrame(posts, columns=["time", "ticker", "text"])
    return posts.assign(time=[time.isoformat() for time in posts.time]), prices


def made_up_market(stocks, days, seed=0):
    """Each stock has its own view of whether each pair of opposite words is good or bad."""
    tables = []
    for number in range(seed, seed + stocks):
        sides = np.random.default_rng([number, 1]).choice([-1, 1], len(WORDS[1]))
        words = {move: [WORDS[move * side][at] for at, side in enumerate(sides)] for move in WORDS}
        tables.append(made_up_stock(days, number, f"S{number}", words=words))
    return tuple(pd.concat(own, ignore_index=True) for own in zip(*tables, strict=True))
