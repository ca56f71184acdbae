"""Converting float32 to bfloat16 without waking torch's thread pool."""

import numpy as np
import torch
from torch import Tensor


def truncate_to_bfloat16(values: Tensor) -> Tensor:
    """Copy the upper half of each float32 into a bfloat16 tensor. This is exact only for already rounded values."""
    # Background threads call this. torch would give each its own OpenMP team, and with several teams OpenMP stops
    # spinning, which slows the thread that is computing.
    return torch.from_numpy(values.numpy().view(np.int16)[..., 1::2].copy()).view(torch.bfloat16)
