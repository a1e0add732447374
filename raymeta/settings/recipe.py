"""A recipe: everything that `raymeta train` needs."""

import copy
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from raymeta.errors import RaymetaError, listing
from raymeta.settings.section import Count, Natural, Positive, Rate, Section, Share
from raymeta.settings.source import Source
from raymeta.settings.yaml_files import parse_yaml, read_yaml
from raymeta.storage.addresses import Address, absolute, remote
from raymeta.storage.places import local_copy

BUNDLED = Path(__file__).parent.parent / "bundled"
DEFAULT_MAX_LENGTH = 128
RecipeLike = str | os.PathLike[str] | Mapping[str, Any]


class Inner(Section):
    lr: Rate = 5e-5
    steps: Annotated[Count, Field(le=1000)] = 3
    batch_size: Count = 32
    learn_lr: bool = False
    recompute: bool | Literal["auto"] = "auto"


class Outer(Section):
    lr: Rate = 5e-5
    steps: Count | None = None
    epochs: Positive | None = None
    tasks_per_step: Annotated[Count, Field(le=100_000)] = 4
    warmup: Share = 0.1
    clip_norm: Positive = 1.0
    rates_lr: Rate = 0.02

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


class SsenmParts(Section):
    target: bool = True
    semantic: bool = True
    syntactic: Literal["egcn", "gcn", "none"] = "egcn"
    mlp: bool = True
    near: bool = False
    joins: bool = False


class StockShape(Section):
    lag: Annotated[Count, Field(le=250)] = 5
    classes: Annotated[Count, Field(ge=2, le=3)] = 2
    hidden: Annotated[Count, Field(le=4096)] = 64
    frozen: bool = True


class Training(Section):
    """The settings that hold for any model and tasks."""

    algorithm: Literal["maml", "fomaml", "reptile", "anil", "r2d2", "multitask"] = "maml"
    inner: Inner = Inner()
    outer: Outer = Outer()
    temperature: Positive = 1.0
    evaluation: Evaluation = Evaluation()
    checkpoints: Checkpoints = Checkpoints()
    workers: Count | Literal["auto"] = "auto"
    gpus_per_worker: Annotated[Rate, Field(le=1)] | Literal["auto"] = "auto"
    precision: Literal["auto", "float32", "bf16"] = "auto"
    cuda_graphs: bool = False
    transport: Literal["object_store", "collective"] = "object_store"
    deadline_seconds: Positive | Literal["auto"] = "auto"
    seed: Natural = 0

    @model_validator(mode="after")
    def _rates_can_learn(self) -> Self:
        if self.inner.learn_lr and self.algorithm not in ("maml", "anil"):
            raise ValueError(f"inner.learn_lr needs algorithm maml or anil, not {self.algorithm}")
        return self

    def resolved(self) -> dict[str, Any]:
        """Every setting as plain values, with the defaults filled in."""
        return self.model_dump(mode="json", exclude_none=True)


class Recipe(Training):
    encoder: str = "sentence-transformers/all-MiniLM-L6-v2"
    model: Literal["text", "ssenm", "stock"] = "text"
    pooling: Literal["mean", "cls"] = "mean"
    max_length: Annotated[Count, Field(ge=8)] = DEFAULT_MAX_LENGTH
    mixup_alpha: Rate = 0.0
    ssenm: SsenmParts = SsenmParts()
    stock: StockShape = StockShape()
    tasks: Annotated[list[Source], Field(min_length=1)]
    validation: list[Source] = Field(default_factory=list)
    exclude: list[Source] = Field(default_factory=list)

    @model_validator(mode="after")
    def _keys_suit_the_model(self) -> Self:
        sources = [*self.tasks, *self.validation]
        if self.model != "ssenm" and (self.ssenm != SsenmParts() or any(s.target for s in sources)):
            raise ValueError("`target` and `ssenm` need `model: ssenm`")
        if self.model == "ssenm" and any(source.text_pair for source in sources):
            raise ValueError("`text_pair` needs `model: text`")
        if self.model != "stock" and self.stock != StockShape():
            raise ValueError("`stock` needs `model: stock`")
        if self.model == "stock" and self.exclude:
            raise ValueError("stocks are kept apart by date: use `until`, not `exclude`")
        for source in sources:
            source.require_for(self.model)
        return self


