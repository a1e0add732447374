"""Join a Ray cluster, or start a private one that stays on this machine."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from unittest import mock

import ray
import torch
from ray._private import ray_constants
from ray._private.node import Node

from raymeta.cluster.placement import Placement, local_placement, place
from raymeta.errors import RaymetaError, first_line
from raymeta.settings.recipe import Training

_PRIVATE_RAY = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on any system, this means loopback only
    "RAY_USAGE_STATS_ENABLED": "0",
}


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
