"""Errors that a user can act on. The command line prints these without a traceback."""

from collections.abc import Iterable
from difflib import get_close_matches
from itertools import islice


class RaymetaError(Exception):
    """The message names the cause and the remedy."""


class DivergedError(RaymetaError):
    """Training keeps producing losses or gradients that are not finite."""


class Interrupted(KeyboardInterrupt):
    """A signal stopped the work, after what could be saved was saved."""

    def __init__(self, signal_number: int, message: str = "Stopped.") -> None:
        super().__init__(message)
        self.signal_number = signal_number


def listing(values: Iterable[object], most: int = 12) -> str:
    """Quote a few values for a message, however many or long they are."""
    shown = [repr(str(value)[:60]) for value in islice(values, most + 1)]
    return ", ".join(shown[:most]) + (", ..." if len(shown) > most else "")


def suggestion(wrong: str, choices: Iterable[str]) -> str:
    """A sentence with the nearest choice, or with the choices when none is near."""
    options = list(choices)
    nearest = get_close_matches(wrong, options, n=1)
    return f"Did you mean {nearest[0]!r}?" if nearest else f"Choose from {listing(options, 24)}."


def first_line(error: BaseException) -> str:
    return next(iter(str(error).strip().splitlines()), type(error).__name__)
