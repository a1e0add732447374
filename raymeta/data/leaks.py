"""Recognise a row that was seen before, by a hash of its normalised text.

Saved models hold these hashes: changing the normalisation needs a new model format version.
"""

import html
import re
import unicodedata
from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import pandas as pd
import xxhash

_LINK = re.compile(r"https?://\S+")
# Accented Latin letters and signs go too: copies of one corpus garble them in different ways.
_NOISE = re.compile(r"[\W_\u0080-\u02ff]+")


def normalise(text: str) -> str:
    """Ignore case, spacing, punctuation and links, unless nothing else is there."""
    plain = unicodedata.normalize("NFC", html.unescape(text)).lower()
    return _NOISE.sub("", _LINK.sub("", plain)) or "".join(plain.split())


def row_hashes(texts: Sequence[str], pairs: Sequence[str] | None = None) -> np.ndarray:
    """The two texts of a pair count as one row, in either order."""
    keys = map(normalise, texts)
    if pairs is not None:
        keys = map("\n".join, map(sorted, zip(keys, map(normalise, pairs), strict=True)))
    digests = (xxhash.xxh3_64_intdigest(key.encode()) for key in keys)
    return np.fromiter(digests, dtype=np.uint64, count=len(texts))


def with_excerpts(hashes: np.ndarray, corpora: Sequence[pd.DataFrame]) -> np.ndarray:
    """Add the messages that these rows are spans of, and the spans of these messages.

    SemEval's microblogs are spans of messages that FiQA has whole. A message is theirs if it holds
    their cashtag and each of the spans.
    """
    excerpts = [frame for frame in corpora if "spans" in frame]
    messages: dict[str, dict[str, str]] = defaultdict(dict)
    for frame in corpora if excerpts else ():
        for text in frame["text"]:
            for tag in re.findall(r"\$\w+", text.upper()):
                messages[tag][text] = normalise(text)
    links = []
    for frame in excerpts:
        for spans, tag in zip(frame["spans"], frame["target"], strict=True):
            parts = [normalise(part) for part in html.unescape(spans).split(";") if part.strip()]
            for text, plain in messages[tag.upper()].items() if parts else ():
                if all(part in plain for part in parts if part.isalnum()):
                    links += [spans, text]
    pairs = row_hashes(links).reshape(-1, 2)
    return np.union1d(hashes, pairs[np.isin(pairs, hashes).any(1)])


def split_by_sentence(
    hashes: np.ndarray, strata: np.ndarray, shares: Sequence[float]
) -> np.ndarray:
    """Each row's part: fixed, stratified, and the same for every copy of a sentence."""
    _, first, copies = np.unique(hashes, return_index=True, return_inverse=True)
    parts = np.empty(len(first), dtype=np.int64)
    for stratum in np.unique(strata):
        members = np.flatnonzero(
            strata[first] == stratum
        )  # in hash order, which is as good as random
        ranks = (np.arange(len(members)) + 0.5) / len(members)
        parts[members] = np.searchsorted(np.cumsum(shares), ranks)
    return parts[copies]
