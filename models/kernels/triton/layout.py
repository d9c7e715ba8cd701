"""The Triton kernels' cache layout, for engines that may lack Triton."""

import numpy as np
from numpy.typing import NDArray

from ...shapes import AttentionHeads
from ...step.limits import BLOCK_TOKENS


def block_layout(heads: AttentionHeads, itemsize: int) -> NDArray[np.int64]:
    return np.arange(2 * heads.keys * BLOCK_TOKENS * heads.size).reshape(2, heads.keys, BLOCK_TOKENS, -1)
