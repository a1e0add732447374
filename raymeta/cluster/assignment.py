"""Which actor runs which episode. Timing plays no part, so sums repeat bit for bit."""

from collections.abc import Sequence

from raymeta.meta.episodes import Episode


def assign(episodes: Sequence[Episode], workers: int) -> list[list[Episode]]:
    """Longest first, each to the least loaded actor; its task's home actor wins near-ties."""
    shares: list[list[Episode]] = [[] for _ in range(workers)]
    loads = [0.0] * workers
    for episode in sorted(episodes, key=lambda episode: -episode.cost):
        home, lightest = episode.task % workers, loads.index(min(loads))
        chosen = home if loads[home] - loads[lightest] <= 0.1 * episode.cost else lightest
        shares[chosen].append(episode)
        loads[chosen] += episode.cost
    return shares
