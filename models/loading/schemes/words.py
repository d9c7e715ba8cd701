"""Codes that are packed into 32-bit words."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

Codes = NDArray[np.uint8]
WORD = (torch.int32,)


def words_for(count: int, bits: int) -> int:
    return -(-count * bits // 32)


def transposed(words: Tensor) -> Tensor:
    """Gathers a slice of columns first, since reading them where they lie would miss the cache each time."""
    return words.contiguous().T.contiguous()


def unpack_words(words: Tensor, bits: int, count: int) -> Codes:
    """Takes [rows, words], and returns [rows, count]. A row is one run of bits, the lowest first."""
    octets: Codes = words.contiguous().numpy().reshape(-1).view(np.uint8).reshape(len(words), -1)
    if bits == 8:
        return octets[:, :count]
    if bits == 4:
        pairs = octets.astype(np.uint16)
        pairs |= pairs << 4
        pairs &= 0x0F0F
        return pairs.view(np.uint8)[:, :count]
    # Eight codes fill `bits` bytes. Each round moves half of them away from the other half.
    padded = np.pad(octets, ((0, 0), (0, -octets.shape[1] % bits)))
    eights: NDArray[Any] = np.zeros((len(octets), padded.shape[1] // bits), np.uint64)
    for byte in range(bits):
        eights.view(np.uint8)[:, byte::8] = padded[:, byte::bits]
    for half, lanes in ((4, 1), (2, 0x1_0000_0001), (1, 0x1_0001_0001_0001)):
        low = lanes * ((1 << half * bits) - 1)
        eights = eights & low | (eights >> half * bits & low) << 8 * half
    return eights.view(np.uint8)[:, :count]
