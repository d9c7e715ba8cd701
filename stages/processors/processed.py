"""The rows in which processors leave a step's logits. Used on the compute thread only."""

from itertools import pairwise

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from .catalog.trie import Allowed
from .tensors import keep_only


class ProcessedLogits:
    """Remembers which few logits of a row are not masked, so that the others need not be masked again."""

    def __init__(self, room: Tensor) -> None:
        self.all = room  # To read from only.
        self._unmasked: list[NDArray[np.int64] | None] = [None] * len(room)  # Flat places, where known.

    def writable(self, rows: slice) -> Tensor:
        self._unmasked[rows] = [None] * (rows.stop - rows.start)
        return self.all[rows]

    def keep_only(self, rows: slice, allowed: Allowed, logits: Tensor) -> None:
        """Gives these rows the allowed ones of the step's logits. `allowed` counts rows from their first."""
        if not (logits.is_cpu and logits.dtype == torch.float32):
            return keep_only(*allowed, logits[rows], out=self.writable(rows))
        # A forward empties the caches, and numpy then has much less code to fetch than torch.
        target, (own_rows, tokens) = self.all.numpy(), allowed
        for row, before in enumerate(self._unmasked[rows], rows.start):
            if before is None:
                target[row] = -np.inf
            else:
                target.put(before, -np.inf)
        places = (own_rows + rows.start) * target.shape[1] + tokens
        edges = own_rows.searchsorted(np.arange(rows.stop - rows.start + 1)).tolist()
        self._unmasked[rows] = [places[start:end] for start, end in pairwise(edges)]
        target.put(places, logits.numpy().take(places))
        return None
