"""How many actors a run gets, and the threads, GPU share and memory of each."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import joblib
import torch
from ray._common.utils import get_system_memory
from ray._private.utils import get_num_cpus

from raymeta.errors import RaymetaError
from raymeta.settings.recipe import Training


class Node(NamedTuple):
    cpus: float
    gpus: float


@dataclass(frozen=True)
class Placement:
    workers: int
    most_workers: int  # once more nodes have joined
    cpus: float  # reserved from Ray; below 1 where workers outnumber this machine's cores
    gpus: float
    lasting: bool = False  # the actors outlive the run, for the next one in the same process

    @property
    def threads(self) -> int:
        return max(1, int(self.cpus))

    def room(self, nodes: Sequence[Node]) -> int:
        """How many such actors the nodes hold."""
        return sum(
            int(min(node.cpus / self.cpus, node.gpus / self.gpus if self.gpus else 1e9) + 1e-6)
            for node in nodes
        )


def this_machine() -> list[Node]:
    # Ray would also count Apple's GPU, and the cores that Slurm or taskset withholds.
    return [Node(joblib.cpu_count(), torch.cuda.device_count())]


def place(settings: Training, nodes: Sequence[Node], *, fixed: bool) -> Placement:
    """On `fixed` nodes, workers share cores if they must. Elsewhere the extra ones wait."""
    nodes = [node for node in nodes if node.cpus]
    if not nodes:
        raise RaymetaError("The Ray cluster has no node with CPUs. Add a worker node.")
    gpus = sum(node.gpus for node in nodes)
    each = _gpus_each(settings, gpus)
    nodes = [node for node in nodes if node.gpus or not each]
    capacity = int(gpus * int(1 / each) if each else sum(node.cpus for node in nodes))
    most = settings.outer.tasks_per_step  # more would have nothing to do
    if settings.workers == "auto":
        workers = min(max(1, capacity), most)
    else:
        workers = most = min(settings.workers, most)
    if each and workers > capacity:
        sharing = settings.transport != "collective"
        raise RaymetaError(
            f"{workers} workers with {each:g} GPU each do not fit on {gpus:g} GPUs. Lower "
            f"workers{', or share the cards with a smaller gpus_per_worker' * sharing}."
        )
    per_node = max(-(-workers // len(nodes)), 1)
    if each:  # nodes may differ in their number of cards
        per_node = max(per_node, min(workers, int(max(node.gpus for node in nodes) / each)))
    share = min(node.cpus for node in nodes) / per_node
    cpus = int(share) or (int(share * 1000) / 1000 if fixed or each else 1)
    return Placement(workers, most, cpus, each)


def _gpus_each(settings: Training, gpus: float) -> float:
    each, collective = settings.gpus_per_worker, settings.transport == "collective"
    if each == "auto":  # a whole card, or an even part of one where workers outnumber them
        if settings.workers == "auto" or not gpus or collective:
            return min(1.0, gpus)
        return int(1000 / -(-min(settings.workers, settings.outer.tasks_per_step) // gpus)) / 1000
    if each > gpus:
        raise RaymetaError(
            f"gpus_per_worker is {each:g}, but there is no CUDA GPU. Set it to auto or 0."
        )
    if collective and 0 < each < 1:
        raise RaymetaError(
            f"gpus_per_worker is {each:g}, but NCCL needs a whole GPU for each worker. Set it to "
            "1, or transport to object_store."
        )
    return each


def graph_budget_bytes(placement: Placement) -> int:
    """What one actor on this node may spend on an episode's graphs."""
    if placement.gpus:
        return int(0.6 * placement.gpus * torch.cuda.get_device_properties(0).total_memory)
    return int(0.4 * get_system_memory() * min(1, placement.cpus / get_num_cpus()))
