"""How codes of 4 to 8 bits lie in bytes.

A block of 32 codes takes 4 * bits bytes, in one or two planes: the low bits of every code, and then the high
ones. In a plane of n bits, code i lies in byte i % 4n, from bit n * (i // 4n). So one shift and one mask of a
32-bit word give that plane's bits of four neighbouring codes, a byte each.
"""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

BLOCK = 32
PLANES = {4: (4,), 5: (4, 1), 6: (4, 2), 8: (8,)}


def pack_codes(codes: NDArray[np.uint8], bits: int) -> NDArray[np.uint8]:
    """Takes [rows, depth], and returns [rows, depth * bits / 8]."""
    if bits == 8:
        return codes.copy()
    if bits == 4:  # It gives the same bytes as `pack_quads`, without the two transpositions.
        halves = np.ascontiguousarray(codes).view("V16").reshape(-1, 2)
        first, second = (halves[:, half].copy().view(np.uint8) for half in (0, 1))
        return (first & np.uint8(15) | second * np.uint8(16)).reshape(len(codes), -1)
    quads = np.ascontiguousarray(codes).view(np.uint32).reshape(-1, BLOCK // 4).T
    return np.ascontiguousarray(pack_quads(quads, bits).T).view(np.uint8).reshape(len(codes), -1)


def pack_quads(quads: NDArray[Any], bits: int) -> NDArray[np.uint32]:
    """Takes [..., 8, blocks] words of four codes each, and returns the planes' words, [..., bits, blocks]."""
    planes = []
    done = 0
    for width in PLANES[bits]:
        own = np.bitwise_and(quads >> done if done else quads, 0x01010101 * ((1 << width) - 1), order="C")
        # A plane of n bits has n words.
        plane = own[..., :width, :]
        for shift in range(width, 8, width):
            plane |= own[..., shift : shift + width, :] << shift
        planes.append(plane)
        done += width
    return np.concatenate(planes, axis=-2)


def unpack_codes(values: Tensor, bits: int) -> Tensor:
    """Takes [rows, depth * bits / 8], and returns [rows, depth]."""
    blocks = values.reshape(len(values), values.shape[1] // (4 * bits), 4 * bits)
    codes = blocks.new_zeros(*blocks.shape[:2], BLOCK)
    done = 0
    for width in PLANES[bits]:
        plane = blocks[..., 4 * done : 4 * (done + width)]
        codes |= torch.cat([plane >> shift & (1 << width) - 1 for shift in range(0, 8, width)], -1) << done
        done += width
    return codes.flatten(1)
