"""AutoRound's own exports, whose layers are packed as GPTQ's or AWQ's."""

import re
from functools import cached_property
from typing import Annotated, ClassVar, Literal, get_args

from pydantic import AfterValidator, StrictBool

from .awq import awq_weight
from .coded import CodedWeight
from .gptq import Bits, Gptq, gptq_weight
from .layer import SavedLayer, symmetric, with_groups
from .options import Absent, GroupSize, Options, check_pattern

AwqPacking = Literal["auto_round:auto_awq", "auto_round:awq"]
GptqPacking = Literal["auto_round:auto_gptq", "auto_round:gptq"]  # The remaining packings are GPTQ's second.


class Override(Options):
    bits: Literal[Bits, 16, 32] | None = None  # The last two mark a layer that is not quantised.
    group_size: GroupSize | None = None
    sym: StrictBool | None = None


class AutoRound(Options):
    name: ClassVar[str] = "auto-round"
    parts: ClassVar[frozenset[str]] = Gptq.parts

    packing_format: Literal[AwqPacking, GptqPacking, "auto_round:gptqmodel", "auto_round"]
    data_type: Literal["int"] = "int"
    bits: Bits
    group_size: GroupSize
    sym: StrictBool = False
    extra_config: dict[Annotated[str, AfterValidator(check_pattern)], Override] | None = None
    rotation_config: Absent = None

    def weight(self, layer: SavedLayer) -> CodedWeight | None:
        if self.parts.isdisjoint(layer.parts):
            return None
        own = self._override(layer.name)
        bits, group_size = own.bits or self.bits, own.group_size or self.group_size
        is_awq = self.packing_format in get_args(AwqPacking)
        if bits > 8 or (is_awq and bits != 4):
            raise layer.error("qweight", f"is to have {bits} bits, which {self.packing_format} does not pack")
        if is_awq:
            weight = awq_weight(layer, group_size)
        else:
            weight = gptq_weight(layer, bits, group_size, self.packing_format in get_args(GptqPacking))
        if "g_idx" in layer.parts:
            weight = with_groups(weight, layer, "g_idx")
        sym = self.sym if own.sym is None else own.sym
        return symmetric(weight, layer, "qzeros", "sym or packing_format") if sym else weight

    @cached_property
    def _patterns(self) -> dict[str, Override]:
        """A key of `extra_config` is a layer's name or, if it has other characters, a pattern."""
        return {key: own for key, own in (self.extra_config or {}).items() if re.search(r"[^\w.]", key)}

    def _override(self, name: str) -> Override:
        matched = (own for pattern, own in self._patterns.items() if re.search(pattern, name))
        return (self.extra_config or {}).get(name) or next(matched, Override())
