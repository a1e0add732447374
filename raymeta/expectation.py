"""The score to expect on new rows, with a 95% interval, from outputs for held-out ones."""

import math
from typing import Any

import numpy as np

from raymeta.batches import Head
from raymeta.metrics import decode

_Z = 1.96


def expect(logits: np.ndarray, gold: np.ndarray, head: Head) -> dict[str, Any]:
    predicted, count = decode(logits, head), len(gold)
    if head.labels:  # Wilson's interval
        value, extra = float(np.mean(predicted == gold)), _Z**2 / count
        reach = _Z * math.sqrt((value * (1 - value) + extra / 4) / count)
        low, high = ((value + extra / 2 + side * reach) / (1 + extra) for side in (-1, 1))
        return {"metric": "accuracy", "value": value, "low": low, "high": high, "rows": count}
    squares = np.square(predicted - gold)
    resampled = np.random.default_rng(0).choice(squares, (1000, count)).mean(1)
    low, value, high = np.sqrt(
        [np.quantile(resampled, 0.025), squares.mean(), np.quantile(resampled, 0.975)]
    ).tolist()
    return {"metric": "rmse", "value": value, "low": low, "high": high, "rows": count}


def in_words(expected: dict[str, Any]) -> str:
    name, form = ("an accuracy", ".0%") if expected["metric"] == "accuracy" else ("an RMSE", ".3g")
    value, low, high = (format(expected[key], form) for key in ("value", "low", "high"))
    return (
        f"Expect {name} of about {value} on rows like these (95% interval {low} to {high}, from "
        f"{expected['rows']:,} held-out rows)."
    )
