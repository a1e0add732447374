"""Data-parallel fine-tuning with Ray Train, on the same loop as a local `adapt`."""

import logging
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from tempfile import TemporaryDirectory
from typing import Any

import ray
import torch
from ray.train import FailureConfig, RunConfig, ScalingConfig
from ray.train.torch import TorchConfig, TorchTrainer, get_device
from ray.train.torch.config import _TorchBackend
from ray.util.queue import Empty, Queue

from raymeta.batches import TextBatch
from raymeta.cluster import rendezvous
from raymeta.cluster.connection import placed, possible_nodes, quiet, this_node
from raymeta.cluster.signals import deferred_signals
from raymeta.cluster.worker import as_arrays, borrowed
from raymeta.errors import RaymetaError
from raymeta.meta.devices import keep_freed_memory
from raymeta.meta.finetune import Finetuning, finetune
from raymeta.models.text import TextModel
from raymeta.settings.recipe import Training

log = logging.getLogger(__name__)
_RESTARTS = 2


class _OwnAddressBackend(_TorchBackend):
    """Ray's own set-up has torch listen on every interface."""

    def on_start(self, worker_group: Any, backend_config: Any) -> None:
        meeting, size = worker_group.execute_single(0, rendezvous.host_meeting), len(worker_group)
        on_gpu = backend_config.backend == "nccl"
        join = (rendezvous.join_group, meeting)
        ray.get([worker_group.execute_single_async(n, *join, n, size, on_gpu) for n in range(size)])


class _OwnAddressConfig(TorchConfig):
    @property
    def backend_cls(self) -> type[_TorchBackend]:
        return _OwnAddressBackend


def finetune_in_parallel(
    model: TextModel,
    rows: TextBatch,
    settings: Finetuning,
    seed: int,
    on_step: Callable[[int, float], None],
    workers: int,
) -> None:
    """Each worker takes its part of every batch. Leaves `model` with the trained weights."""
    wanted = {"workers": workers, "outer": {"tasks_per_step": settings.batch_size}}
    with (
        placed(Training.checked(wanted | {"transport": "collective"}, "Options")) as placement,
        TemporaryDirectory(prefix="raymeta-") as scratch,
        deferred_signals() as stop_if_asked,
        quiet("ray.train"),
    ):
        if (room := placement.room(possible_nodes())) < placement.workers:
            raise RaymetaError(f"The cluster has room for {room} workers. Lower --workers.")
        log.info("Workers: %d, with %d thread(s) each.", placement.workers, placement.threads)
        steps = Queue(actor_options={"num_cpus": 0, "label_selector": this_node()})
        device, inputs = model.encoder.device, ray.put((model.cpu(), rows))

        def work() -> Any:
            torch.set_num_threads(placement.threads)
            keep_freed_memory()
            own, all_rows = ray.get(inputs)
            first = torch.distributed.get_rank() == 0
            report = (lambda *step: steps.put(step)) if first else (lambda *_: None)
            try:
                finetune(own.to(get_device()), all_rows, settings, seed, report, parallel=True)
            except RaymetaError as error:  # every worker meets it, and a restart would too
                return error
            return as_arrays(own.state_dict()) if first else None

        resources = {"CPU": placement.cpus} | ({"GPU": 1} if placement.gpus else {})
        trainer = TorchTrainer(
            work,
            torch_config=_OwnAddressConfig(),
            scaling_config=ScalingConfig(
                num_workers=placement.workers,
                use_gpu=bool(placement.gpus),
                resources_per_worker=resources,
            ),
            run_config=RunConfig(storage_path=scratch, failure_config=FailureConfig(_RESTARTS)),
        )
        # On the main thread, Ray Train would answer Ctrl-C with exit status 0.
        result = _in_background(trainer.fit)
        try:
            while not (result.done() and steps.empty()):
                stop_if_asked()
                with suppress(Empty):
                    on_step(*steps.get(timeout=0.2))
        finally:
            steps.shutdown(force=True)  # which also ends workers that are still at it
        if error := result.exception():
            last_line = str(error).strip().splitlines()[-1]
            raise RaymetaError(f"Fine-tuning failed {_RESTARTS + 1} times: {last_line}") from error
        weights = result.result().return_value
        if isinstance(weights, RaymetaError):
            raise weights
        model.load_state_dict({name: borrowed(values) for name, values in weights.items()})
        model.to(device).eval()


def _in_background(work: Callable[[], Any]) -> Future[Any]:
    """On a daemon thread, which an executor's are not, so that an interrupted command can exit."""
    future: Future[Any] = Future()

    def run() -> None:
        try:
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future
