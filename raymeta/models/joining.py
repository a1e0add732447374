"""Training sentences with two companies that fare differently, which corpora have few of."""

from dataclasses import replace

import numpy as np

from raymeta.batches import PARENT, ROLE, WORD, Role, TextBatch, Tokens

_SHARE = 0.15  # more gains little on such sentences, and costs the others


def with_rivals(batch: TextBatch, longest_row: int, rng: np.random.Generator) -> TextBatch:
    """Some rows get a sentence about another target, of the other sign or class, next to theirs."""
    rows = [batch.tokens.take(np.array([row])) for row in range(len(batch))]
    sides = batch.targets if batch.head.labels else batch.targets > batch.head.mean
    names = [own.ids[_marks(own)[:, ROLE] == Role.TARGET].tolist() for own in rows]
    lengths, varied = batch.tokens.lengths, list(rows)
    for row in np.flatnonzero(rng.random(len(rows)) < _SHARE):
        fitting = (sides != sides[row]) & (lengths + lengths[row] <= longest_row)
        if rivals := [own for own in np.flatnonzero(fitting) if names[own] != names[row]]:
            varied[row] = _joined(rows[row], rows[rng.choice(rivals)], before=rng.random() < 0.5)
    return replace(batch, tokens=Tokens.joined(varied))


def _joined(own: Tokens, rival: Tokens, before: bool) -> Tokens:
    taken, sentence = _sentence(rival), _sentence(own)
    place = sentence.start if before else sentence.stop
    ids, added, marks = rival.ids[taken], _marks(rival)[taken].copy(), _marks(own).copy()
    added[added[:, ROLE] == Role.TARGET, ROLE] = Role.OTHER_TARGET
    for column in (WORD, PARENT):
        added[added[:, column] >= 0, column] += place - taken.start
        marks[marks[:, column] >= place, column] += len(ids)
    return Tokens(
        np.insert(own.ids, place, ids),
        np.insert(own.segments, place, rival.segments[taken]),
        np.array([0, len(own.ids) + len(ids)]),
        np.insert(marks, place, added, axis=0),
    )


def _sentence(row: Tokens) -> slice:
    inside = np.flatnonzero(_marks(row)[:, ROLE] != Role.OUTSIDE)
    return slice(inside[0], inside[-1] + 1) if len(inside) else slice(1, 1)


def _marks(row: Tokens) -> np.ndarray:
    assert row.marks is not None
    return row.marks
