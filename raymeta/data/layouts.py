"""Readers for the files that corpora are published in.

Each returns a frame with `text`, and where the corpus has them `text_pair`, `label` and `target`.
"""

import json
import tarfile
from collections.abc import Callable
from pathlib import Path

import pandas as pd

from raymeta.data.leaks import row_hashes, split_by_sentence

Reader = Callable[[Path], pd.DataFrame]


def tabbed(*, header: bool = True, **columns: int) -> Reader:
    """Tab-separated with no quoting, as GLUE's files are. Rows may differ in width."""

    def read(path: Path) -> pd.DataFrame:
        lines = path.read_text("utf-8-sig").split("\n")[header:]
        rows = [line.split("\t") for line in lines if line]
        return pd.DataFrame({name: [row[at] for row in rows] for name, at in columns.items()})

    return read


def quoted_tsv(path: Path) -> pd.DataFrame:
    frame = pd.read_csv(path, sep="\t", dtype=str, na_filter=False)
    return frame.set_axis(["text", "text_pair", "label"], axis=1)


def json_lines(**columns: str) -> Reader:
    def read(path: Path) -> pd.DataFrame:
        with path.open(encoding="utf-8") as file:
            return _picked([json.loads(line) for line in file if line.strip()], **columns)

    return read


def pairs_by_id(path: Path) -> pd.DataFrame:
    records = list(json.loads(path.read_bytes()).values())
    return _picked(records, text="text_a", text_pair="text_b", label="label")


def few_shot_draws(path: Path) -> pd.DataFrame:
    """The distinct pairs of all the draws in an archive of JSON files."""
    with tarfile.open(path) as archive:
        files = filter(None, map(archive.extractfile, archive.getmembers()))
        records = [record for file in files for record in json.load(file)]
    frame = _picked(records, text="sentence1", text_pair="sentence2", label="label")
    return frame.drop_duplicates(["text", "text_pair"])


def phrasebank(split: str) -> Reader:
    """60/20/20 by sentence. Every agreement level takes its sides from the 50% file, which holds
    them all, so that no level's test rows are another's training rows."""

    def sentences(path: Path) -> pd.DataFrame:
        if path.suffix == ".csv":
            return pd.read_csv(path, names=["label", "text"], encoding="latin-1", na_filter=False)
        lines = path.read_text("latin-1").split("\n")
        rows = [line.rsplit("@", 1) for line in lines if line.strip()]
        return pd.DataFrame(rows, columns=["text", "label"])

    def read(path: Path) -> pd.DataFrame:
        frame = sentences(path)
        if split == "all":
            return frame
        whole = (
            frame if path.suffix == ".csv" else sentences(path.with_name("Sentences_50Agree.txt"))
        )
        hashes = row_hashes(whole["text"].tolist())
        parts = split_by_sentence(hashes, whole["label"].to_numpy(), (0.6, 0.2, 0.2))
        chosen = hashes[parts == ("train", "dev", "test").index(split)]
        return frame[pd.Index(row_hashes(frame["text"].tolist())).isin(chosen)]

    return read


def fiqa(path: Path) -> pd.DataFrame:
    """One row for each target of each sentence."""
    records = [
        {"sentence": entry["sentence"], **info}
        for entry in json.loads(path.read_bytes()).values()
        for info in entry["info"]
    ]
    return _picked(records, text="sentence", target="target", label="sentiment_score")


def semeval(path: Path) -> pd.DataFrame:
    """Microblogs come as spans of a message; only the gold file has the whole message too."""
    if path.suffix == ".csv":
        frame = pd.read_csv(path, dtype=str, na_filter=False, encoding="utf-8-sig")
    else:
        frame = pd.DataFrame(json.loads(path.read_bytes()), dtype=object)
    frame = frame.rename(
        columns={"title": "text", "company": "target", "cashtag": "target"}
        | {"sentiment": "label", "sentiment score": "label"}
    )
    if "spans" not in frame:
        return frame.reindex(columns=["text", "target", "label"])
    parts = [own if isinstance(own, list) else str(own).split(";") for own in frame["spans"]]
    frame["spans"] = ["; ".join(part.strip() for part in own) for own in parts]
    frame["text"] = frame.get("text", frame["spans"])
    return frame.reindex(columns=["text", "spans", "target", "label"])


def _picked(records: list[dict[str, object]], **columns: str) -> pd.DataFrame:
    return pd.DataFrame({name: [row.get(key) for row in records] for name, key in columns.items()})
