"""Mirrors `LayerCache` in csrc/attention/cache.hpp, for engines that may lack the extension modules."""

import numpy as np
from numpy.typing import NDArray

from ...shapes import AttentionHeads
from ...step.limits import BLOCK_TOKENS

# These limits of 16-bit fixed point are in units: a head's Euclidean length, and a key's or a value's size.
_LONGEST = 46300
_HIGHEST = np.array([32760, 5790], np.float32).reshape(2, 1, 1)
_LEAST_UNIT = 1e-18


def block_layout(heads: AttentionHeads, itemsize: int) -> NDArray[np.int64]:
    """A 32-bit word holds neighbours along the depth of the product.

    With two bytes a number, one more dimension follows the padding: the offset of each vector's unit.
    """
    count, pack, padded = heads.keys, 4 // itemsize, -(-heads.size // 16) * 16
    half, unit_count = BLOCK_TOKENS * padded, 2 * BLOCK_TOKENS if itemsize == 2 else 0
    offsets = np.arange(count * (2 * half + unit_count)).reshape(count, -1)
    keys, values, units = np.split(offsets, [half, 2 * half], 1)
    keys = keys.reshape(count, padded // pack, BLOCK_TOKENS, pack).transpose(0, 2, 1, 3)
    values = values.reshape(count, BLOCK_TOKENS // pack, padded, pack).transpose(0, 1, 3, 2)
    numbers = np.stack([each.reshape(count, BLOCK_TOKENS, padded) for each in (keys, values)])
    units = units.reshape(count, BLOCK_TOKENS, 2, unit_count // (2 * BLOCK_TOKENS)).transpose(2, 0, 1, 3)
    return np.concatenate([numbers, units], -1)


def with_finite_values(vectors: NDArray[np.float32]) -> NDArray[np.float32]:
    """The kernels multiply a block's stale values by zero, so they have to be finite."""
    keys, values = np.split(vectors, 2, -4)
    return np.concatenate([keys, np.where(np.isfinite(values), values, np.float32(1e38))], -4)


def to_fixed_point(vectors: NDArray[np.float32]) -> tuple[NDArray[np.int16], NDArray[np.float32]]:
    """Takes [..., keys and values, key head, token, dimension]. The units are exact in bfloat16."""
    with np.errstate(over="ignore", invalid="ignore"):
        least = np.maximum(np.linalg.norm(vectors, axis=-1) / _LONGEST, np.abs(vectors).max(-1) / _HIGHEST)
        units = ((np.maximum(least, _LEAST_UNIT).view(np.uint32) + 0xFFFF) & 0xFFFF0000).view(np.float32)
        counts = np.rint(vectors / units[..., None]).astype(np.int16)
    # As in the kernels, a token that overflowed shows in its keys, and its values stay finite.
    spoiled = ~np.isfinite(least).all(-3, keepdims=True)
    return counts, np.where(spoiled, np.array([np.nan, 0], np.float32).reshape(2, 1, 1), units)
