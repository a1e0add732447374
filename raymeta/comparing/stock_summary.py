"""A comparison of stock models as means over seeds, with intervals from resampling days."""

import json
from pathlib import Path

import numpy as np
import pandas as pd

from raymeta.comparing.summary import read_results
from raymeta.errors import RaymetaError
from raymeta.market.scoring import judge
from raymeta.pages.charts import Chart, lines


def summarise_stocks(folder: Path) -> pd.DataFrame:
    results = pd.DataFrame(read_results(folder))
    if results.empty:
        raise RaymetaError(f"The comparison in {folder} has no result yet.")
    days = pd.DataFrame(json.loads((folder / "test.json").read_text()))
    gold, ends, table = days["label"].to_numpy(), days["end"].to_numpy(), []
    for (size, _, method), own in results.groupby(["size", "order", "method"]):
        predicted = np.array([list(map(int, digits)) for digits in own["predicted"]])
        tiled = [np.tile(column, len(own)) for column in (gold, ends)]
        scores = judge(tiled[0], predicted.ravel(), tiled[1], int(own["classes"].iloc[0]))
        spread = pd.Series((predicted == gold).mean(1)).std()
        row = {"size": size, "method": method, "seeds": len(own), "rows": len(gold)}
        table.append(row | scores | {"accuracy_sd": spread, "seconds": own["seconds"].mean()})
    return pd.DataFrame(table)


def readable_stocks(summary: pd.DataFrame) -> pd.DataFrame:
    return pd.DataFrame(
        {
            "adapted on": row["size"],
            "method": row.method,
            "seeds": row.seeds,
            "moves": row.rows,
            "accuracy": f"{row.accuracy:.3f}" + f" ± {row.accuracy_sd:.3f}" * (row.seeds > 1),
            "95% interval": f"{row.accuracy_low:.3f} to {row.accuracy_high:.3f}",
            "MCC": f"{row.mcc:+.3f} ({row.mcc_low:+.3f} to {row.mcc_high:+.3f})",
            "finding": "better than chance" if row.edge else "no edge was found",
        }
        for _, row in summary.iterrows()
    )


def steps_chart(folder: Path) -> Chart:
    curves: dict[str, list[dict[int, float]]] = {}
    for result in read_results(folder):
        if result["by_steps"]:
            name = f"{result['method']}, {result['size']} moves"
            curves.setdefault(name, []).append({int(k): v for k, v in result["by_steps"].items()})
    means = {name: pd.DataFrame(own).mean() for name, own in curves.items()}
    return lines("With and without meta-training", means, "adaptation steps", "accuracy")
