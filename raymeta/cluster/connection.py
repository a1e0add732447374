"""Join a Ray cluster, or start a private one that stays on this machine."""

import logging
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from unittest import mock

import ray
from ray._private import node, ray_constants, services, state, worker

from raymeta.cluster.placement import Node, Placement, place, this_machine
from raymeta.errors import RaymetaError, first_line
from raymeta.settings.recipe import Training

log = logging.getLogger(__name__)
_PRIVATE_RAY = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on any system, this means loopback only
    "RAY_USAGE_STATS_ENABLED": "0",
}
_UNLIMITED_NODES = 1000


def _address() -> str:
    return os.environ.get("RAY_ADDRESS") or "local"  # Ray sets this inside a job


def has_cluster() -> bool:
    return ray.is_initialized() or _address() != "local"


@contextmanager
def connected() -> Iterator[None]:
    """A Ray connection that the caller already has is used, and left open."""
    if ray.is_initialized():
        yield
        return
    # Ray prints a page about each lost worker, in colour and to standard output.
    with mock.patch.object(worker, "print_to_stdstream", lambda data, **_: log.debug("%s", data)):
        try:
            if _address() == "local":
                _start_private_ray()
            else:
                _join(_address())
            yield
        finally:
            ray.shutdown()


@contextmanager
def placed(settings: Training) -> Iterator[Placement]:
    """Connects. On one machine, what cannot fit is refused before Ray starts."""
    placement = None if has_cluster() else place(settings, this_machine(), fixed=True)
    with connected():
        yield placement or place(settings, possible_nodes(), fixed=False)


@contextmanager
def quiet(name: str) -> Iterator[None]:
    """Silence one of Ray's loggers, whose news raymeta gives in its own words."""
    logger = logging.getLogger(name)
    level = logger.level
    logger.setLevel(logging.CRITICAL)
    try:
        yield
    finally:
        logger.setLevel(level)


def this_node() -> dict[str, str]:
    """A label selector for the caller's node."""
    return {"ray.io/node-id": ray.get_runtime_context().get_node_id()}


def live_nodes() -> list[Node]:
    resources = [entry["Resources"] for entry in ray.nodes() if entry["Alive"]]
    return [Node(own.get("CPU", 0), own.get("GPU", 0)) for own in resources]


def possible_nodes() -> list[Node]:
    """What an autoscaler may launch, or else what is there."""
    config = state.state.get_cluster_config()
    launchable = [
        Node(group.resources.get("CPU", 0), group.resources.get("GPU", 0))
        for group in (config.node_group_configs if config else ())
        for _ in range(group.max_count if group.max_count >= 0 else _UNLIMITED_NODES)
    ]
    return max(live_nodes(), launchable, key=lambda nodes: sum(n.cpus + n.gpus for n in nodes))


def _start_private_ray() -> None:
    (machine,) = this_machine()
    # `timeout` signals a whole process group, and Ray must last until the work is saved.
    # Only on Linux do its processes end with this one without sharing its group.
    popen = services.ConsolePopen
    apart = partial(popen, process_group=0) if sys.platform == "linux" else popen
    # The API server is what asks the cloud metadata addresses, and Ray has no switch for it.
    with (
        mock.patch.dict(os.environ, _PRIVATE_RAY),
        mock.patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False),
        mock.patch.object(node.Node, "start_api_server"),
        # The autoscaler and log forwarding would only take time.
        mock.patch.object(node.Node, "start_monitor"),
        mock.patch.object(node.Node, "start_log_monitor"),
        mock.patch.object(services, "ConsolePopen", apart),
    ):
        ray.init(
            address="local",
            num_cpus=int(machine.cpus),
            num_gpus=int(machine.gpus),
            include_dashboard=False,
            log_to_driver=False,
            logging_level=logging.ERROR,
        )


def _join(address: str) -> None:
    try:
        ray.init(address=address, log_to_driver=False, logging_level=logging.ERROR)
    except Exception as error:  # connection, token and version errors share no base class
        raise RaymetaError(
            f"Cannot join the Ray cluster at RAY_ADDRESS={address}: {first_line(error)} "
            "Unset RAY_ADDRESS to run on this machine."
        ) from error
