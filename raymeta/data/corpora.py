"""Read a split of a named corpus from the data folder or, failing that, from the Hub."""

import logging
import os
import tarfile
from dataclasses import dataclass
from pathlib import Path

import pandas as pd

from raymeta.data import hub
from raymeta.data.catalogue import CORPORA, Corpus, File
from raymeta.data.cells import cell_text
from raymeta.errors import RaymetaError, first_line, listing, suggestion
from raymeta.storage.addresses import DataDir

log = logging.getLogger(__name__)
_NO_LABEL = ("", "-", "-1")


@dataclass(frozen=True)
class Split:
    frame: pd.DataFrame
    origin: str
    sample: bool


def find_corpus(name: str) -> Corpus:
    if name.lower() == "stocknet":
        raise RaymetaError("stocknet is for the stock model. Set `model: stock`.")
    if name.lower() not in CORPORA:
        raise RaymetaError(f"There is no corpus {name!r}. {suggestion(name.lower(), CORPORA)}")
    return CORPORA[name.lower()]


def scoring_split(name: str) -> str:
    """GLUE's test labels are hidden, so it is scored on dev."""
    return "dev" if name.lower().startswith("glue/") else "test"


def available_splits(name: str, data_dir: DataDir) -> list[str]:
    """Those in the data folder or, if it has none of them, all that are declared."""
    splits = find_corpus(name).splits
    present = [split for split, files in splits.items() if _locate(files, data_dir)]
    return present or list(splits)


def read_corpus(name: str, split: str | None, data_dir: DataDir) -> Split:
    corpus = find_corpus(name)
    hidden_test = ["test"] if corpus.hub and "test" not in corpus.splits else []
    split = hub.choose_split([*corpus.splits, *hidden_test], split, name)
    files = corpus.splits.get(split, [])
    if found := _locate(files, data_dir):
        path, file = found
        try:
            result = Split(file.read(path), file.path, file.sample)
        except (AttributeError, LookupError, TypeError, ValueError, tarfile.TarError) as error:
            raise RaymetaError(
                f"{path} is not in the layout of {name} ({first_line(error)}). "
                f"Get it again from {corpus.home}."
            ) from error
        if file.sample:
            log.info(
                "%s: %s is a sample of %s rows, not the full split.", name, path, len(result.frame)
            )
    else:
        where = f", put {files[0].path} in a folder" if files else ", put them in a folder"
        remedy = (
            f"Get the files from {corpus.home}{where}, and name that folder with --data-dir or "
            "RAYMETA_DATA."
        )
        if not corpus.hub:
            folder = data_folder(data_dir) or "the data folder"
            raise RaymetaError(f"The {split} split of {name} is not in {folder}. {remedy}")
        result = Split(_from_hub(corpus, split, remedy), corpus.hub, sample=False)
    return Split(_with_label_names(result.frame, corpus, name), result.origin, result.sample)


def data_folder(data_dir: DataDir) -> Path | None:
    name = data_dir or os.environ.get("RAYMETA_DATA")
    if name and not Path(name).expanduser().is_dir():
        raise RaymetaError(
            f"The data folder {name} does not exist. Check --data-dir or RAYMETA_DATA."
        )
    return Path(name).expanduser() if name else None


def _locate(files: list[File], data_dir: DataDir) -> tuple[Path, File] | None:
    folder = data_folder(data_dir)
    present = ((folder / file.path, file) for file in files if folder)
    return next(((path, file) for path, file in present if path.is_file()), None)


def _from_hub(corpus: Corpus, split: str, remedy: str) -> pd.DataFrame:
    splits = hub.load_dataset(str(corpus.hub), remedy)
    split = split.replace("dev", "validation")
    split = f"{split}_matched" if f"{split}_matched" in splits else split
    frame = pd.concat(hub.dataset_chunks(splits, split))
    names = dict(zip(corpus.hub_columns, ("text", "text_pair"), strict=False))
    return frame[[*names, "label"]].rename(columns=names)


def _with_label_names(frame: pd.DataFrame, corpus: Corpus, name: str) -> pd.DataFrame:
    frame = frame.set_axis(range(1, len(frame) + 1))
    if corpus.labels is None:
        # The Hub marks hidden scores with -1; in FiQA and SemEval that is a score.
        return frame.assign(
            label=frame["label"].mask(frame["label"].isin([-1] if corpus.hub else []))
        )
    names: dict[str, str | None] = {
        **dict.fromkeys(_NO_LABEL),
        **{str(number): label for number, label in enumerate(corpus.labels)},
        **{label: label for label in corpus.labels},
        **corpus.aliases,
    }
    written = [cell_text(label) for label in frame["label"]]
    if unknown := set(written) - names.keys():
        raise RaymetaError(
            f"{name} has the labels {listing(corpus.labels)}, but its file holds "
            f"{listing(sorted(unknown), 3)}. Get it again from {corpus.home}."
        )
    return frame.assign(label=[names[label] for label in written])
