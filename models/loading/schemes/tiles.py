"""Scales that each cover a tile of a weight: the whole tensor, a channel, a group of a channel or a block."""

from collections.abc import Collection
from dataclasses import dataclass

import torch
from torch import Tensor

from .coded import group_within
from .layer import SavedLayer


@dataclass(frozen=True, slots=True)
class Tiles:
    columns: int
    depth: int
    size: tuple[int, int]  # A tile has so many output channels and inputs. -1 stands for all of them.

    @property
    def height(self) -> int:
        return group_within(self.size[0], self.columns)

    @property
    def group(self) -> int:
        return group_within(self.size[1], self.depth)

    @property
    def shape(self) -> tuple[int, int]:
        return -(-self.columns // self.height), -(-self.depth // self.group)

    def check(self, layer: SavedLayer, part: str, dtypes: Collection[torch.dtype]) -> Tensor:
        """Returns a part that has a number for each tile. Writers may leave out its last axes of size 1."""
        rows, groups = self.shape
        fewest = 2 if groups > 1 else 1 if rows > 1 else 0
        return layer.check(part, dtypes, *self.shape[: max(fewest, layer[part].ndim)])

    def by_channel(self, numbers: Tensor) -> Tensor:
        """Takes a number for each tile, and returns [columns, groups]."""
        return numbers.reshape(self.shape).repeat_interleave(self.height, 0)[: self.columns]
