"""Arrays onto a model's device, in sizes that recur."""

import numpy as np
import torch


def on_device(values: np.ndarray, device: torch.device) -> torch.Tensor:
    """A copy. An ordinary one would first wait for all the work that a GPU has queued."""
    return torch.tensor(values).to(device, non_blocking=True)


def rounded_up(size: int, sizes_an_octave: int) -> int:
    """Kernels are compiled, and episodes recorded, for each shape."""
    grain = max(1, 2 ** (size.bit_length() - 1) // sizes_an_octave)
    return -(-size // grain) * grain
