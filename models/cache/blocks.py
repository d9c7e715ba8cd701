"""A cache group's blocks as bytes, so that they can move between engines.

The unit is a slab: one block in one layer. Its bytes lie as the kernels have them, and are reordered only
for another kernel set.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..kernels.interface import Kernels
from ..layers import AttentionHeads
from ..step.limits import BLOCK_TOKENS
from .groups import AttentionSpec, CacheSpec

Indices = NDArray[np.int64]


class Slabs:
    """Nothing here waits for the compute stream: the caller holds the blocks, and no step writes them."""

    def __init__(self, memory: Tensor, spec: CacheSpec, kernels: Kernels) -> None:
        self.layers = len(memory)
        self._bytes = memory.flatten(2).view(torch.uint8)  # [layers, blocks, bytes]
        self._spec = spec
        self._kernels = kernels.name
        self._itemsize = kernels.dtype.itemsize

    def size(self, kernels: str | None = None) -> int:
        """A slab's bytes, here or in another kernel set."""
        if kernels is None or not isinstance(self._spec, AttentionSpec):
            return self._bytes.shape[2]
        return _places(kernels, self._spec.heads, self._itemsize)[1] * self._itemsize

    def read(self, layers: Indices, blocks: Indices) -> bytes:
        if self._bytes.is_cpu:  # Through numpy, since torch would wake threads of its own.
            return self._bytes.numpy()[layers, blocks].tobytes()
        return self._bytes[torch.from_numpy(layers), torch.from_numpy(blocks)].cpu().numpy().tobytes()

    def write(self, layers: Indices, blocks: Indices, data: bytes, kernels: str) -> None:
        """`kernels` names the set that the data is from."""
        slabs = np.frombuffer(data, np.uint8).reshape(len(blocks), self.size(kernels))
        if kernels != self._kernels and isinstance(self._spec, AttentionSpec):
            slabs = self._reordered(slabs, self._spec.heads, kernels)
        if self._bytes.is_cpu:
            self._bytes.numpy()[layers, blocks] = slabs
        else:
            device = self._bytes.device
            self._bytes[torch.from_numpy(layers), torch.from_numpy(blocks)] = torch.tensor(
                slabs, device=device
            )
            torch.cuda.current_stream(device).synchronize()

    def _reordered(self, slabs: NDArray[np.uint8], heads: AttentionHeads, kernels: str) -> NDArray[np.uint8]:
        theirs, _ = _places(kernels, heads, self._itemsize)
        ours, count = _places(self._kernels, heads, self._itemsize)
        values: NDArray[Any] = np.zeros((len(slabs), count), f"u{self._itemsize}")
        values[:, ours] = slabs.view(values.dtype)[:, theirs]
        return values.view(np.uint8)


@cache
def _places(kernels: str, heads: AttentionHeads, itemsize: int) -> tuple[Indices, int]:
    """Where each of [keys and values, heads, tokens, size] lies in a slab, and how many numbers that has."""
    places = LAYOUTS[kernels](heads.keys, heads.size, itemsize)
    return places[..., : heads.size].ravel(), places.size


def _numbered(*shape: int) -> Indices:
    return np.arange(np.prod(shape)).reshape(shape)


def _native(heads: int, size: int, itemsize: int) -> Indices:
    """As `LayerCache` in csrc/cache.hpp: a word holds neighbours along the depth of the product."""
    pack, padded = 4 // itemsize, -(-size // 16) * 16
    keys, values = _numbered(heads, 2, BLOCK_TOKENS * padded).swapaxes(0, 1)
    keys = keys.reshape(heads, padded // pack, BLOCK_TOKENS, pack).transpose(0, 2, 1, 3)
    values = values.reshape(heads, BLOCK_TOKENS // pack, padded, pack).transpose(0, 1, 3, 2)
    return np.stack([each.reshape(heads, BLOCK_TOKENS, padded) for each in (keys, values)])


LAYOUTS: dict[str, Callable[[int, int, int], Indices]] = {
    "native": _native,
    "reference": lambda heads, size, _: _numbered(BLOCK_TOKENS, 2, heads, size).transpose(1, 2, 0, 3),
    "triton": lambda heads, size, _: _numbered(2, heads, BLOCK_TOKENS, size),
}
