"""Labels: whether they are classes or scores, and their values as the user typed them."""

import math
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from raymeta.batches import Label
from raymeta.data.cells import cell_text, fold
from raymeta.errors import RaymetaError, listing
from raymeta.settings.source import Kind

_MOST_NUMBERED_CLASSES = 20
_NUMBER = re.compile(r"[-+]?(?:\d[\d.,]*|[.,]\d+)(?:e[-+]?\d+)?")
_WHOLE = re.compile(r"([-+]?\d+)(?:[.,]0{1,2})?")
_CODE = re.compile(r"0\d+")
_GROUPED = {mark: re.compile(rf"[-+]?[1-9]\d{{0,2}}(?:\{mark}\d{{3}})+") for mark in ".,"}
# Among scores these mean "no score". Among classes they are classes.
_NO_SCORE = {"na", "n/a", "#n/a", "nan", "none", "null", "-", "?", "#div/0!", "#value!", "#ref!"}
_DECORATION = re.compile(r"(?<=\d)[ '\u2019](?=\d{3})|[$€£¥] ?| ?[€%]")
_BOOKKEEPERS_MINUS = re.compile(r"\((.+)\)|(.+)-")


@dataclass(frozen=True)
class Labels:
    """For each row a class index or a score, and NaN where it has no label."""

    values: np.ndarray
    classes: tuple[Label, ...] | None


def label_key(label: Any) -> str:
    """Equal for spellings of one label, such as `Up` and `up `, or `1` and `1.0`."""
    key = fold(cell_text(label)).replace("\u2212", "-")
    whole = _WHOLE.fullmatch(key)
    return whole[1] if whole else re.sub(r"(?<=[^\W\d]{2})\.$", "", key)


def _as_number(key: str) -> str:
    """`(1 234,5)`, `$1234,5-` and the like without what only dresses the number up."""
    plain = _DECORATION.sub("", key)
    negative = _BOOKKEEPERS_MINUS.fullmatch(plain)
    plain = f"-{negative[1] or negative[2]}" if negative else plain
    return label_key(plain) if _NUMBER.fullmatch(plain) else key


def all_numbers(cells: Sequence[Any]) -> bool:
    keys = {_as_number(label_key(text)) for text in set(map(cell_text, cells))} - _NO_SCORE - {""}
    return all(map(_NUMBER.fullmatch, keys))


def typed(label: Any) -> Label:
    label = label.item() if isinstance(label, np.generic) else label
    return label if isinstance(label, int | float) else cell_text(label)


def read_labels(
    cells: Sequence[Any], kind: Kind | None, decimal: str | None, origin: str
) -> Labels:
    texts = [cell_text(cell) for cell in cells]
    spellings = Counter(texts)
    keys = {text: label_key(text) for text in spellings if text}
    counts: Counter[str] = Counter()
    for text, key in keys.items():
        counts[key] += spellings[text]
    numbers = {key: _as_number(key) for key in counts}
    number_counts: Counter[str] = Counter()
    for key, number in numbers.items():
        number_counts[number] += counts[key]
    classes = None
    if (kind or _infer_kind(number_counts)) == "scores":
        scores = _scores(set(number_counts), decimal, origin)
        values = {key: scores[number] for key, number in numbers.items()}
    else:
        first_cell = dict(zip(reversed(texts), reversed(cells), strict=True))
        commonest = {keys[text]: text for text, _ in reversed(spellings.most_common()) if text}
        order = sorted(counts, key=lambda key: (0, int(key)) if _WHOLE.fullmatch(key) else (1, key))
        classes = tuple(typed(first_cell[commonest[key]]) for key in order)
        values = {key: float(index) for index, key in enumerate(order)}
    by_text = {text: values[key] for text, key in keys.items()}
    return Labels(np.array([by_text.get(text, math.nan) for text in texts]), classes)


def _infer_kind(counts: Counter[str]) -> Kind:
    numbers = {key: count for key, count in counts.items() if _NUMBER.fullmatch(key)}
    rows, others = sum(numbers.values()), counts.keys() - numbers.keys() - _NO_SCORE
    # A few words among many numbers are typing errors in scores, which `_scores` will name.
    if rows <= 2 * sum(counts[key] for key in others) or any(map(_CODE.fullmatch, numbers)):
        return "classes"
    if not all(map(_WHOLE.fullmatch, numbers)):
        return "scores" if len(numbers) > 2 or rows == len(numbers) > 1 else "classes"
    if len(numbers) <= _MOST_NUMBERED_CLASSES:
        return "scores" if len(numbers) > 5 and rows < 1.5 * len(numbers) else "classes"
    numbered = max(map(int, numbers)) - min(map(int, numbers)) == len(numbers) - 1
    return "classes" if numbered and min(numbers.values()) > 1 else "scores"


def _scores(keys: set[str], decimal: str | None, origin: str) -> dict[str, float]:
    numbers = sorted(keys - _NO_SCORE)
    decimal = decimal or _decimal_mark(numbers, origin)
    grouping = "." if decimal == "," else ","
    scores = dict.fromkeys(keys & _NO_SCORE, math.nan)
    for key in numbers:
        whole, mark, fraction = key.partition(decimal)
        if _GROUPED[grouping].fullmatch(whole):
            whole = whole.replace(grouping, "")
        try:
            scores[key] = float(f"{whole}{mark and '.'}{fraction}".replace(",", "."))
        except ValueError:
            scores[key] = math.inf
        if math.isinf(scores[key]):
            raise RaymetaError(
                f"{origin} holds scores, but {key[:60]!r} is not a number. Correct it, or read "
                "the labels as classes with --kind classes."
            )
    return scores


def _decimal_mark(numbers: list[str], origin: str) -> str:
    for grouping, decimal in (",.", ".,"):  # a mark that repeats cannot be the decimal one
        if any(key.count(grouping) > 1 and _GROUPED[grouping].fullmatch(key) for key in numbers):
            return decimal
    with_comma = [key for key in numbers if "," in key]
    if not with_comma:
        return "."
    if both := [key for key in with_comma if "." in key]:
        return max(".,", key=both[0].rfind)
    if not all(_GROUPED[","].fullmatch(key) for key in with_comma):
        return ","
    if any("." in key and not _GROUPED["."].fullmatch(key) for key in numbers):
        return "."
    raise RaymetaError(
        f"In {origin}, the comma in {listing(with_comma, 2)} could mark decimals or thousands. "
        "Say which sign marks decimals with --decimal , or --decimal ."
    )
