"""A report's parts: a heading with text, charts and a table."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import pandas as pd

from raymeta.pages.charts import Chart

_WORST_ROWS, _MOST_CLASSES, _LONGEST_CELL = 15, 25, 400


@dataclass(frozen=True)
class Section:
    title: str
    text: str = ""
    charts: Sequence[Chart] = ()
    table: pd.DataFrame | None = None
    shaded: bool = False  # each count by its share of its row

    def columns(self) -> list[tuple[Any, bool]]:
        assert self.table is not None
        return [(name, pd.api.types.is_numeric_dtype(own)) for name, own in self.table.items()]

    def cells(self) -> Iterator[list[tuple[str, bool, float]]]:
        assert self.table is not None
        numeric = [flag for _, flag in self.columns()]
        for row in self.table.itertuples(index=False):
            total = (sum(row[1:]) or 1) if self.shaded else 0
            yield [
                (shown(value), flag, round(0.5 * value / total, 2) if total and flag else 0)
                for value, flag in zip(row, numeric, strict=True)
            ]


def shown(value: Any) -> str:
    if pd.isna(value) is True:
        return ""
    text = f"{value:.4g}" if isinstance(value, float) else str(value)
    return text if len(text) <= _LONGEST_CELL else f"{text[:_LONGEST_CELL]}…"


def error_sections(name: str, answers: pd.DataFrame) -> list[Section]:
    """`answers` has the texts, `label`, `prediction` and, for classes, `confidence`."""
    if "confidence" not in answers:
        order = (answers.prediction - answers.label).abs().nlargest(_WORST_ROWS).index
        return [Section(f"Worst errors: {name}", "The largest first.", table=answers.loc[order])]
    answers = answers.astype({"label": str, "prediction": str})
    classes = pd.concat([answers.label, answers.prediction]).value_counts().index
    common = sorted(classes[:_MOST_CLASSES])
    counts = pd.crosstab(answers.label, answers.prediction).reindex(
        common, columns=common, fill_value=0
    )
    counts = counts.rename_axis("true \\ predicted").reset_index(allow_duplicates=True)
    note = f"The {_MOST_CLASSES} commonest classes." * (len(classes) > _MOST_CLASSES)
    wrong = answers[answers.label != answers.prediction].nlargest(_WORST_ROWS, "confidence")
    return [
        Section(f"Confusion matrix: {name}", note, table=counts, shaded=True),
        Section(f"Worst errors: {name}", "The most confident first.", table=wrong)
        if len(wrong)
        else Section(f"Worst errors: {name}", "There are none."),
    ]
