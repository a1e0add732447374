"""The charts of reports and comparisons."""

import base64
import io
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import matplotlib
import pandas as pd
from matplotlib.figure import Figure

_MOST_LINES = 10


class Chart:
    def __init__(self, title: str) -> None:
        self.title, self.png = title, b""

    @property
    def address(self) -> str:
        return f"data:image/png;base64,{base64.b64encode(self.png).decode()}"

    @contextmanager
    def drawn(self, x: str, y: str) -> Iterator[Any]:
        # A user's "$AAPL $MSFT" is not mathematics, and a glyph that the font lacks is no fault.
        style = {"text.parse_math": False, "axes.spines.top": False, "axes.spines.right": False}
        with matplotlib.rc_context(style), warnings.catch_warnings(action="ignore"):  # type: ignore[arg-type]
            figure = Figure(figsize=(6, 3.6), dpi=150, layout="constrained")
            axes = figure.subplots()
            yield axes
            axes.set(xlabel=x, ylabel=y, title=self.title)
            axes.grid(alpha=0.25)
            for axis in (axes.xaxis, axes.yaxis):
                if axis.get_scale() == "log":
                    axis.set_major_formatter("{x:g}")
                    axis.set_minor_formatter("")
            if axes.get_legend_handles_labels()[0]:
                figure.legend(loc="outside right upper", frameon=False, fontsize="small")
            figure.savefig(buffer := io.BytesIO(), format="png")
        self.png = buffer.getvalue()


def lines(title: str, series: Mapping[str, pd.Series], x: str, y: str) -> Chart:
    with (chart := Chart(title)).drawn(x, y) as axes:
        for name, values in list(series.items())[:_MOST_LINES]:
            values = values.dropna().astype(float)
            if len(values) > 40:
                values = values.rolling(len(values) // 20, center=True, min_periods=1).mean()
            axes.plot(values, label=_short(name), marker="o" if len(values) < 15 else None)
    return chart


def against_score(trials: pd.DataFrame, key: str, form: str) -> Chart:
    with (chart := Chart(key)).drawn(key, "score") as axes:
        for status, own in trials.dropna(subset="score").groupby("status"):
            values = own[key].map(_short) if form == "choice" else own[key]
            axes.scatter(values, own.score, label=status, alpha=0.8)
        if form == "loguniform":
            axes.set_xscale("log")
    return chart


def learning_curve(summary: pd.DataFrame, metric: str) -> Chart:
    with (chart := Chart("Mean and deviation over draws")).drawn("labelled rows", metric) as axes:
        for method, own in summary.groupby("method", sort=False):
            spread = own[f"{metric}_sd"].fillna(0)
            axes.errorbar(
                own.rows, own[metric], spread, label=_short(method), marker="o", capsize=3
            )
        axes.set_xscale("log")
        axes.set_xticks(summary.rows.unique())
    return chart


def _short(name: object) -> str:
    text = str(name).lstrip("_")  # which would hide it from the legend
    return text if len(text) <= 32 else f"…{text[-31:]}"
