"""Words, dependencies and organisations of English texts, by spaCy."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np

from raymeta.errors import RaymetaError

PARSER = "en_core_web_sm"
_MOST_REMEMBERED = 20_000
Span = tuple[int, int]  # of characters, without the last


@dataclass(frozen=True)
class Parse:
    starts: np.ndarray  # each word's first character
    ends: np.ndarray
    parents: np.ndarray  # the word that each depends on; a sentence's root names itself
    organisations: list[Span]


_remembered: dict[str, Parse] = {}


def parse(texts: Sequence[str]) -> list[Parse]:
    if len(_remembered) > _MOST_REMEMBERED:
        _remembered.clear()
    new = [text for text in dict.fromkeys(texts) if text not in _remembered]
    for text, words in zip(new, _pipeline().pipe(new, batch_size=64), strict=True):
        starts = np.array([word.idx for word in words], int)
        _remembered[text] = Parse(
            starts,
            starts + np.array([len(word) for word in words], int),
            np.array([word.head.i for word in words], int),
            [(name.start_char, name.end_char) for name in words.ents if name.label_ == "ORG"],
        )
    return [_remembered[text] for text in texts]


def parser_version() -> str:
    """Refuses if there is no parser, without the seconds that loading it takes."""
    from importlib import metadata

    try:
        return metadata.version(PARSER)
    except metadata.PackageNotFoundError:
        raise RaymetaError(
            f"Scores for targets need spaCy's parser {PARSER}. Install it with `python -m spacy "
            f"download {PARSER}`, or from conda-forge as spacy-model-{PARSER}."
        ) from None


@cache
def _pipeline() -> Any:
    parser_version()
    import spacy

    return spacy.load(PARSER, exclude=["tagger", "attribute_ruler", "lemmatizer", "senter"])
