"""Tokenise `[CLS] sentence [SEP] target`, and mark each piece with its word, role and parent.

The tokenizer's pieces, the parser's words and the target's mentions meet by character offsets.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from raymeta.batches import PARENT, ROLE, WORD, Role, Tokens
from raymeta.data.cells import CHUNK_ROWS
from raymeta.data.mentions import clean, locate, named_spans
from raymeta.data.parsing import Parse, Span, parse
from raymeta.data.tokens import MOST_CHARS_A_TOKEN, Texts, encode
from raymeta.errors import RaymetaError

_SLACK = 2  # a cut text may tokenise into a piece more at each end


class Aligned(NamedTuple):
    tokens: Tokens
    cut: np.ndarray
    words: list[list[str]]  # for each row, the words that have pieces


def align(
    tokenizer: Any,
    texts: Texts,
    targets: Texts,
    max_length: int,
    others: Sequence[Sequence[str]] | None = None,
) -> Aligned:
    """`others` names a row's other targets, beyond those that the parser finds."""
    if not tokenizer.is_fast:
        raise RaymetaError("This encoder's tokenizer gives no character offsets. Choose another.")
    chunks, cut, words = [], [], []
    for first in range(0, len(texts), CHUNK_ROWS):
        part = slice(first, first + CHUNK_ROWS)
        sentences, names, was_cut = _fitted(tokenizer, texts[part], targets[part], max_length)
        encoded = encode(tokenizer, [sentences, names], max_length, return_offsets_mapping=True)
        marks = []
        for row, (sentence, parsed) in enumerate(zip(sentences, parse(sentences), strict=True)):
            rivals = named_spans(sentence, parsed)
            for other in others[first + row] if others else ():
                rivals += locate(sentence, clean(other))
            spans = np.array(encoded["offset_mapping"][row]).reshape(-1, 2)
            spans[[side != 0 for side in encoded.sequence_ids(row)]] = 0
            own, kept = _marks(sentence, spans, parsed, locate(sentence, names[row]), rivals)
            marks.append(own)
            words.append([sentence[parsed.starts[word] : parsed.ends[word]] for word in kept])
        chunks.append(Tokens.of(encoded, np.concatenate(marks)))
        cut += was_cut
    return Aligned(Tokens.joined(chunks), np.array(cut), words)


def _fitted(
    tokenizer: Any, texts: Texts, targets: Texts, max_length: int
) -> tuple[list[str], list[str], list[bool]]:
    """Sentences that mention their targets within the limit, those targets, and which were cut."""

    def pieces(strings: list[str]) -> list[list[Span]]:
        options = {"add_special_tokens": False, "return_offsets_mapping": True}
        return encode(tokenizer, [strings], None, **options)["offset_mapping"]

    reach, longest = MOST_CHARS_A_TOKEN * max_length, max(1, max_length // 4 - 1)
    names = [clean(target[:reach]) for target in targets]
    name_pieces = pieces(names)
    sentences, mentions = [], []
    for row, text in enumerate(map(clean, texts)):
        if len(name_pieces[row]) > longest:
            names[row] = names[row][: name_pieces[row][longest - 1][1]]
        if not (spans := locate(text, names[row])):
            text, spans = f"{names[row]} {text}", [(0, len(names[row]))]
        skipped = max(0, spans[0][0] - reach)
        sentences.append(text[skipped : spans[0][1] + reach])
        mentions.append((spans[0][0] - skipped, spans[0][1] - skipped))
    cut = []
    for row, spans in enumerate(pieces(sentences)):
        room = max_length - tokenizer.num_special_tokens_to_add(pair=True)
        room -= min(longest, len(name_pieces[row]))
        cut.append(len(spans) > room)
        if cut[-1]:  # keep the pieces around the first mention
            room = max(1, room - _SLACK)
            middle = int(
                np.searchsorted([end for _, end in spans], sum(mentions[row]) // 2, "right")
            )
            start = min(max(0, middle - room // 2), len(spans) - room)
            window = (spans[start][0], spans[start + room - 1][1])
            sentences[row] = _whole_words(sentences[row], window, mentions[row])
    return sentences, names, cut


def _whole_words(text: str, window: Span, mention: Span) -> str:
    """A part of a word might pass for the target."""
    start, end = window
    if start and (space := text.find(" ", start - 1, mention[0])) >= 0:
        start = space
    if end < len(text) and (space := text.rfind(" ", mention[1], end + 1)) >= 0:
        end = space
    return text[start:end].strip()


def _marks(
    sentence: str, spans: np.ndarray, parsed: Parse, mentions: list[Span], rivals: list[Span]
) -> tuple[np.ndarray, np.ndarray]:
    """A row of marks for each piece, and the words that have a piece."""
    marks = np.full((len(spans), 3), -1, np.int32)
    marks[:, ROLE] = Role.OUTSIDE
    pieces = np.flatnonzero([bool(sentence[start:end].strip()) for start, end in spans.tolist()])
    starts, ends = spans[pieces].T
    # A piece belongs to the word of its first character, leaving aside a space before it.
    kept, first, owners = np.unique(
        np.searchsorted(parsed.ends, starts, "right"), return_index=True, return_inverse=True
    )
    marks[pieces, WORD] = pieces[first][owners]

    def touched(by: list[Span]) -> np.ndarray:
        hit = np.zeros(len(pieces), bool)
        for start, end in by:
            hit |= (starts < end) & (start < ends)
        return hit

    # The parser may draw the target's own name wider than the user does.
    rivals = [
        (a, b) for a, b in rivals if not any(a < end and start < b for start, end in mentions)
    ]
    marks[pieces, ROLE] = Role.CONTEXT
    for role, by in ((Role.OTHER_TARGET, rivals), (Role.TARGET, mentions)):
        marks[pieces[np.isin(owners, owners[touched(by)])], ROLE] = role

    first_piece = dict(zip(kept.tolist(), pieces[first].tolist(), strict=True))
    parents = parsed.parents.tolist()
    for word, piece in first_piece.items():
        parent = parents[word]
        while parent not in first_piece and parent != parents[parent]:  # past words with no piece
            parent = parents[parent]
        if parent != word:
            marks[piece, PARENT] = first_piece.get(parent, -1)
    return marks, kept
