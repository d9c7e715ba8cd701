"""GPTQ, as AutoGPTQ and GPTQModel save it.

    qweight   int32  [depth * bits / 32, columns]     packed along the inputs
    qzeros    int32  [groups, columns * bits / 32]    packed along the output channels
    scales    float  [groups, columns]
    g_idx     int32  [depth]                          each input's group

The first format saves each zero point less one, and `gptq_v2` saves it as it is.
"""

import re
from typing import Annotated, ClassVar, Literal

import numpy as np
from pydantic import AfterValidator, AliasChoices, Field, StrictBool

from .coded import CodedWeight, group_within
from .layer import SCALE_DTYPES, SavedLayer, symmetric, with_groups
from .options import Absent, AnyCase, GroupSize, Options, check_pattern
from .words import WORD, Codes, transposed, unpack_words, words_for

Bits = Literal[2, 3, 4, 8]

_CONV1D = (".c_attn", ".c_proj", ".c_fc")  # GPT-2 saves these transposed, but GPTQ packs them as any other.


def _pattern_of(rule: str) -> str:
    return check_pattern(rule.removeprefix("+:").removeprefix("-:"))


class Override(Options):
    bits: Bits | None = None
    group_size: GroupSize | None = None
    sym: StrictBool | None = None


class Gptq(Options):
    name: ClassVar[str] = "gptq"
    parts: ClassVar[frozenset[str]] = frozenset({"qweight", "qzeros", "scales", "g_idx"})

    bits: Bits
    group_size: GroupSize = -1
    sym: StrictBool = False  # Where it is left out, the saved zero points are used.
    desc_act: StrictBool = False
    checkpoint_format: Annotated[Literal["gptq", "gptq_v2"], AnyCase] = Field(
        default="gptq", validation_alias=AliasChoices("checkpoint_format", "format")
    )
    pack_dtype: Literal["int32"] = "int32"
    # The first pattern that matches a layer's name gives it options of its own.
    dynamic: dict[Annotated[str, AfterValidator(_pattern_of)], Override] | None = None
    is_marlin_format: Absent = None
    rotation: Absent = None
    adapter: Absent = None

    def weight(self, layer: SavedLayer) -> CodedWeight | None:
        if self.parts.isdisjoint(layer.parts):
            return None
        rules = (self.dynamic or {}).items()
        own = next((each for pattern, each in rules if re.match(pattern, layer.name)), Override())
        less_one = self.checkpoint_format == "gptq"
        weight = gptq_weight(layer, own.bits or self.bits, own.group_size or self.group_size, less_one)
        if "g_idx" in layer.parts or self.desc_act:
            weight = with_groups(weight, layer, "g_idx")
        sym = self.sym if own.sym is None else own.sym
        return symmetric(weight, layer, "qzeros", "sym or checkpoint_format") if sym else weight


def gptq_weight(layer: SavedLayer, bits: int, group_size: int, less_one: bool) -> CodedWeight:
    """`less_one` says that the zero points are saved so. One of 0 then wraps round to the highest code."""
    words, columns = layer.check("qweight", WORD, None, None).shape
    depth = words * 32 // bits
    group = group_within(group_size, depth)
    groups = -(-depth // group)
    layer.check("qzeros", WORD, groups, words_for(columns, bits))

    def read_zeros() -> Codes:
        zeros = unpack_words(layer["qzeros"], bits, columns).T
        return (zeros + np.uint8(less_one)) & np.uint8((1 << bits) - 1)

    return CodedWeight(
        columns=columns,
        depth=depth,
        bits=bits,
        group=group,
        scale_dtype=layer.check("scales", SCALE_DTYPES, groups, columns).dtype,
        read_packed=lambda: layer["qweight"],
        unpack=lambda packed, rows: unpack_words(transposed(packed[:, rows]), bits, depth),
        read_scales=lambda: layer["scales"].T,
        read_zeros=read_zeros,
        transposed=layer.name.endswith(_CONV1D),
    )
