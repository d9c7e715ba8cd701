"""Host arrays for operations on logits."""

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor


def beside(logits: Tensor, values: ArrayLike) -> Tensor:
    """The values on the device of the logits."""
    return torch.from_numpy(np.asarray(values)).to(logits.device, non_blocking=True)
