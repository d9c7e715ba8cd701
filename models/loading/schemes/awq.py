"""AWQ in its GEMM packing.

    qweight   int32  [depth, columns / 8]
    qzeros    int32  [groups, columns / 8]
    scales    float  [groups, columns]

A word holds eight neighbouring output channels: from its lowest bits, 0, 2, 4, 6, 1, 3, 5 and 7.
"""

from typing import Annotated, ClassVar, Literal

import numpy as np
import torch
from pydantic import AliasChoices, BeforeValidator, Field
from torch import Tensor

from .coded import CodedWeight, group_within
from .interface import SCALE_DTYPES, SavedLayer
from .options import GroupSize, Options
from .words import WORD

_SHIFTS = np.array([0, 16, 4, 20, 8, 24, 12, 28], np.int32)  # Each channel's code starts at this bit.


class Awq(Options):
    name: ClassVar[str] = "awq"
    parts: ClassVar[frozenset[str]] = frozenset({"qweight", "qzeros", "scales"})

    bits: Literal[4] = Field(validation_alias=AliasChoices("bits", "w_bit"))
    group_size: GroupSize = Field(validation_alias=AliasChoices("group_size", "q_group_size"))
    version: Annotated[Literal["gemm"], BeforeValidator(lambda given: str(given).lower())] = "gemm"

    def weight(self, layer: SavedLayer) -> CodedWeight | None:
        if self.parts.isdisjoint(layer.parts):
            return None
        depth, words = layer.check("qweight", WORD, None, None).shape
        group = group_within(self.group_size, depth)
        groups = -(-depth // group)
        layer.check("qzeros", WORD, groups, words)
        return CodedWeight(
            columns=8 * words,
            depth=depth,
            bits=4,
            group=group,
            scale_dtype=layer.check("scales", SCALE_DTYPES, groups, 8 * words).dtype,
            read_codes=lambda rows: _channels(layer["qweight"][:, rows.start // 8 : rows.stop // 8]),
            read_scales=lambda: layer["scales"].T,
            read_zeros=lambda: _channels(layer["qzeros"]),
        )


def _channels(words: Tensor) -> Tensor:
    """Takes [count, channels / 8], and returns uint8 [channels, count]."""
    codes = (words.T.contiguous().numpy()[:, None] >> _SHIFTS[:, None]).astype(np.uint8) & 15
    return torch.from_numpy(codes).flatten(0, 1)
