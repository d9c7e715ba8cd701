"""Joins the saved tensors that are fused into one parameter."""

from collections.abc import Sequence
from functools import reduce

import torch

from ..quantization.saved import QuantizedTensor, Saved, as_floats, join_rows


class Joiner:
    """Reuses one buffer, since touching fresh memory takes longer than the copy itself."""

    def __init__(self) -> None:
        self._buffer = torch.empty(0, device="cpu")

    def join(self, saved: Sequence[Saved]) -> Saved:
        """Joins along the first axis. The result is valid until the next call."""
        quantized = [part for part in saved if isinstance(part, QuantizedTensor)]
        if len(quantized) == len(saved):
            return join_rows(quantized) if len(saved) > 1 else saved[0]
        parts = list(map(as_floats, saved))
        first = parts[0]
        if len(parts) == 1:
            return first
        dtype = reduce(torch.promote_types, (part.dtype for part in parts))
        size = sum(part.numel() for part in parts)
        if len(self._buffer) < size or (self._buffer.dtype, self._buffer.device) != (dtype, first.device):
            self._buffer = first.new_empty(size, dtype=dtype)
        rows = sum(map(len, parts))
        return torch.cat(parts, out=self._buffer[:size].view(rows, *first.shape[1:]))
