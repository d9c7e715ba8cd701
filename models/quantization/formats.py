"""A weight format says which numbers stand for a matrix. How they lie in memory is up to a kernel set."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

# A format names its tensors. Each has a row for every output channel, so rows can be cut out or joined.
Encoded = dict[str, Tensor]


class WeightFormat(Protocol):
    def empty(self, columns: int, depth: int, device: torch.device) -> Encoded:
        """Allocates the tensors that `encode` gives for a [columns, depth] weight."""

    def encode(self, weight: Tensor) -> Encoded:
        """Rounds a weight of any float dtype to this format."""

    def decode(self, encoded: Encoded) -> Tensor:
        """Returns the weight that the tensors stand for, in a float dtype."""


# A model asks this for each matrix's format, with the names of the layers that are fused into the matrix.
ChooseFormat = Callable[[Sequence[str]], WeightFormat]


@dataclass(frozen=True, slots=True)
class Unquantized:
    dtype: torch.dtype

    def empty(self, columns: int, depth: int, device: torch.device) -> Encoded:
        return {"values": torch.empty(columns, depth, dtype=self.dtype, device=device)}

    def encode(self, weight: Tensor) -> Encoded:
        return {"values": weight.to(self.dtype)}

    def decode(self, encoded: Encoded) -> Tensor:
        return encoded["values"]
