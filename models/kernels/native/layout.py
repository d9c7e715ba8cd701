"""Mirrors `LayerCache` in csrc/attention/cache.hpp, for engines that may lack the extension modules."""

import numpy as np
from numpy.typing import NDArray

from ...shapes import AttentionHeads
from ...step.limits import BLOCK_TOKENS


def block_layout(heads: AttentionHeads, itemsize: int) -> NDArray[np.int64]:
    """A 32-bit word holds neighbours along the depth of the product."""
    count, pack, padded = heads.keys, 4 // itemsize, -(-heads.size // 16) * 16
    keys, values = np.arange(count * 2 * BLOCK_TOKENS * padded).reshape(count, 2, -1).swapaxes(0, 1)
    keys = keys.reshape(count, padded // pack, BLOCK_TOKENS, pack).transpose(0, 2, 1, 3)
    values = values.reshape(count, BLOCK_TOKENS // pack, padded, pack).transpose(0, 1, 3, 2)
    return np.stack([each.reshape(count, BLOCK_TOKENS, padded) for each in (keys, values)])
