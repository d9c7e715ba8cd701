"""AWQ in its GEMM packing.

    qweight   int32  [depth, columns / 8]
    qzeros    int32  [groups, columns / 8]
    scales    float  [groups, columns]

A word holds eight neighbouring output channels: from its lowest bits, 0, 2, 4, 6, 1, 3, 5 and 7.
"""

from typing import Annotated, ClassVar, Literal

import numpy as np
from pydantic import AfterValidator, AliasChoices, Field, StrictBool
from torch import Tensor

from .coded import CodedWeight, group_within
from .layer import SCALE_DTYPES, SavedLayer, symmetric
from .options import AnyCase, GroupSize, Options
from .words import WORD, Codes, transposed

_SHIFTS = (0, 16, 4, 20, 8, 24, 12, 28)  # Each channel's code starts at this bit.


def _check_backend(backend: str | None) -> str | None:
    if backend == "llm-awq":
        raise ValueError("that backend has a packing of its own, and Headrace reads 'gemm'")
    return backend


class Awq(Options):
    name: ClassVar[str] = "awq"
    parts: ClassVar[frozenset[str]] = frozenset({"qweight", "qzeros", "scales"})

    bits: Literal[4] = Field(validation_alias=AliasChoices("bits", "w_bit"))
    group_size: GroupSize = Field(validation_alias=AliasChoices("group_size", "q_group_size"))
    zero_point: StrictBool = True
    version: Annotated[Literal["gemm"], AnyCase] = Field(
        default="gemm", validation_alias=AliasChoices("version", "format", "checkpoint_format")
    )
    backend: Annotated[str | None, AfterValidator(_check_backend)] = None

    def weight(self, layer: SavedLayer) -> CodedWeight | None:
        if self.parts.isdisjoint(layer.parts):
            return None
        weight = awq_weight(layer, self.group_size)
        return weight if self.zero_point else symmetric(weight, layer, "qzeros", "zero_point")


def awq_weight(layer: SavedLayer, group_size: int) -> CodedWeight:
    depth, words = layer.check("qweight", WORD, None, None).shape
    group = group_within(group_size, depth)
    groups = -(-depth // group)
    layer.check("qzeros", WORD, groups, words)
    return CodedWeight(
        columns=8 * words,
        depth=depth,
        bits=4,
        group=group,
        scale_dtype=layer.check("scales", SCALE_DTYPES, groups, 8 * words).dtype,
        read_packed=lambda: layer["qweight"],
        unpack=lambda packed, rows: _channels(packed[:, rows.start // 8 : rows.stop // 8]),
        read_scales=lambda: layer["scales"].T,
        read_zeros=lambda: _channels(layer["qzeros"]),
    )


def _channels(words: Tensor) -> Codes:
    """Takes [count, channels / 8], and returns [channels, count]."""
    by_channel = transposed(words).numpy()
    codes = np.empty((len(by_channel), 8, len(words)), np.uint8)
    for channel, shift in enumerate(_SHIFTS):
        codes[:, channel] = by_channel >> shift
    codes &= 15
    return codes.reshape(-1, len(words))
