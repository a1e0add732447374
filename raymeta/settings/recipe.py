"""A recipe: everything that `raymeta train` needs."""

import copy
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from raymeta.errors import RaymetaError, listing
from raymeta.settings.section import Count, Natural, Positive, Rate, Section, Share
from raymeta.settings.source import Source
from raymeta.settings.yaml_files import parse_yaml, read_yaml

BUNDLED = Path(__file__).parent.parent / "bundled"
DEFAULT_MAX_LENGTH = 128
RecipeLike = str | os.PathLike[str] | Mapping[str, Any]


class Inner(Section):
    lr: Rate = 5e-5
    steps: Annotated[Count, Field(le=1000)] = 3
    batch_size: Count = 32
    recompute: bool | Literal["auto"] = "auto"


class Outer(Section):
    lr: Rate = 5e-5
    steps: Count | None = None
    epochs: Positive | None = None
    tasks_per_step: Annotated[Count, Field(le=100_000)] = 4
    warmup: Share = 0.1
    clip_norm: Positive = 1.0

    @model_validator(mode="after")
    def _one_length(self) -> Self:
        if self.steps and self.epochs:
            raise ValueError("give steps or epochs, not both")
        return self


class Evaluation(Section):
    times: Count = 5
    episodes: Count = 4
    support_rows: Annotated[Count, Field(ge=2)] = 32
    query_rows: Annotated[Count, Field(ge=2)] = 128
    seed: Natural = 0


class Checkpoints(Section):
    every_steps: Count | None = None
    keep: Count = 2


class Training(Section):
    """The settings that hold for any model and tasks."""

    algorithm: Literal["maml", "fomaml", "multitask"] = "maml"
    inner: Inner = Inner()
    outer: Outer = Outer()
    temperature: Positive = 1.0
    evaluation: Evaluation = Evaluation()
    checkpoints: Checkpoints = Checkpoints()
    workers: Count | Literal["auto"] = "auto"
    gpus_per_worker: Annotated[Rate, Field(le=1)] | Literal["auto"] = "auto"
    precision: Literal["auto", "float32", "bf16"] = "auto"
    seed: Natural = 0


class Recipe(Training):
    encoder: str = "sentence-transformers/all-MiniLM-L6-v2"
    model: Literal["text"] = "text"
    pooling: Literal["mean", "cls"] = "mean"
    max_length: Annotated[Count, Field(ge=8)] = DEFAULT_MAX_LENGTH
    mixup_alpha: Rate = 0.0
    tasks: Annotated[list[Source], Field(min_length=1)]
    validation: list[Source] = Field(default_factory=list)
    exclude: list[Source] = Field(default_factory=list)


def find_recipe(name: str | os.PathLike[str]) -> Path | None:
    candidates = (Path(name).expanduser(), BUNDLED / f"{os.fspath(name)}.yaml")
    return next((path for path in candidates if path.is_file()), None)


def load_recipe(recipe: RecipeLike, overrides: Sequence[str] = ()) -> Recipe:
    """Paths in a file are relative to it; those in a mapping or an override, to the caller."""
    if isinstance(recipe, Mapping):
        values, origin = copy.deepcopy(dict(recipe)), "The recipe"
    elif path := find_recipe(recipe):
        values, origin = read_yaml(path), str(path)
        if not isinstance(values, dict):
            raise RaymetaError(f"{path} should hold keys and values, such as `tasks: [...]`.")
        _anchor_paths(values, path.parent)
    else:
        bundled = listing(path.stem for path in BUNDLED.glob("*.yaml"))
        raise RaymetaError(f"There is no recipe {recipe}. Give a YAML file, or one of {bundled}.")
    for override in overrides:
        _apply(values, override)
    _anchor_paths(values, Path.cwd())
    return Recipe.checked(values, origin)


def _anchor_paths(values: dict[str, Any], folder: Path) -> None:
    encoder = values.get("encoder")
    if isinstance(encoder, str | Path) and (local := folder / Path(encoder).expanduser()).is_dir():
        values["encoder"] = str(local.resolve())
    for key in ("tasks", "validation", "exclude"):
        for source in values[key] if isinstance(values.get(key), list) else []:
            if isinstance(source, dict) and isinstance(source.get("path"), str | Path):
                source["path"] = (folder / Path(source["path"]).expanduser()).absolute()


def _apply(values: dict[str, Any], override: str) -> None:
    key, equals, text = override.partition("=")
    if not equals:
        raise RaymetaError(f"{override!r} should be key=value, such as inner.lr=1e-3.")
    *parents, last = key.split(".")
    node: Any = values
    try:
        for part in parents:
            place: Any = int(part) if isinstance(node, list) else part
            child = node[place] if isinstance(node, list) else node.get(place) or {}
            node[place] = copy.copy(child)  # YAML aliases may share it
            node = node[place]
        node[int(last) if isinstance(node, list) else last] = parse_yaml(text, repr(override))
    except (AttributeError, IndexError, TypeError, ValueError) as error:
        raise RaymetaError(f"{override!r}: the recipe has no place {key!r}.") from error
    if rival := {"outer.steps": "epochs", "outer.epochs": "steps"}.get(key):
        node.pop(rival, None)
