"""Join a Ray cluster or start a private one, and decide what each actor gets."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from unittest import mock

import ray
import torch
from ray._common.utils import get_system_memory
from ray._private import ray_constants
from ray._private.node import Node
from ray._private.utils import get_num_cpus

from raymeta.errors import RaymetaError, first_line
from raymeta.settings.recipe import Training

_PRIVATE_RAY = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on any system, this means loopback only
    "RAY_USAGE_STATS_ENABLED": "0",
}


@dataclass(frozen=True)
class Placement:
    workers: int
    threads: int
    cpus: float  # reserved from Ray; below `threads` when workers outnumber cores
    gpus: float
    workers_per_node: int


def place(settings: Training, node_cpus: list[float], gpus: float) -> Placement:
    each = settings.gpus_per_worker
    each = min(1.0, gpus) if each == "auto" else each
    if each > gpus:
        raise RaymetaError(
            f"gpus_per_worker is {each:g}, but there is no CUDA GPU. Set it to auto or 0."
        )
    cores = sum(node_cpus)
    capacity = int(gpus * int(1 / each) if each else cores)
    wanted = max(1, capacity) if settings.workers == "auto" else settings.workers
    workers = min(wanted, settings.outer.tasks_per_step)  # more would have nothing to do
    if each and workers > capacity:
        raise RaymetaError(
            f"{workers} workers with {each:g} GPU each do not fit on {gpus:g} GPUs. "
            "Lower workers, or share the cards with a smaller gpus_per_worker."
        )
    per_node = -(-workers // len(node_cpus))
    share = min(node_cpus) / per_node
    cpus = int(share) or int(share * 1000) / 1000
    return Placement(workers, max(1, int(share)), cpus, each, per_node)


def local_placement(settings: Training) -> Placement:
    # torch counts only CUDA cards; Ray would also count Apple's GPU.
    return place(settings, [get_num_cpus()], torch.cuda.device_count())


def graph_budget_bytes(placement: Placement) -> int:
    """What one actor on this node may spend on an episode's graphs."""
    if placement.gpus:
        return int(0.6 * placement.gpus * torch.cuda.get_device_properties(0).total_memory)
    return int(0.4 * get_system_memory() / placement.workers_per_node)


@contextmanager
def connected(settings: Training) -> Iterator[Placement]:
    """A Ray connection that the caller already has is used, and left open."""
    if ray.is_initialized():
        yield _cluster_placement(settings)
        return
    address = os.environ.get("RAY_ADDRESS") or "local"  # Ray sets this inside a job
    try:
        if address == "local":
            placement = local_placement(settings)
            _start_private_ray()
        else:
            _join(address)
            placement = _cluster_placement(settings)
        yield placement
    finally:
        ray.shutdown()


def _start_private_ray() -> None:
    # The API server is what asks the cloud metadata addresses, and Ray has no switch for it.
    with (
        mock.patch.dict(os.environ, _PRIVATE_RAY),
        mock.patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False),
        mock.patch.object(Node, "start_api_server"),
    ):
        ray.init(
            address="local",
            num_gpus=torch.cuda.device_count(),
            include_dashboard=False,
            log_to_driver=False,
            logging_level=logging.ERROR,
        )


def _join(address: str) -> None:
    try:
        ray.init(address=address, logging_level=logging.ERROR)
    except Exception as error:  # connection, token and version errors share no base class
        raise RaymetaError(
            f"Cannot join the Ray cluster at RAY_ADDRESS={address}: {first_line(error)} "
            "Unset RAY_ADDRESS to run on this machine."
        ) from error


def _cluster_placement(settings: Training) -> Placement:
    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    with_cpus = [node for node in nodes if node.get("CPU")]
    if not with_cpus:
        raise RaymetaError("The Ray cluster has no node with CPUs. Add a worker node.")
    with_gpus = [node for node in with_cpus if node.get("GPU") and settings.gpus_per_worker != 0]
    gpus = sum(node["GPU"] for node in with_gpus)
    return place(settings, [node["CPU"] for node in with_gpus or with_cpus], gpus)
