"""Posts embedded by a frozen encoder, each once, in a cache that runs share."""

import logging
import sqlite3
from collections.abc import Callable, Sequence
from contextlib import closing, suppress

import numpy as np
import xxhash

from raymeta.data.cells import CHUNK_ROWS
from raymeta.files import cache_folder

log = logging.getLogger(__name__)


def cached_vectors(
    texts: Sequence[str], key: str, width: int, embed: Callable[[list[str]], np.ndarray]
) -> np.ndarray:
    """`key` names all that `embed` depends on. The cache holds hashes, never the texts."""
    vectors = np.empty((len(texts), width), np.float32)
    hashes = [xxhash.xxh3_128_digest(text.encode()) for text in texts]
    with closing(_connect(key)) as cache:
        missing = []
        for row, digest in enumerate(hashes):
            if found := cache.execute(
                "SELECT vector FROM posts WHERE hash = ?", [digest]
            ).fetchone():
                vectors[row] = np.frombuffer(found[0], np.float32)
            else:
                missing.append(row)
        for start in range(0, len(missing), CHUNK_ROWS):
            rows = missing[start : start + CHUNK_ROWS]
            vectors[rows] = embed([texts[row] for row in rows])
            new = [(hashes[row], vectors[row].tobytes()) for row in rows]
            with suppress(sqlite3.Error), cache:  # there may be no room for a cache
                cache.executemany("INSERT OR IGNORE INTO posts VALUES (?, ?)", new)
            if len(missing) > CHUNK_ROWS:
                log.info("Embedded %d of %d posts.", start + len(rows), len(missing))
    return vectors


def _connect(key: str) -> sqlite3.Connection:
    table = "CREATE TABLE IF NOT EXISTS posts (hash BLOB PRIMARY KEY, vector BLOB)"
    try:
        path = cache_folder("posts") / f"{key}.sqlite"
        path.touch(mode=0o600)  # much of a text can be told from its vector
        return sqlite3.connect(path, timeout=60).execute(table).connection
    except OSError, sqlite3.Error:
        return sqlite3.connect(":memory:").execute(table).connection
