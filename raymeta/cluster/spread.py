"""Run independent pieces of work on a cluster's workers."""

from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache
from typing import Any

import ray
import torch
from ray.exceptions import RayError, RayTaskError

from raymeta.cluster.connection import placed
from raymeta.cluster.signals import deferred_signals
from raymeta.errors import RaymetaError, first_line
from raymeta.meta.devices import keep_freed_memory
from raymeta.settings.recipe import Training


@lru_cache(maxsize=1)
def _fetched(reference: Any) -> Any:
    return ray.get(reference)


def spread[Shared, Piece, Result](
    work: Callable[[Shared, Piece], Result],
    shared: Shared,
    pieces: Sequence[Piece],
    workers: int | None,
) -> Iterator[Result]:
    """Results as they come. Ray runs a piece again if its worker or node is lost.

    A worker keeps its copy of `shared` from one piece to the next.
    """
    wanted = {"workers": workers or "auto", "outer": {"tasks_per_step": len(pieces)}}
    with placed(Training.checked(wanted, "Options")) as placement, deferred_signals() as check:

        @ray.remote(num_cpus=placement.cpus, num_gpus=placement.gpus)
        def run(common: Any, piece: Any) -> Any:
            torch.set_num_threads(placement.threads)
            keep_freed_memory()
            return work(_fetched(*common), piece)

        # In a list, so that Ray does not unpickle it for every piece.
        common, waiting = [ray.put(shared)], list(reversed(pieces))
        running: list[Any] = []
        try:
            while waiting or running:
                while waiting and len(running) < placement.most_workers:
                    running.append(run.remote(common, waiting.pop()))
                check()
                finished, running = ray.wait(running, timeout=0.1)
                yield from ray.get(finished)
        except RayTaskError as error:
            raise (error.cause if isinstance(error.cause, RaymetaError) else error) from None
        except RayError as error:
            raise RaymetaError(
                f"Workers keep being lost: {first_line(error)} Lower --workers, and --resume."
            ) from error
        finally:
            for reference in running:
                ray.cancel(reference, force=True)
