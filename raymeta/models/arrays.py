"""Arrays onto a model's device."""

import numpy as np
import torch


def on_device(values: np.ndarray, device: torch.device) -> torch.Tensor:
    """A copy. An ordinary one would first wait for all the work that a GPU has queued."""
    return torch.tensor(values).to(device, non_blocking=True)
