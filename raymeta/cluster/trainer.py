"""Ray Train, made to listen on one address and to stop when it is asked."""

import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import ray
from ray.train.torch import TorchConfig, TorchTrainer
from ray.train.torch.config import _TorchBackend
from ray.train.v2._internal.callbacks.placement_group_callback import PlacementGroupCleanerCallback

from raymeta.cluster import rendezvous


class _OwnAddressBackend(_TorchBackend):
    """Ray's own set-up has torch listen on every interface."""

    def on_start(self, worker_group: Any, backend_config: Any) -> None:
        meeting, size = worker_group.execute_single(0, rendezvous.host_meeting), len(worker_group)
        on_gpu = backend_config.backend == "nccl"
        join = (rendezvous.join_group, meeting)
        ray.get([worker_group.execute_single_async(n, *join, n, size, on_gpu) for n in range(size)])


class OwnAddressConfig(TorchConfig):
    @property
    def backend_cls(self) -> type[_TorchBackend]:
        return _OwnAddressBackend


class StoppableTrainer(TorchTrainer):
    _controller: Any = None

    def _register_sigint_handler(self, controller: Any) -> None:
        """Ray's own handler would answer Ctrl-C with exit status 0."""
        self._controller = controller

    def _create_default_callbacks(self) -> list[Any]:
        """The cleaner outlives the job, and holds up its end by 12 s if Ray has no API server."""
        callbacks = super()._create_default_callbacks()  # type: ignore[misc]
        return [own for own in callbacks if not isinstance(own, PlacementGroupCleanerCallback)]

    def fit_watched(self, watch: Callable[[], bool], stop: Callable[[Any], object]) -> Any:
        """Repeats `watch`, past the end for as long as it finds something.

        If it raises, `stop` is given Ray Train's controller, and the error is raised here.
        """
        ended = threading.Event()

        def keep_watching() -> None:
            try:
                while not ended.is_set():
                    watch()
                while watch():
                    pass
            except BaseException:
                while not ended.wait(0.1):
                    if self._controller is not None:
                        stop(self._controller)
                        break
                raise

        # The thread is joined: one still in a Ray call at `ray.shutdown` can crash the process.
        with ThreadPoolExecutor(1) as executor:
            watching = executor.submit(keep_watching)
            try:
                return self.fit()
            finally:
                ended.set()
                executor.shutdown()
                self._controller = None  # or it would live as long as an error's traceback
                watching.result()
