"""Allocates cache groups. Keys and values lie as the kernel set has them, and recurrent states are flat."""

import numpy as np
import torch
from torch import Tensor

from ..kernels.interface import Kernels
from ..kernels.layouts import BLOCK_LAYOUTS
from .groups import AttentionSpec, CacheGroup, CacheSpec


def block_bytes(kernels: Kernels, spec: CacheSpec, layers: int) -> int:
    if not isinstance(spec, AttentionSpec):
        return layers * 4 * spec.floats
    itemsize = kernels.cache_dtype.itemsize
    return layers * itemsize * BLOCK_LAYOUTS[kernels.name](spec.heads, itemsize).size


def new_cache(kernels: Kernels, group: CacheGroup, layers: int) -> Tensor:
    """Returns zeros of the shape [layers, blocks, ...]."""
    if isinstance(group.spec, AttentionSpec):
        return kernels.new_cache(layers, group.blocks, group.spec.heads)
    # The view starts after a spare block, block -1, which padding rows write to.
    shape = layers, 1 + group.blocks, group.spec.floats
    if kernels.device.type == "cpu":  # numpy's zeros take memory only once they are written.
        return torch.from_numpy(np.zeros(shape, np.float32))[:, 1:]
    return torch.zeros(shape, dtype=torch.float32, device=kernels.device)[:, 1:]
