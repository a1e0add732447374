"""A sweep: a recipe, and the keys of it that `raymeta tune` searches."""

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from raymeta.errors import RaymetaError
from raymeta.settings.recipe import (
    Recipe,
    RecipeLike,
    changed,
    find_recipe,
    load_recipe,
    parse_override,
    read_settings,
)
from raymeta.settings.section import Count, Section
from raymeta.storage.addresses import absolute, remote


class Range(Section):
    uniform: tuple[float, float] | None = None
    loguniform: tuple[float, float] | None = None
    randint: tuple[int, int] | None = None  # both ends included
    choice: Annotated[list[Any], Field(min_length=1)] | None = None

    @model_validator(mode="after")
    def _one_form(self) -> Self:
        if len(self.model_fields_set) != 1:
            raise ValueError("give exactly one of uniform, loguniform, randint and choice")
        if not self.choice and self.extremes[0] > self.extremes[1]:
            raise ValueError("write the lower end first")
        if self.loguniform and self.loguniform[0] <= 0:
            raise ValueError("loguniform needs ends above 0")
        return self

    @property
    def extremes(self) -> Sequence[Any]:
        return self.choice or self.randint or self.uniform or self.loguniform or ()


class SweepSettings(Section):
    recipe: str | Path | dict[str, Any]
    set: dict[str, Any] = Field(default_factory=dict)
    search: Annotated[dict[str, Range], Field(min_length=1)]
    trials: Annotated[Count, Field(le=100_000)] = 20
    concurrent: Count | Literal["auto"] = "auto"
    reduction_factor: Count = 3


@dataclass(frozen=True)
class Sweep:
    settings: SweepSettings
    base: Recipe
    folder: str  # what paths among the searched values are relative to

    def recipe(self, values: Mapping[str, Any]) -> Recipe:
        return changed(self.base, values, self.folder, "The sweep")

    def extreme_recipes(self) -> Iterator[Recipe]:
        """The base with each searched key, in turn, at each of its ends or choices."""
        for key, span in self.settings.search.items():
            for value in span.extremes:
                recipe = self.recipe({key: value})
                ends = span.uniform or span.loguniform
                if ends and ends[0] < ends[1]:  # a whole-number key fails between its ends
                    self.recipe({key: ends[0] + (ends[1] - ends[0]) / 3.1416})
                yield recipe


def load_sweep(sweep: RecipeLike, overrides: Sequence[str] = ()) -> Sweep:
    """An override sets a key of the sweep, or else of its recipe."""
    if isinstance(sweep, Mapping):
        values, origin, folder = dict(sweep), "The sweep", str(Path.cwd())
    elif path := find_recipe(sweep):
        values, folder = read_settings(path, sweep)
        origin = os.fspath(sweep)
    else:
        raise RaymetaError(f"There is no sweep {sweep}. Give a YAML file.")
    own = [text for text in overrides if parse_override(text)[0] in SweepSettings.model_fields]
    settings = SweepSettings.checked(values | dict(map(parse_override, own)), origin)
    recipe = settings.recipe
    if not isinstance(recipe, dict):
        beside = absolute(recipe, folder)
        recipe = (
            beside if remote(beside) or Path(beside).exists() or Path(recipe).suffix else recipe
        )
    base = changed(load_recipe(recipe, folder=folder), settings.set, folder, origin)
    base = load_recipe(base.resolved(), [text for text in overrides if text not in own])
    for key in settings.search:
        if key.partition(".")[0] in ("validation", "evaluation") or "validation_groups" in key:
            raise RaymetaError(
                f"{origin}: {key} cannot be searched, since every trial is scored on the same "
                "episodes. Put it under `set`."
            )
    result = Sweep(settings, base, folder)
    list(result.extreme_recipes())
    return result
