"""Scores of predictions against labels, as fractions."""

import math
import warnings

import numpy as np

from raymeta.batches import Head


def decode(logits: np.ndarray, head: Head) -> np.ndarray:
    """Class indices, or scores on the labels' own scale."""
    return logits.argmax(1) if head.labels else logits[:, 0].astype(float) * head.scale + head.mean


def calibration_error(gold: np.ndarray, probabilities: np.ndarray, bins: int = 10) -> float:
    """The mean gap between confidence and accuracy, over equal ranges of confidence."""
    confidence, right = probabilities.max(1), probabilities.argmax(1) == gold
    places = np.minimum((confidence * bins).astype(int), bins - 1)
    return float(np.abs(np.bincount(places, confidence - right)).sum() / len(gold))


def measure(gold: np.ndarray, predicted: np.ndarray, head: Head) -> dict[str, float | None]:
    """A score that these rows leave undefined, such as a constant's correlation, is None."""
    from scipy import stats  # a second to import, and most commands never score
    from sklearn import metrics

    with warnings.catch_warnings(action="ignore"):
        if head.labels:
            scores = {
                "accuracy": metrics.accuracy_score(gold, predicted),
                "macro_f1": metrics.f1_score(gold, predicted, average="macro"),
                "mcc": metrics.matthews_corrcoef(gold, predicted),
            }
            if head.width == 2:
                scores["f1"] = metrics.f1_score(gold, predicted)
        else:
            scores = {
                "mse": metrics.mean_squared_error(gold, predicted),
                "r2": metrics.r2_score(gold, predicted),
                "pearson": np.corrcoef(gold, predicted)[0, 1],
                "spearman": stats.spearmanr(gold, predicted).statistic,
                "wcs": gold @ predicted / (np.linalg.norm(gold) * np.linalg.norm(predicted)),
            }
    return {name: float(value) if math.isfinite(value) else None for name, value in scores.items()}
