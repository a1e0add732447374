"""Where rows come from and how to read them: a recipe's task, or a command's flags."""

import datetime
import re
import zoneinfo
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_serializer, field_validator, model_validator

from raymeta.errors import RaymetaError
from raymeta.settings.section import Count, Positive, Section, Share
from raymeta.storage.addresses import remote

Kind = Literal["classes", "scores"]
_ROW_KEYS = {"text_pair", "label", "target", "kind", "rows", "bins", "group_by", "head"}
_MARKET_KEYS = {
    *("prices", "tickers", "since", "until"),
    *("time_zone", "date_order", "exchange_zone", "close_time"),
}


class Reading(Section):
    """Each of these is a recipe key, a command-line flag and a Python keyword."""

    text: str | None = None
    text_pair: str | None = None
    label: str | None = None
    target: str | None = None
    kind: Kind | None = None
    split: str | None = None
    rows: Count | None = None
    columns: list[str] | None = None
    delimiter: str | None = None
    decimal: Literal[".", ","] | None = None
    encoding: str | None = None
    sheet: str | None = None
    prices: Any = None
    tickers: list[str] | None = None
    since: datetime.date | None = None
    until: datetime.date | None = None
    time_zone: str | None = None
    date_order: Literal["dmy", "mdy"] | None = None
    exchange_zone: str | None = None
    close_time: str | None = None

    def require_for(self, model: str) -> None:
        """Refuse a key that this kind of model would ignore."""
        given = {name for name, value in self if value is not None}
        for name in given & (_ROW_KEYS if model == "stock" else _MARKET_KEYS):
            reason = "not for" if model == "stock" else "for"
            raise RaymetaError(
                f"--{name.replace('_', '-')} (`{name}` in a recipe) is {reason} the stock model, "
                "which `adapt --prices` or `model: stock` makes."
            )

    @field_validator("time_zone", "exchange_zone")
    @classmethod
    def _known_zone(cls, value: str) -> str:
        zones = {name.lower(): name for name in zoneinfo.available_timezones()}
        if value.lower() in ("est", "mst"):
            raise ValueError("that zone has no daylight saving. Name one such as America/New_York")
        if value.lower() not in zones:
            raise ValueError("it should name a zone, such as UTC or America/New_York")
        return zones[value.lower()]

    @field_validator("close_time")
    @classmethod
    def _time_of_day(cls, value: str) -> str:
        if not re.fullmatch(r"([01]?\d|2[0-3]):[0-5]\d", value):
            raise ValueError("it should be a time such as 16:30")
        return value

    @model_validator(mode="after")
    def _one_shape(self) -> Self:
        if self.target and self.text_pair:
            raise ValueError("give target or text_pair, not both")
        return self

    @field_validator("columns", "tickers", mode="before")
    @classmethod
    def _split_names(cls, value: Any) -> Any:
        return value.split(",") if isinstance(value, str) else value

    @field_validator("delimiter")
    @classmethod
    def _one_character(cls, value: str) -> str:
        value = "\t" if value in ("tab", "\\t") else value
        if len(value) != 1 or value in '"\r\n':
            raise ValueError("it should be one character, or 'tab'")
        return value


class Source(Reading):
    corpus: str | None = None
    path: Path | None = None
    dataset: str | None = None
    prices: Path | None = None
    name: str | None = None
    head: str | None = None
    head_dropout: Share | None = None
    weight: Positive = 1.0
    bins: Annotated[list[float], Field(min_length=1)] | None = None
    bin_labels: list[str] | None = None
    group_by: str | None = None
    validation_groups: list[str] | Share | None = None

    @model_validator(mode="after")
    def _one_origin(self) -> Self:
        if sum(origin is not None for origin in (self.corpus, self.path, self.dataset)) != 1:
            raise ValueError("give exactly one of corpus, path and dataset")
        if self.validation_groups and not self.group_by:
            raise ValueError("validation_groups needs group_by")
        if self.bins and self.bins != sorted(set(self.bins)):
            raise ValueError("bins should rise from left to right")
        if (self.bins or self.bin_labels) and len(set(self.bin_labels or ())) != len(
            self.bins or ()
        ) + 1:
            raise ValueError("give bins, and one more distinct name than that in bin_labels")
        return self

    @field_serializer("path", "prices", when_used="json-unless-none")
    def _as_typed(self, path: Path) -> str:
        return remote(path) or str(path)

    @property
    def title(self) -> str:
        return self.name or self.corpus or self.dataset or Path(self.path or "").stem
