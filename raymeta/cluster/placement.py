"""How many actors a run gets, and the threads, GPU share and memory of each."""

from dataclasses import dataclass

import torch
from ray._common.utils import get_system_memory
from ray._private.utils import get_num_cpus

from raymeta.errors import RaymetaError
from raymeta.settings.recipe import Training


@dataclass(frozen=True)
class Placement:
    workers: int
    threads: int
    cpus: float  # reserved from Ray; below `threads` when workers outnumber cores
    gpus: float
    workers_per_node: int


def place(settings: Training, node_cpus: list[float], gpus: float) -> Placement:
    each = settings.gpus_per_worker
    if each == "auto":  # a whole card, or an even part of one where workers outnumber them
        sharing = 1 if settings.workers == "auto" or not gpus else -(-settings.workers // gpus)
        each = int(1000 * min(1.0, gpus) / sharing) / 1000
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
