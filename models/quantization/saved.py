"""A matrix as a quantised checkpoint holds it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from .formats import Encoded, WeightFormat


@dataclass(frozen=True, slots=True, kw_only=True)
class QuantizedTensor:
    """It stands where a float tensor would. Nothing is read until `read` is called, and nothing is kept."""

    format: WeightFormat
    columns: int
    depth: int
    read: Callable[[], Encoded]
    # For a reordered format it returns [depth] int32: which input each stored weight multiplies.
    read_order: Callable[[], Tensor] | None = None
    transposed: bool = False  # It stands for a tensor of [depth, columns].

    @property
    def shape(self) -> tuple[int, int]:
        return (self.depth, self.columns) if self.transposed else (self.columns, self.depth)

    @property
    def T(self) -> Self:
        return replace(self, transposed=not self.transposed)

    def __getitem__(self, rows: Tensor) -> Self:
        """Takes these output channels."""
        return replace(self, columns=len(rows), read=lambda: {k: v[rows] for k, v in self.read().items()})

    def decode(self) -> Tensor:
        weight = self.format.decode(self.read())
        if self.read_order:
            weight = weight[:, self.read_order().argsort()]
        return weight.T if self.transposed else weight


Saved = Tensor | QuantizedTensor


def as_floats(saved: Saved) -> Tensor:
    return saved if isinstance(saved, Tensor) else saved.decode()


def join_rows(parts: Sequence[QuantizedTensor]) -> QuantizedTensor:
    """Joins the output channels of tensors that have one format and one order."""

    def read() -> Encoded:
        encoded = [part.read() for part in parts]
        return {name: torch.cat([each[name] for each in encoded]) for name in encoded[0]}

    return replace(parts[0], columns=sum(part.columns for part in parts), read=read)
