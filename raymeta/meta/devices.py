"""Precision, memory and random state of the device that a model runs on."""

import ctypes
import platform
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Literal

import torch

Precision = Literal["auto", "float32", "bf16"]
Seed = int | torch.Generator  # a CUDA graph takes a generator, and seeds it before each replay


def default_device() -> torch.device:
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def autocast(device: torch.device, precision: Precision) -> AbstractContextManager[object]:
    """bf16 products where wanted. Weights stay float32: bf16 would round a small step away."""
    native = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    enabled = native if precision == "auto" else precision == "bf16"
    kind = "cuda" if device.type == "cuda" else "cpu"
    return torch.autocast(kind, torch.bfloat16, enabled=enabled, cache_enabled=False)


@contextmanager
def seeded(device: torch.device, seed: Seed) -> Iterator[None]:
    """Draw from `seed`, then put the caller's random state back."""
    if isinstance(seed, torch.Generator):
        default = torch.cuda.default_generators[device.index]
        callers = default.graphsafe_get_state()
        default.graphsafe_set_state(seed)
        try:
            yield
        finally:
            default.graphsafe_set_state(callers)
        return
    on_gpu = device.type == "cuda"
    with torch.random.fork_rng(devices=[device] if on_gpu else []):
        torch.default_generator.manual_seed(seed)
        if on_gpu:
            torch.cuda.manual_seed(seed)
        yield


def keep_freed_memory(*, frugal: bool = False) -> None:
    """Stop glibc from returning each large tensor to the system, only to fault it in again.

    If `frugal`, it keeps only small ones: slower, but with no gaps between the large ones.
    """
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold = -1, -3
        libc = ctypes.CDLL(None)
        libc.mallopt(trim_threshold, 2**31 - 1)
        libc.mallopt(mmap_threshold, 2**20 if frugal else 2**30)


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or (
        isinstance(error, RuntimeError) and "can't allocate memory" in str(error)
    )
