"""Codes that are packed into 32-bit words."""

import numpy as np
import torch
from torch import Tensor

WORD = (torch.int32,)


def words_for(count: int, bits: int) -> int:
    return -(-count * bits // 32)


def unpack_words(words: Tensor, bits: int) -> Tensor:
    """Takes [rows, words], and returns uint8 [rows, codes]. A row is one run of bits, the lowest first."""
    octets = words.contiguous().view(torch.uint8).numpy()
    if bits == 8:
        return torch.from_numpy(octets)
    if bits == 4:
        pairs = octets.astype(np.uint16)
        return torch.from_numpy(((pairs | pairs << 4) & 0x0F0F).view(np.uint8))
    # Eight codes fill `bits` bytes, so they are cut from a 64-bit number of their own.
    count = octets.shape[1] * 8 // bits
    eights = np.pad(octets, ((0, 0), (0, -octets.shape[1] % bits))).reshape(len(octets), -1, bits)
    numbers = np.pad(eights, ((0, 0), (0, 0), (0, 8 - bits))).view(np.uint64)
    codes = (numbers >> np.arange(0, 8 * bits, bits, dtype=np.uint64)).astype(np.uint8) & (1 << bits) - 1
    return torch.from_numpy(codes.reshape(len(octets), -1)[:, :count])