def find_recipe(name: Address) -> Path | None:
    candidates = (local_copy(name), BUNDLED / f"{os.fspath(name)}.yaml")
    return next((path for path in candidates if path.is_file()), None)


def read_settings(path: Path, name: Address) -> tuple[dict[str, Any], str]:
    """The keys of the file that `find_recipe(name)` found, and the folder of its paths."""
    values = read_yaml(path)
    if not isinstance(values, dict):
        raise RaymetaError(f"{path} should hold keys and values, such as `tasks: [...]`.")
    return values, url.rpartition("/")[0] if (url := remote(name)) else absolute(path.parent)


def load_recipe(
    recipe: RecipeLike, overrides: Sequence[str] = (), *, folder: Address = "."
) -> Recipe:
    """Paths in a file are relative to it; those in a mapping or an override, to `folder`."""
    if isinstance(recipe, Mapping):
        values, origin = copy.deepcopy(dict(recipe)), "The recipe"
    elif path := find_recipe(recipe):
        (values, home), origin = read_settings(path, recipe), remote(recipe) or str(path)
        _anchor_paths(values, home)
    else:
        bundled = listing(path.stem for path in BUNDLED.glob("*.yaml"))
        raise RaymetaError(f"There is no recipe {recipe}. Give a YAML file, or one of {bundled}.")
    return _with(values, map(parse_override, overrides), folder, origin)


def changed(recipe: Recipe, changes: Mapping[str, Any], folder: Address, origin: str) -> Recipe:
    return _with(recipe.resolved(), copy.deepcopy(dict(changes)).items(), folder, origin)


def parse_override(override: str) -> tuple[str, Any]:
    key, equals, text = override.partition("=")
    if not equals:
        raise RaymetaError(f"{override!r} should be key=value, such as inner.lr=1e-3.")
    return key, parse_yaml(text, repr(override))


def file_entries(values: dict[str, Any]) -> Iterator[tuple[dict[str, Any], str]]:
    """Each mapping and key in a recipe whose value may name a file or a folder."""
    lists = (values.get(key) for key in ("tasks", "validation", "exclude"))
    sources = [source for own in lists if isinstance(own, list) for source in own]
    entries = [(source, key) for source in sources for key in ("path", "dataset", "prices")]
    for entry, key in [(values, "encoder"), *entries]:
        if isinstance(entry, dict) and isinstance(entry.get(key), str | Path):
            yield entry, key


def _with(
    values: dict[str, Any], changes: Iterable[tuple[str, Any]], folder: Address, origin: str
) -> Recipe:
    for key, value in changes:
        _apply(values, key, value)
    _anchor_paths(values, folder)
    return Recipe.checked(values, origin)


def _anchor_paths(values: dict[str, Any], folder: Address) -> None:
    for entry, key in file_entries(values):
        anchored = absolute(entry[key], folder)
        if key in ("path", "prices"):
            entry[key] = anchored
        elif Path(anchored).is_dir():  # or else it is a name on the Hub
            entry[key] = str(Path(anchored).resolve())


def _apply(values: dict[str, Any], key: str, value: Any) -> None:
    *parents, last = key.split(".")
    node: Any = values
    try:
        for part in parents:
            place: Any = int(part) if isinstance(node, list) else part
            child = node[place] if isinstance(node, list) else node.get(place) or {}
            node[place] = copy.copy(child)  # YAML aliases may share it
            node = node[place]
        node[int(last) if isinstance(node, list) else last] = value
    except (AttributeError, IndexError, TypeError, ValueError) as error:
        raise RaymetaError(f"The recipe has no place {key!r}.") from error
    if rival := {"outer.steps": "epochs", "outer.epochs": "steps"}.get(key):
        node.pop(rival, None)
