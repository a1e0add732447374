"""Tokenise texts: in memory for a few, or once into a memory-mapped cache for a task."""

import re
from collections.abc import Sequence
from itertools import chain
from typing import Any

import numpy as np
import xxhash

from raymeta.batches import Head, Tokens
from raymeta.data.cells import CHUNK_ROWS
from raymeta.files import cache_folder, staged

_CACHE_VERSION = 1
_ARRAYS = ("ids", "segments", "offsets", "cut")
# Tokenising takes time in proportion to the text, and no token is this many characters long.
_MOST_CHARS_A_TOKEN = 200
_LONGEST_LABEL = 32
Texts = Sequence[str] | np.ndarray


def tokenise(
    tokenizer: Any, texts: Texts, pairs: Texts | None, max_length: int
) -> tuple[Tokens, np.ndarray]:
    """The tokens, and for each row whether it was cut at `max_length`."""
    ids, segments, lengths, cut = [], [], [], []
    for start in range(0, len(texts), CHUNK_ROWS):
        columns = [
            [
                text[: _MOST_CHARS_A_TOKEN * max_length]
                for text in column[start : start + CHUNK_ROWS]
            ]
            for column in (texts, pairs)
            if column is not None
        ]
        encoded = _encode(tokenizer, columns, max_length)
        sizes = np.fromiter(map(len, encoded["input_ids"]), np.int64)
        ids.append(np.fromiter(chain.from_iterable(encoded["input_ids"]), np.int32))
        segments.append(np.fromiter(chain.from_iterable(encoded["token_type_ids"]), np.int8))
        lengths.append(sizes)
        cut.append(sizes == max_length)
        if (full := np.flatnonzero(cut[-1])).size:  # a row may also fit exactly
            again = _encode(tokenizer, [[c[row] for row in full] for c in columns], max_length + 1)
            cut[-1][full] = [len(row) > max_length for row in again["input_ids"]]
    offsets = np.concatenate([[0], np.concatenate(lengths).cumsum()])
    return Tokens(np.concatenate(ids), np.concatenate(segments), offsets), np.concatenate(cut)


def label_tokens(tokenizer: Any, head: Head) -> Tokens | None:
    """The names of a single text's classes, if they are words."""
    names = [str(label).replace("_", " ") for label in head.labels or ()]
    if head.pairs or not any(re.search(r"[^\W\d]{2}", name) for name in names):
        return None
    return tokenise(tokenizer, names, None, _LONGEST_LABEL)[0]


def _encode(tokenizer: Any, columns: list[list[str]], max_length: int) -> Any:
    return tokenizer(
        *columns,
        truncation=True,
        max_length=max_length,
        return_attention_mask=False,
        return_token_type_ids=True,
        split_special_tokens=True,  # "[SEP]" in a user's text is text
    )


def tokenise_cached(
    tokenizer: Any, texts: Texts, pairs: Texts | None, max_length: int
) -> tuple[Tokens, np.ndarray]:
    digest = xxhash.xxh3_128(f"{_CACHE_VERSION} {max_length} {len(texts)}".encode())
    tokenise(tokenizer, [""], None, max_length)  # a call changes the tokenizer's stored settings
    backend = getattr(tokenizer, "backend_tokenizer", None)
    digest.update((backend.to_str() if backend else repr(tokenizer.get_vocab())).encode())
    for text in chain(texts, () if pairs is None else pairs):
        digest.update(f"{len(text)} {text}".encode())
    folder = cache_folder("tokens") / digest.hexdigest()
    if not folder.is_dir():
        tokens, cut = tokenise(tokenizer, texts, pairs, max_length)
        try:
            with staged(folder) as draft:
                draft.mkdir(mode=0o700)  # token ids can be turned back into the text
                arrays = (tokens.ids, tokens.segments, tokens.offsets, cut)
                for name, array in zip(_ARRAYS, arrays, strict=True):
                    np.save(draft / name, array)
        except OSError:  # another run got there first, or there is no room for a cache
            return tokens, cut
    ids, segments, offsets, cut = (
        np.asarray(np.load(folder / f"{name}.npy", mmap_mode="r")) for name in _ARRAYS
    )
    return Tokens(ids, segments, offsets), cut
