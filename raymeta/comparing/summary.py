"""A comparison's results as means, spreads and paired intervals."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from raymeta.errors import RaymetaError
from raymeta.files import staged


def read_results(folder: Path) -> list[dict[str, Any]]:
    path = folder / "results.jsonl"
    return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []


def write_results(folder: Path, results: list[dict[str, Any]]) -> None:
    with staged(folder / "results.jsonl") as draft:
        draft.write_text("".join(f"{json.dumps(result)}\n" for result in results))


def with_seeds[Size](sizes: Sequence[Size], seeds: Sequence[int]) -> list[tuple[Size, int]]:
    """Each size with each of its seeds."""
    each = list(seeds) * len(sizes) if len(seeds) == 1 else seeds
    if len(each) != len(sizes) or min(each) < 1:
        raise RaymetaError("--seeds takes one count of 1 or more, or one for each of --sizes.")
    pairs = zip(sizes, each, strict=True)
    return list(dict.fromkeys((size, seed) for size, own in pairs for seed in range(own)))


def summarise(folder: Path) -> tuple[pd.DataFrame, list[str]]:
    """A row for each size and method, and the main metrics. Gaps are to the first model."""
    from scipy import stats

    results = pd.DataFrame(read_results(folder))
    if results.empty:
        raise RaymetaError(f"The comparison in {folder} has no result yet.")
    metrics = ["accuracy", "macro_f1"] if "accuracy" in results else ["r2", "pearson"]
    results = results.sort_values(["rows", "order", "seed"])
    figures = results.columns.difference(["method", "order", "rows", "seed", "how"], sort=False)
    results = results.astype(dict.fromkeys(figures, float)).set_index("seed")
    table = []
    for (rows, method), own in results.groupby(["rows", "method"], sort=False):
        first = results[(results.rows == rows) & (results.order == 0)]
        row = {"rows": rows, "method": method, "draws": len(own), **own[figures].mean()}
        for metric in metrics:
            gaps = (own[metric] - first[metric]).dropna()
            reach = stats.t.ppf(0.975, len(gaps) - 1) * gaps.sem() if len(gaps) > 1 else np.nan
            row[f"{metric}_sd"] = own[metric].std()
            if own.order.any():
                ends = {"": gaps.mean(), "_low": gaps.mean() - reach, "_high": gaps.mean() + reach}
                row |= {f"{metric}_gap{end}": value for end, value in ends.items()}
        table.append(row)
    return pd.DataFrame(table), metrics


def readable(summary: pd.DataFrame, metrics: list[str]) -> pd.DataFrame:
    def line(row: pd.Series) -> dict[str, Any]:
        cells = {"rows": row.rows, "method": row.method, "draws": row.draws}
        for metric in metrics:
            mean, sd, gap, low, high = (
                row.get(f"{metric}{part}", np.nan)
                for part in ("", "_sd", "_gap", "_gap_low", "_gap_high")
            )
            cells[metric] = f"{mean:.3f}" * pd.notna(mean) + f" ± {sd:.3f}" * pd.notna(sd)
            interval = f" ({low:+.3f} to {high:+.3f})" * pd.notna(low)
            cells[f"{metric} gap"] = f"{gap:+.3f}" * pd.notna(gap) + interval
        return cells | {"seconds": round(row.seconds, 1)}

    return pd.DataFrame([line(row) for _, row in summary.iterrows()])
