"""The charts of reports and comparisons."""

import base64
import io
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import matplotlib
import numpy as np
import pandas as pd
from matplotlib.dates import ConciseDateFormatter
from matplotlib.figure import Figure

from raymeta.batches import Role

if TYPE_CHECKING:
    from raymeta.models.ssenm import Explanation

_MOST_LINES, _LONGEST_WORD = 10, 24


class Chart:
    def __init__(self, title: str, wide: bool = False) -> None:
        self.title, self.wide, self.png = title, wide, b""

    @property
    def address(self) -> str:
        return f"data:image/png;base64,{base64.b64encode(self.png).decode()}"

    @contextmanager
    def drawn(self, x: str, y: str) -> Iterator[Any]:
        # A user's "$AAPL $MSFT" is not mathematics, and a glyph that the font lacks is no fault.
        style = {"text.parse_math": False, "axes.spines.top": False, "axes.spines.right": False}
        with matplotlib.rc_context(style), warnings.catch_warnings(action="ignore"):  # type: ignore[arg-type]
            figure = Figure(
                figsize=(12, 2.6) if self.wide else (6, 3.6), dpi=150, layout="constrained"
            )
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


def over_time(title: str, table: pd.DataFrame) -> Chart:
    with (chart := Chart(title)).drawn("", "") as axes:
        for name, values in table.items():
            axes.plot(values, label=name)
        axes.xaxis.set_major_formatter(ConciseDateFormatter(axes.xaxis.get_major_locator()))
    return chart


def sentence(title: str, words: Sequence[str], explanation: Explanation) -> Chart:
    """Words shaded by their attention, under dependency arcs as thick as their weights."""
    words = [word[:_LONGEST_WORD] for word in words]
    widths = np.array([len(word) + 2.5 for word in words])
    centres, total = widths.cumsum() - widths / 2, max(60, widths.sum())
    with (chart := Chart(title, wide=True)).drawn("", "") as axes:
        shades = explanation.attention / (explanation.attention.max(initial=0) or 1)
        for word, centre, shade, role in zip(
            words, centres, shades, explanation.roles, strict=True
        ):
            target = role == Role.TARGET
            box = {"fc": (1, 0.6, 0.1, 0.85 * shade), "ec": "black" if target else "none"}
            colour = "grey" if role == Role.OTHER_TARGET else "black"
            style = {"size": min(11, 1200 / total), "family": "monospace", "color": colour}
            axes.text(centre, -0.1, word, ha="center", va="center", bbox=box, **style)
        turn = np.linspace(0, np.pi, 40)
        for child, parent, weight in explanation.arcs:
            reach = abs(centres[child] - centres[parent]) / 2
            middle, height = (centres[child] + centres[parent]) / 2, (2 * reach / total) ** 0.6
            arc = (middle + reach * np.cos(turn), height * np.sin(turn))
            axes.plot(*arc, color="tab:blue", linewidth=0.3 + 8 * weight, alpha=0.7)
            axes.text(middle, height + 0.03, f"{weight:.2f}", ha="center", size=7)
        axes.set(xlim=(0, total), ylim=(-0.22, 1.05))
        axes.set_axis_off()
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
