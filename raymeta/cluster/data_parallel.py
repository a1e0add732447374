"""Data-parallel fine-tuning with Ray Train, on the same loop as a local `adapt`."""

import logging
from collections.abc import Callable
from contextlib import suppress
from tempfile import TemporaryDirectory
from typing import Any

import ray
import torch
from ray.exceptions import RayError
from ray.train import FailureConfig, RunConfig, ScalingConfig, TrainingFailedError
from ray.train.torch import get_device
from ray.util.queue import Empty, Queue

from raymeta.batches import TextBatch
from raymeta.cluster.connection import placed, possible_nodes, quiet, this_node
from raymeta.cluster.signals import deferred_signals
from raymeta.cluster.trainer import OwnAddressConfig, StoppableTrainer
from raymeta.cluster.worker import as_arrays, borrowed
from raymeta.errors import RaymetaError
from raymeta.meta.devices import keep_freed_memory
from raymeta.meta.finetune import Finetuning, finetune
from raymeta.models.text import TextModel
from raymeta.settings.recipe import Training

log = logging.getLogger(__name__)
_RESTARTS = 2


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
    # An abort waits for workers that are starting. A kill frees their CPUs only on disconnecting.
    stop = (lambda controller: controller.abort.remote()) if ray.is_initialized() else ray.kill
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
        trainer = StoppableTrainer(
            work,
            torch_config=OwnAddressConfig(),
            scaling_config=ScalingConfig(
                num_workers=placement.workers,
                use_gpu=bool(placement.gpus),
                resources_per_worker=resources,
            ),
            run_config=RunConfig(storage_path=scratch, failure_config=FailureConfig(_RESTARTS)),
        )

        def pass_on_a_step() -> bool:
            stop_if_asked()
            with suppress(Empty):
                on_step(*steps.get(timeout=0.2))
                return True
            return False

        try:
            weights = trainer.fit_watched(pass_on_a_step, stop).return_value
        except (TrainingFailedError, RayError) as error:
            last_line = str(error).strip().splitlines()[-1]
            raise RaymetaError(f"Fine-tuning failed {_RESTARTS + 1} times: {last_line}") from error
        finally:
            steps.shutdown(force=True)
        if isinstance(weights, RaymetaError):
            raise weights
        model.load_state_dict({name: borrowed(values) for name, values in weights.items()})
        model.to(device).eval()
