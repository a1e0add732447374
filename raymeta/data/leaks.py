"""Recognise a row that was seen before, by a hash of its normalised text.

Saved models hold these hashes: changing the normalisation needs a new model format version.
"""

import html
import re
import unicodedata
from collections.abc import Sequence

import numpy as np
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
