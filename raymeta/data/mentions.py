"""Where a text mentions a target, and which targets it has."""

import re
import unicodedata
from collections.abc import Sequence

from raymeta.data.parsing import Parse, Span, parse

LONGEST_SEARCHED = 20_000  # characters of a text in which `find_targets` looks
CASHTAG = re.compile(r"(?<![\w$])\$[A-Za-z]{1,6}(?:[._-][A-Za-z]{1,2})?(?!\w)")
_URL = re.compile(r"(?:https?://|\bwww\.)\S+")
_USER = re.compile(r"(?<!\w)@[^\W\d]\w*")  # "@46.16" is a price
_LEGAL_FORM = re.compile(
    r"(?:,? (?:plc|inc|ltd|llc|corp|corporation|co|group|holdings|ag|sa|nv|oyj)\.?){1,3}$", re.I
)


def clean(text: str) -> str:
    text = " ".join(unicodedata.normalize("NFC", text).split())
    return _USER.sub("<username>", _URL.sub("<url>", text))


def locate(text: str, target: str) -> list[Span]:
    """Each whole-word mention, in the closest spelling that has any.

    The order keeps the ticker $ON from the word "on".
    """
    name = target.removeprefix("$") or target
    spellings = [(f"${name}", True), (name, False), (name, True), (_LEGAL_FORM.sub("", name), True)]
    folded = _folded(text)
    for spelling, loosely in spellings:
        pattern = re.escape(_folded(spelling) if loosely else spelling)
        found = re.finditer(rf"(?<!\w){pattern}(?!\w)", folded if loosely else text)
        if spans := [match.span() for match in found if match[0]]:
            return spans
    return []


def _folded(text: str) -> str:
    """Without case and accents, character for character, so that offsets hold."""
    if text.isascii():
        return text.lower()
    plain = (unicodedata.normalize("NFD", character)[0].lower()[0] for character in text)
    return "".join(plain).replace("\u2019", "'")


def named_spans(text: str, parsed: Parse) -> list[Span]:
    """The cashtags, and the organisations that overlap neither those nor a placeholder."""
    tags = [match.span() for match in CASHTAG.finditer(text)]
    taken = [*tags, *(match.span() for match in re.finditer("<url>|<username>", text))]
    free = [
        (start, end)
        for start, end in parsed.organisations
        if not any(start < other_end and other_start < end for other_start, other_end in taken)
    ]
    return sorted([*tags, *free])


def find_targets(texts: Sequence[str]) -> list[list[str]]:
    """Each text's distinct organisations and cashtags, in order."""
    cleaned = [clean(text[:LONGEST_SEARCHED]) for text in texts]
    found = []
    for text, parsed in zip(cleaned, parse(cleaned), strict=True):
        names: dict[str, str] = {}
        for start, end in named_spans(text, parsed):
            name = re.sub("['\u2019]s$", "", text[start:end])
            names.setdefault(_folded(name).removeprefix("$"), name)
        found.append(list(names.values()))
    return found
