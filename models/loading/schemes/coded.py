"""What every scheme comes down to, a code for each weight and a scale for each group, and its repacking."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor

from ...quantization.bit_planes import BLOCK, pack_codes
from ...quantization.blocks import Blocks
from ...quantization.formats import Encoded
from ...quantization.int8 import Int8
from ...quantization.saved import QuantizedTensor
from .words import Codes

_CPU = torch.device("cpu")
# About so many weights are repacked at a time, which keeps the copies in the processor's cache.
_PIECE = 1 << 19


@dataclass(frozen=True, slots=True, kw_only=True)
class CodedWeight:
    """A weight is scale * (code - zero point). Without zero points, the middle code stands for zero."""

    columns: int
    depth: int
    bits: int
    group: int  # At most the depth. The last group may be short.
    scale_dtype: torch.dtype
    read_packed: Callable[[], Tensor]
    # It takes that tensor and output channels from a multiple of 32 on, and returns [channels, depth].
    unpack: Callable[[Tensor, slice], Codes]
    read_scales: Callable[[], Tensor]  # [columns, groups]
    read_zeros: Callable[[], Codes] | None = None  # [columns, groups]
    read_groups: Callable[[], Tensor] | None = None  # [depth]: each input's group, unless they lie in order
    uneven: bool = False  # Those groups differ in size.
    e4m3: bool = False  # The codes are 8-bit floats, and a weight is scale * code.
    transposed: bool = False  # Unquantised, the layer is saved as [depth, columns].

    @property
    def obstacle(self) -> str | None:
        """Why no format can hold it, if none can."""
        if self.uneven:
            return "its groups differ in size"
        if not self._is_int8 and (self.depth % BLOCK or self.group % BLOCK):
            return f"its {self.depth} inputs in groups of {self.group} do not form blocks of {BLOCK}"
        return None

    def repacked(self) -> QuantizedTensor:
        """Returns exactly the same weight. There may be no `obstacle`."""
        describe = partial(
            QuantizedTensor, columns=self.columns, depth=self.depth, transposed=self.transposed
        )
        if self._is_int8:
            return describe(format=Int8(), read=self._as_int8)
        format = Blocks(
            bits=max(self.bits, 4),
            group=self.group,
            coding="e4m3" if self.e4m3 else "zero_point" if self.read_zeros else "centred",
            scale_dtype=self.scale_dtype,
            reordered=self.read_groups is not None,
        )
        read_order = self._order if format.reordered else None
        return describe(format=format, read=partial(self._as_blocks, format), read_order=read_order)

    def decoded(self) -> Tensor:
        """Returns the weight in float32."""
        weight = torch.empty(self.columns, self.depth, dtype=torch.float32, device=_CPU)
        groups, scales = self.input_groups(), self.read_scales().float()
        zeros = torch.from_numpy(self.read_zeros()) if self.read_zeros else None
        for rows, piece in self._pieces():
            codes = torch.from_numpy(piece)
            if self.e4m3:
                levels = codes.view(torch.float8_e4m3fn).float()
            else:
                levels = codes.float() - (_middle(self.bits) if zeros is None else zeros[rows][:, groups])
            weight[rows] = levels * scales[rows][:, groups]
        return weight.T if self.transposed else weight

    def input_groups(self) -> Tensor:
        return self.read_groups() if self.read_groups else groups_in_order(self.depth, self.group)

    @property
    def _is_int8(self) -> bool:
        return self.bits == 8 and self.group == self.depth and not (self.e4m3 or self.read_zeros)

    def _order(self) -> Tensor:
        return self.input_groups().argsort(stable=True).int()

    def _as_int8(self) -> Encoded:
        encoded = Int8().empty(self.columns, self.depth, _CPU)
        encoded["scales"].copy_(self.read_scales()[:, 0])
        for rows, codes in self._pieces():
            np.subtract(codes, _middle(8), out=encoded["values"].numpy()[rows].view(np.uint8))
        return encoded

    def _as_blocks(self, format: Blocks) -> Encoded:
        encoded = format.empty(self.columns, self.depth, _CPU)
        encoded["scales"].copy_(self.read_scales())
        if self.read_zeros:
            encoded["zeros"].numpy()[:] = self.read_zeros()
        order = self._order().long().numpy() if format.reordered else None
        # Codes that are held in more bits than their own move to the middle of that range.
        raised = 0 if self.read_zeros else _middle(format.bits) - _middle(self.bits)
        for rows, codes in self._pieces():
            codes = codes if order is None else codes.take(order, 1)
            encoded["values"].numpy()[rows] = pack_codes(codes + raised if raised else codes, format.bits)
        return encoded

    def _pieces(self) -> Iterator[tuple[slice, Codes]]:
        packed, step = self.read_packed(), 32 * max(1, _PIECE // (32 * self.depth))
        for start in range(0, self.columns, step):
            rows = slice(start, min(start + step, self.columns))
            yield rows, self.unpack(packed, rows)


def group_within(size: int, depth: int) -> int:
    """Takes a configuration's group size, in which -1 stands for all inputs."""
    return depth if size == -1 else min(size, depth)


def groups_in_order(depth: int, group: int) -> Tensor:
    return torch.arange(depth, dtype=torch.int32, device=_CPU) // group


def _middle(bits: int) -> int:
    return 1 << bits - 1
