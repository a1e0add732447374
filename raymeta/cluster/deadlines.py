"""How long an actor may take over a call before it counts as frozen."""

from typing import Literal

_FEWEST_SECONDS = 30
_UNTIMED_SECONDS = 300  # for each episode, until a call of that kind has been timed
_MARGIN = 10


class Deadlines:
    def __init__(self, setting: float | Literal["auto"]) -> None:
        self.setting = setting
        self.slowest: dict[str, float] = {}  # seconds for a unit of cost, by kind

    def note(self, kind: str, cost: float, seconds: float) -> None:
        self.slowest[kind] = max(self.slowest.get(kind, 0), seconds / (cost or 1))

    def seconds(self, kind: str, cost: float, episodes: int, misses: int) -> float:
        """Each miss gives the next try longer, in case the work was only slow."""
        if self.setting != "auto":
            allowed = self.setting
        elif kind in self.slowest:
            allowed = max(_FEWEST_SECONDS, _MARGIN * self.slowest[kind] * (cost or 1))
        else:
            allowed = _UNTIMED_SECONDS * max(1, episodes)
        return allowed * 4**misses
