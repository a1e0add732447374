"""Data sets from the Hugging Face Hub, or from a folder in its layout, through `datasets`."""

from collections.abc import Iterator
from typing import Any

import pandas as pd

from raymeta.data.cells import CHUNK_ROWS
from raymeta.errors import RaymetaError, first_line, suggestion


def load_dataset(name: str, remedy: str = "Check its name, and the network.") -> Any:
    """`name` is `owner/name`, `owner/name:config` or a folder. Returns all its splits."""
    import datasets

    repository, _, config = name.rpartition(":") if ":" in name[2:] else (name, "", "")
    try:
        return datasets.load_dataset(repository, config or None)
    except Exception as error:  # the Hub client and each file format raise their own
        raise RaymetaError(
            f"Cannot load the data set {name!r}: {first_line(error)[:300].rstrip('.')}. {remedy}"
        ) from error


def choose_split(splits: list[str], wanted: str | None, origin: str) -> str:
    """`dev` and `validation` are two names for one split."""
    if wanted is None and len(splits) == 1:
        return splits[0]
    wanted = wanted or "train"
    names = ("dev", "validation") if wanted in ("dev", "validation") else ()
    for name in (wanted, *names):
        if name in splits:
            return name
    raise RaymetaError(f"{origin} has no split {wanted!r}. {suggestion(wanted, splits)}")


def dataset_chunks(dataset: Any, split: str | None) -> Iterator[pd.DataFrame]:
    """Class numbers become their names, and -1, which marks a hidden label, becomes no label."""
    if isinstance(dataset, dict):
        dataset = dataset[choose_split(list(dataset), split, "The data set")]
    names = {
        column: dict(enumerate(feature.names))
        for column, feature in (dataset.features or {}).items()
        if hasattr(feature, "names")
    }
    done = 0
    for table in dataset.with_format("arrow").iter(CHUNK_ROWS):
        frame = table.to_pandas(types_mapper=pd.ArrowDtype)
        for column, classes in names.items():
            frame[column] = frame[column].astype(object).map(classes).astype("str")
        yield frame.set_axis(range(done + 1, done + 1 + len(frame)))
        done += len(frame)
    if not done:
        yield pd.DataFrame(columns=dataset.column_names)
