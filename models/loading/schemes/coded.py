"""What every scheme comes down to, a code for each weight and a scale for each group, and its repacking."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from ...quantization.bit_planes import BLOCK, PLANES, pack_codes
from ...quantization.blocks import Blocks
from ...quantization.formats import Encoded
from ...quantization.saved import QuantizedTensor

# About so many weights are repacked at a time, which keeps the copies in the processor's cache.
_PIECE = 1 << 19


@dataclass(frozen=True, slots=True, kw_only=True)
class CodedWeight:
    """A weight is scale * (code - zero point). Without zero points, that of the middle code stands in."""

    columns: int
    depth: int
    bits: int
    group: int  # At most the depth. The last group may be short.
    scale_dtype: torch.dtype
    # It takes output channels, which start at a multiple of 32, and returns uint8 [channels, depth].
    read_codes: Callable[[slice], Tensor]
    read_scales: Callable[[], Tensor]  # [columns, groups]
    read_zeros: Callable[[], Tensor] | None = None  # [columns, groups], uint8

    @property
    def obstacle(self) -> str | None:
        """Why no format can hold it, if none can."""
        if self.depth % BLOCK or self.group % BLOCK:
            return f"{self.depth} inputs in groups of {self.group} do not fit blocks of {BLOCK}"
        return None

    def repacked(self) -> QuantizedTensor:
        format = Blocks(
            bits=min(bits for bits in PLANES if bits >= self.bits),
            group=self.group,
            coding="zero_point" if self.read_zeros else "centred",
            scale_dtype=self.scale_dtype,
        )
        read = partial(self._as_blocks, format)
        return QuantizedTensor(format=format, columns=self.columns, depth=self.depth, read=read)

    def decoded(self) -> Tensor:
        weight = torch.empty(self.columns, self.depth, dtype=torch.float32, device="cpu")
        groups = torch.arange(self.depth, device="cpu") // self.group
        scales, zeros = self.read_scales(), self.read_zeros() if self.read_zeros else None
        for rows in self._pieces():
            zero = 1 << self.bits - 1 if zeros is None else zeros[rows][:, groups]
            weight[rows] = (self.read_codes(rows).float() - zero) * scales[rows][:, groups]
        return weight

    def _as_blocks(self, format: Blocks) -> Encoded:
        encoded = format.empty(self.columns, self.depth, torch.device("cpu"))
        encoded["scales"].copy_(self.read_scales())
        if self.read_zeros:
            encoded["zeros"].copy_(self.read_zeros())
        for rows in self._pieces():
            encoded["values"][rows] = torch.from_numpy(pack_codes(self.read_codes(rows).numpy(), format.bits))
        return encoded

    def _pieces(self) -> Iterator[slice]:
        step = 32 * max(1, _PIECE // (32 * self.depth))
        return (slice(start, min(start + step, self.columns)) for start in range(0, self.columns, step))


def group_within(size: int, depth: int) -> int:
    """Takes a configuration's group size, in which -1 stands for all inputs."""
    return depth if size == -1 else min(size, depth)
