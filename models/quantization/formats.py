"""A weight format says which numbers stand for a matrix. How they lie in memory is up to a kernel set."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol, runtime_checkable

import torch
from torch import Tensor

# A format names its tensors. Each has a row for every output channel, so rows can be cut out or joined.
Encoded = dict[str, Tensor]


class WeightFormat(Protocol):
    def empty(self, columns: int, depth: int, device: torch.device) -> Encoded:
        """Allocates the tensors of a [columns, depth] weight."""

    def decode(self, encoded: Encoded) -> Tensor:
        """Returns the weight that the tensors stand for, in a float dtype."""


@runtime_checkable
class Quantizer(WeightFormat, Protocol):
    """A format that floats can be rounded to. The others come only from checkpoints."""

    def encode(self, weight: Tensor) -> Encoded:
        """Rounds a weight of any float dtype to this format."""


# A model asks this for each layer's format, with the layer's name and the number of its inputs.
ChooseFormat = Callable[[str, int], WeightFormat]


@dataclass(frozen=True, slots=True)
class Unquantized:
    dtype: torch.dtype

    def empty(self, columns: int, depth: int, device: torch.device) -> Encoded:
        return {"values": torch.empty(columns, depth, dtype=self.dtype, device=device)}

    def encode(self, weight: Tensor) -> Encoded:
        return {"values": weight.to(self.dtype)}

    def decode(self, encoded: Encoded) -> Tensor:
        return encoded["values"]
