"""Read YAML 1.2, where `5e-5` is a number and `no` is a word, within stated limits."""

from pathlib import Path
from typing import Any

from ruamel.yaml import YAML, YAMLError, events

from raymeta.decoding import open_text
from raymeta.errors import RaymetaError

MAX_BYTES = 1_000_000
MAX_DEPTH = 20
MAX_VALUES = 200_000  # with every alias written out


def read_yaml(path: Path) -> Any:
    if path.stat().st_size > MAX_BYTES:
        raise RaymetaError(
            f"{path} is over the limit of {MAX_BYTES:,} bytes for a recipe. "
            "For many tasks from one table, use group_by."
        )
    with open_text(path, remedy="Save it as UTF-8.") as file:
        return parse_yaml(file.read(), str(path))


def parse_yaml(text: str, origin: str) -> Any:
    try:
        _check_shape(text, origin)
        return YAML(typ="safe", pure=True).load(text)
    except (YAMLError, ValueError, TypeError) as error:
        mark = getattr(error, "problem_mark", None)
        line = f" at line {mark.line + 1}" if mark else ""
        problem = getattr(error, "problem", None) or error
        raise RaymetaError(
            f"{origin} is not valid YAML{line}: {problem}. Indent with spaces, and put Windows "
            "paths and values that hold ':' or '#' in single quotes."
        ) from error


def write_yaml(values: Any, path: Path) -> None:
    yaml = YAML()
    yaml.default_flow_style = False
    yaml.dump(values, path)


def _check_shape(text: str, origin: str) -> None:
    """Count nesting and values from the parser's events, before anything is built."""
    values = 0
    open_nodes: list[tuple[str | None, int]] = []
    anchored: dict[str | None, int] = {}
    for event in YAML(typ="safe", pure=True).parse(text):
        if isinstance(event, events.CollectionStartEvent):
            open_nodes.append((event.anchor, values))
            anchored[event.anchor] = MAX_VALUES  # an alias inside its own anchor never ends
        elif isinstance(event, events.CollectionEndEvent):
            anchor, before = open_nodes.pop()
            anchored[anchor] = values - before
        values += anchored.get(event.anchor, 1) if isinstance(event, events.AliasEvent) else 1
        if len(open_nodes) > MAX_DEPTH:
            raise RaymetaError(f"{origin} is nested past the limit of {MAX_DEPTH} levels.")
        if values > MAX_VALUES:
            raise RaymetaError(
                f"{origin} is over the limit of {MAX_VALUES:,} values, with aliases written out."
            )
