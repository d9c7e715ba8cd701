"""Weights as codes of 4 to 8 bits, with a scale for each group of inputs.

Every quantised checkpoint is repacked into this one family of formats, exactly:

    weight = scale * subscale * level(code) + offset * suboffset
"""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from .bit_planes import BLOCK, unpack_codes
from .formats import Encoded

# A coding says which level a code stands for.
Coding = Literal[
    "centred",  # The code, less half of its range.
    "offset",  # The code itself. Only this coding has offsets.
    "zero_point",  # The code, less its group's entry in `zeros`.
    "iq4",  # An entry of LEVELS.
    "e2m1",  # An entry of LEVELS: twice a 4-bit float.
    "e4m3",  # An 8-bit float.
]
LEVELS = {
    "iq4": (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113),
    "e2m1": (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12),
}
_BITS = {"iq4": (4,), "e2m1": (4,), "e4m3": (8,)}
# A scale of uint8 is an exponent, and stands for 2 ** (exponent - 128).
_SCALE_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.uint8)


@dataclass(frozen=True, slots=True, kw_only=True)
class Blocks:
    """Its tensors have these shapes, after their rows:

    values                  uint8        [depth * bits / 8], as `bit_planes` lays them out
    scales, offsets         scale_dtype  [depth / group]
    zeros                   uint8        [depth / group]
    subscales, suboffsets   int8         [depth / subgroup]

    The depth is a multiple of 32. The last group may be short.
    """

    bits: int
    group: int
    coding: Coding = "centred"
    scale_dtype: torch.dtype = torch.float16
    subgroup: int | None = None  # Without one, there are no subscales and no suboffsets.
    reordered: bool = False  # The inputs are stored in an order of their own, which each matrix holds.

    def __post_init__(self) -> None:
        if self.bits not in _BITS.get(self.coding, (4, 5, 6, 8)) or self.scale_dtype not in _SCALE_DTYPES:
            raise ValueError(f"{self} has bits or scales that no kernel reads")
        if self.group < 1 or self.group % BLOCK or self.subgroup not in (None, BLOCK // 2, BLOCK):
            raise ValueError(f"{self} has groups that do not fit blocks of {BLOCK} inputs")

    def empty(self, columns: int, depth: int, device: torch.device) -> Encoded:
        groups = -(-depth // self.group)
        shapes = {"values": (depth * self.bits // 8, torch.uint8), "scales": (groups, self.scale_dtype)}
        if self.coding == "offset":
            shapes["offsets"] = shapes["scales"]
        if self.coding == "zero_point":
            shapes["zeros"] = groups, torch.uint8
        if self.subgroup:
            shapes["subscales"] = depth // self.subgroup, torch.int8
            if self.coding == "offset":
                shapes["suboffsets"] = shapes["subscales"]
        return {
            name: torch.empty(columns, width, dtype=dtype, device=device)
            for name, (width, dtype) in shapes.items()
        }

    def decode(self, encoded: Encoded) -> Tensor:
        levels = self._levels(unpack_codes(encoded["values"], self.bits))
        depth = levels.shape[1]

        def factors(name: str) -> Tensor:
            each = _as_floats(encoded[name]).repeat_interleave(self.group, 1)[:, :depth]
            return each * encoded[f"sub{name}"].repeat_interleave(self.subgroup, 1) if self.subgroup else each

        if self.coding == "zero_point":
            levels -= encoded["zeros"].repeat_interleave(self.group, 1)[:, :depth]
        weight = factors("scales") * levels
        return weight + factors("offsets") if self.coding == "offset" else weight

    def _levels(self, codes: Tensor) -> Tensor:
        if self.coding == "e4m3":
            return codes.view(torch.float8_e4m3fn).float()
        if self.coding in LEVELS:
            return torch.tensor(LEVELS[self.coding], dtype=torch.float32, device=codes.device)[codes.int()]
        return codes.float() - (1 << self.bits - 1 if self.coding == "centred" else 0)


def _as_floats(scales: Tensor) -> Tensor:
    if scales.dtype != torch.uint8:
        return scales.float()
    exponents = scales.int()
    return torch.where(exponents < 2, 0x200000 << exponents.clamp(max=1), exponents - 1 << 23).view(
        torch.float32
    )
