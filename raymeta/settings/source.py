"""Where rows come from and how to read them: a recipe's task, or a command's flags."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_serializer, field_validator, model_validator

from raymeta.settings.section import Count, Positive, Section, Share
from raymeta.storage.addresses import remote

Kind = Literal["classes", "scores"]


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

    @model_validator(mode="after")
    def _one_shape(self) -> Self:
        if self.target and self.text_pair:
            raise ValueError("give target or text_pair, not both")
        return self

    @field_validator("columns", mode="before")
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

    @field_serializer("path", when_used="json-unless-none")
    def _as_typed(self, path: Path) -> str:
        return remote(path) or str(path)

    @property
    def title(self) -> str:
        return self.name or self.corpus or self.dataset or Path(self.path or "").stem
