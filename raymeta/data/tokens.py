"""Tokenise texts: in memory for a few, or once into a memory-mapped cache for a task."""

import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import xxhash

from raymeta.batches import Head, Tokens
from raymeta.data.cells import CHUNK_ROWS
from raymeta.files import cache_folder, staged

_CACHE_VERSION = 2
# Tokenising takes time in proportion to the text, and no token is this many characters long.
MOST_CHARS_A_TOKEN = 200
_LONGEST_LABEL = 32
Texts = Sequence[str] | np.ndarray


def tokenise(
    tokenizer: Any, texts: Texts, pairs: Texts | None, max_length: int
) -> tuple[Tokens, np.ndarray]:
    """The tokens, and for each row whether it was cut at `max_length`."""
    chunks, cut = [], []
    for start in range(0, len(texts), CHUNK_ROWS):
        columns = [
            [text[: MOST_CHARS_A_TOKEN * max_length] for text in column[start : start + CHUNK_ROWS]]
            for column in (texts, pairs)
            if column is not None
        ]
        chunks.append(Tokens.of(encode(tokenizer, columns, max_length)))
        cut.append(chunks[-1].lengths == max_length)
        if (full := np.flatnonzero(cut[-1])).size:  # a row may also fit exactly
            again = encode(tokenizer, [[c[row] for row in full] for c in columns], max_length + 1)
            cut[-1][full] = [len(row) > max_length for row in again["input_ids"]]
    return Tokens.joined(chunks), np.concatenate(cut)


def label_tokens(tokenizer: Any, head: Head) -> Tokens | None:
    """The names of a single text's classes, if they are words."""
    names = [str(label).replace("_", " ") for label in head.labels or ()]
    if head.pairs or not any(re.search(r"[^\W\d]{2}", name) for name in names):
        return None
    return tokenise(tokenizer, names, None, _LONGEST_LABEL)[0]


def encode(tokenizer: Any, columns: list[list[str]], max_length: int | None, **options: Any) -> Any:
    return tokenizer(
        *columns,
        truncation=max_length is not None,
        max_length=max_length,
        return_attention_mask=False,
        return_token_type_ids=True,
        split_special_tokens=True,  # "[SEP]" in a user's text is text
        verbose=False,
        **options,
    )


def tokenizer_key(tokenizer: Any, max_length: int) -> str:
    tokenise(tokenizer, [""], None, max_length)  # a call changes the tokenizer's stored settings
    backend = getattr(tokenizer, "backend_tokenizer", None)
    content = backend.to_str() if backend else repr(tokenizer.get_vocab())
    return xxhash.xxh3_128_hexdigest(f"{_CACHE_VERSION} {max_length} {content}".encode())


def cached(
    key: Iterable[str], make: Callable[[], tuple[Tokens, np.ndarray]]
) -> tuple[Tokens, np.ndarray]:
    """`key` holds all that the result of `make` depends on."""
    digest = xxhash.xxh3_128()
    for part in key:
        digest.update(f"{len(part)} {part}".encode())
    folder = cache_folder("tokens") / digest.hexdigest()
    if not folder.is_dir():
        tokens, cut = make()
        try:
            with staged(folder) as draft:
                draft.mkdir(mode=0o700)  # token ids can be turned back into the text
                for name, array in (vars(tokens) | {"cut": cut}).items():
                    if array is not None:
                        np.save(draft / name, array)
        except OSError:  # another run got there first, or there is no room for a cache
            return tokens, cut
    arrays = {path.stem: np.asarray(np.load(path, mmap_mode="r")) for path in folder.glob("*.npy")}
    cut = arrays.pop("cut")
    return Tokens(**arrays), cut
