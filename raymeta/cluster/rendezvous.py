"""Form a `torch.distributed` group that listens on the node's Ray address and no other."""

import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta

import psutil
import ray
import torch.distributed as dist

_TIMEOUT = timedelta(minutes=5)
Meeting = tuple[str, int]
_hosted: dict[Meeting, dist.TCPStore] = {}


class GroupBroken(Exception):
    """A peer left, or never came."""


@contextmanager
def talking_to_peers() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:  # gloo raises nothing more specific
        raise GroupBroken(str(error)) from error


def host_meeting() -> Meeting:
    """On rank 0. Left to itself, torch's store would listen on every interface."""
    host = ray.util.get_node_ip_address()
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    listener = socket.create_server((host, 0), family=family)
    meeting = host, listener.getsockname()[1]
    _hosted.clear()
    _hosted[meeting] = dist.TCPStore(
        *meeting,
        is_master=True,
        timeout=_TIMEOUT,
        wait_for_workers=False,
        master_listen_fd=listener.detach(),
    )
    return meeting


def join_group(meeting: Meeting, rank: int, size: int, on_gpu: bool) -> None:
    own = ray.util.get_node_ip_address()
    for interface, addresses in psutil.net_if_addrs().items():
        if any(address.address == own for address in addresses):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
            os.environ.setdefault("NCCL_SOCKET_IFNAME", f"={interface}")
    with talking_to_peers():
        if dist.is_initialized():
            dist.destroy_process_group()
        store = _hosted[meeting] if rank == 0 else dist.TCPStore(*meeting, timeout=_TIMEOUT)
        backend = "nccl" if on_gpu else "gloo"
        dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=_TIMEOUT)
