"""Masks logits by arrays from the host, without waiting for the device."""

from itertools import pairwise

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from .interface import Allowed


def to_device_of(logits: Tensor, values: ArrayLike) -> Tensor:
    host = torch.from_numpy(np.asarray(values))
    # A copy from pageable memory may wait for the stream. Torch keeps a pinned block until it has been read.
    return (host.pin_memory() if logits.is_cuda else host).to(logits.device, non_blocking=True)


def keep_only(allowed: Allowed, logits: Tensor, *, out: Tensor) -> None:
    """Fills `out`, which may be `logits` itself, with the allowed logits, and masks all others."""
    rows, tokens = allowed
    indices = to_device_of(logits, rows * logits.shape[1] + tokens)
    kept = logits.take(indices)
    out.fill_(-torch.inf).put_(indices, kept.float())


class ProcessedLogits:
    """Holds a step's logits as processors leave them. Only the compute thread uses it.

    It remembers which few logits of a row are not masked, so that the others need not be masked again.
    """

    def __init__(self, buffer: Tensor) -> None:
        self.buffer = buffer  # Callers only read this, and write through `writable`.
        # Each row has the flat indices of its unmasked logits, or None if they are not known.
        self._unmasked: list[NDArray[np.int64] | None] = [None] * len(buffer)

    def writable(self, rows: slice) -> Tensor:
        self._unmasked[rows] = [None] * (rows.stop - rows.start)
        return self.buffer[rows]

    def keep_only(self, rows: slice, allowed: Allowed, logits: Tensor) -> None:
        """Copies the allowed logits into `rows` and masks the rest. Row 0 of `allowed` is `rows.start`."""
        if not (logits.is_cpu and logits.dtype == torch.float32):
            keep_only(allowed, logits[rows], out=self.writable(rows))
            return
        # A forward empties the CPU's caches, and numpy then has much less code to fetch than torch.
        target = self.buffer.numpy()
        for row, unmasked in enumerate(self._unmasked[rows], rows.start):
            if unmasked is None:
                target[row] = -np.inf
            else:
                target.put(unmasked, -np.inf)
        allowed_rows, tokens = allowed
        indices = (allowed_rows + rows.start) * target.shape[1] + tokens
        row_edges = allowed_rows.searchsorted(np.arange(rows.stop - rows.start + 1)).tolist()
        self._unmasked[rows] = [indices[start:end] for start, end in pairwise(row_edges)]
        target.put(indices, logits.numpy().take(indices))
