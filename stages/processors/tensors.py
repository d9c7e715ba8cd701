"""Host arrays for operations on logits."""

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor


def to_device_of(logits: Tensor, values: ArrayLike) -> Tensor:
    host = torch.from_numpy(np.asarray(values))
    # A copy from pageable memory may wait for the stream. Torch keeps a pinned block until it has been read.
    return (host.pin_memory() if logits.is_cuda else host).to(logits.device, non_blocking=True)


def keep_only(rows: NDArray[np.int64], tokens: NDArray[np.int64], logits: Tensor, *, out: Tensor) -> None:
    """Fills `out`, which may be `logits` itself, with these logits, and masks all others."""
    indices = to_device_of(logits, rows * logits.shape[1] + tokens)
    kept = logits.take(indices)
    out.fill_(-torch.inf).put_(indices, kept.float())
