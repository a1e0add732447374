"""Accuracy and MCC of predicted moves, with intervals from resampling whole days."""

from typing import Any

import numpy as np

_RESAMPLES = 2000
_FEWEST_DAYS = 20  # resampling fewer says little


def judge(
    gold: np.ndarray, predicted: np.ndarray, dates: np.ndarray, classes: int
) -> dict[str, Any]:
    """Stocks move together, so a day with all its stocks is one observation.

    `edge` needs the interval of accuracy above that of blind guessing, and that of MCC above 0.
    """
    distinct, days = np.unique(dates, return_inverse=True)
    tables = np.zeros((len(distinct), classes, classes))
    np.add.at(tables, (days, gold, predicted), 1)
    shares = np.full(len(distinct), 1 / len(distinct))
    draws = np.random.default_rng(0).multinomial(len(distinct), shares, _RESAMPLES)
    # The first is the days as they were.
    counts = np.tensordot(np.vstack([np.ones(len(distinct)), draws]), tables, 1)
    total, right = counts.sum((1, 2)), np.trace(counts, axis1=1, axis2=2)
    true, said = counts.sum(2), counts.sum(1)
    spread = (total**2 - np.square(true).sum(1)) * (total**2 - np.square(said).sum(1))
    mcc = (right * total - (true * said).sum(1)) / np.sqrt(np.maximum(spread, 1))

    scores: dict[str, Any] = {"days": len(distinct), "majority": float(true[0].max() / total[0])}
    sizes = true[0] + said[0]
    scores["macro_f1"] = float(np.mean(2 * counts[0].diagonal()[sizes > 0] / sizes[sizes > 0]))
    for name, values in (("accuracy", right / total), ("mcc", mcc)):
        low, high = np.quantile(values[1:], [0.025, 0.975]).tolist()
        scores |= {name: float(values[0]), f"{name}_low": low, f"{name}_high": high}
    clear = scores["accuracy_low"] > 1 / classes and scores["mcc_low"] > 0
    return scores | {"edge": clear and len(distinct) >= _FEWEST_DAYS}


def verdict(scores: dict[str, Any]) -> str:
    if scores["edge"]:
        outcome = "That is better than chance on these days."
    elif scores["days"] < _FEWEST_DAYS:
        outcome = "These are too few days to tell: no edge was found."
    elif scores["mcc_high"] < 0:
        outcome = "That is worse than chance: no edge was found."
    else:
        outcome = "An interval includes chance: no edge was found."
    return (
        "Accuracy {accuracy:.1%} (95% interval {accuracy_low:.1%} to {accuracy_high:.1%}) and MCC "
        "{mcc:.3f} ({mcc_low:.3f} to {mcc_high:.3f}) over {days:,} days. "
    ).format(**scores) + outcome
