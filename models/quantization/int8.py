"""Weights as int8, with a float32 scale for each output channel."""

from dataclasses import dataclass

import torch
from torch import Tensor

from .formats import Encoded

_ROWS = 4096  # So many are encoded at a time, which bounds the float32 copies.


@dataclass(frozen=True, slots=True)
class Int8:
    def empty(self, columns: int, depth: int, device: torch.device) -> Encoded:
        values = torch.empty(columns, depth, dtype=torch.int8, device=device)
        return {"values": values, "scales": values.new_empty(columns, dtype=torch.float32)}

    def encode(self, weight: Tensor) -> Encoded:
        encoded = self.empty(len(weight), weight.shape[1], weight.device)
        values, scales = encoded["values"], encoded["scales"]
        for start in range(0, len(weight), _ROWS):
            rows = slice(start, start + _ROWS)
            part = weight[rows].float()
            scales[rows] = (part.abs().amax(1) / 127).clamp(min=torch.finfo(torch.float32).tiny)
            values[rows] = (part / scales[rows, None]).round_()
        return encoded

    def decode(self, encoded: Encoded) -> Tensor:
        return encoded["values"].float() * encoded["scales"][:, None]
