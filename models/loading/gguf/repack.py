"""ggml's quantised types as `Blocks`. The bits move, and every weight keeps its value.

Codes are handled four at a time, a byte each in a 32-bit quad. The ggml blocks lie along the last axis
meanwhile, so that each operation runs over long, contiguous rows.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import torch
from gguf import GGMLQuantizationType as Type
from gguf import quants
from numpy.typing import NDArray

from ...quantization.bit_planes import BLOCK, pack_quads
from ...quantization.blocks import Blocks

Bytes = NDArray[np.uint8]
Quads = NDArray[np.integer[Any]]  # They are uint32.
Arrays = dict[
    str, NDArray[Any]
]  # These are the tensors of a `Blocks` format, with a row for each ggml block.

_EACH_BYTE = 0x01010101
_SUPERBLOCK = 256
_Q4_K_FIRST_HALVES = np.frombuffer(bytes(16) + (b"\x0f" * 16 + bytes(16)) * 4, np.uint64)


@dataclass(frozen=True, slots=True)
class Repacking:
    format: Blocks
    convert: Callable[[Bytes], Arrays]  # It takes [blocks, bytes of a block].
    widens: bool = False  # Whether the format is larger than the type by design.


def _split(blocks: Bytes, *sizes: int) -> list[Bytes]:
    """Cuts fields of these sizes from the blocks. What is left is the last field."""
    return [blocks[:, start:end] for start, end in pairwise((0, *accumulate(sizes), None))]


def _halves(field: Bytes) -> NDArray[np.float16]:
    return field.view(np.float16)


def _bit_fields(field: Bytes, width: int, run: int = BLOCK) -> Quads:
    """Unpacks runs of so many bytes: the lowest `width` bits of each byte, then the next, and so on."""
    quads = np.ascontiguousarray(field.view(np.uint32).T).reshape(-1, 1, run // 4, len(field))
    fields = quads >> np.arange(0, 8, width, dtype=np.uint32)[:, None, None]
    fields &= _EACH_BYTE * ((1 << width) - 1)
    return fields.reshape(-1, len(field))  # [quads of a block, blocks]


def _packed(codes: Quads, bits: int) -> Bytes:
    words = pack_quads(codes.reshape(-1, BLOCK // 4, codes.shape[1]), bits)
    return _by_block(words.reshape(-1, codes.shape[1]))


def _by_block(quads: Quads) -> Bytes:
    return np.ascontiguousarray(quads.T).view(np.uint8)


def _five_bits(low: Bytes, high: Bytes) -> Bytes:
    """Bit i of `high` is the fifth bit of code i."""
    nibbles = high.view(np.uint32).T >> np.arange(0, 32, 4, dtype=np.uint32)[:, None] & 15
    fifth = nibbles * 0x204081 & _EACH_BYTE  # The product moves bit k to byte k.
    return _packed(_bit_fields(low, 4, run=16) | fifth << 4, 5)


def _q4_0(blocks: Bytes) -> Arrays:
    scale, codes = _split(blocks, 2)
    return {"scales": _halves(scale), "values": codes}


def _q4_1(blocks: Bytes) -> Arrays:
    scale, offset, codes = _split(blocks, 2, 2)
    return {"scales": _halves(scale), "offsets": _halves(offset), "values": codes}


def _q5_0(blocks: Bytes) -> Arrays:
    scale, high, low = _split(blocks, 2, 4)
    return {"scales": _halves(scale), "values": _five_bits(low, high)}


def _q5_1(blocks: Bytes) -> Arrays:
    scale, offset, high, low = _split(blocks, 2, 2, 4)
    return {"scales": _halves(scale), "offsets": _halves(offset), "values": _five_bits(low, high)}


def _q8_0(blocks: Bytes) -> Arrays:
    scale, signed = _split(blocks, 2)
    return {"scales": _halves(scale), "values": signed ^ 0x80}


def _mxfp4(blocks: Bytes) -> Arrays:
    exponent, codes = _split(blocks, 1)
    return {"scales": exponent, "values": codes}


def _k_factors(field: Bytes) -> Arrays:
    """Q4_K and Q5_K start with a scale, a minimum to subtract, and eight 6-bit multiples of each."""
    scale, minimum, multiples = _split(field, 2, 2)
    *firsts, shared = np.ascontiguousarray(multiples.view(np.uint32).T)
    factors: Arrays = {"scales": _halves(scale), "offsets": -_halves(minimum)}
    for name, first, low in zip(("subscales", "suboffsets"), firsts, (shared, shared >> 4), strict=True):
        last = low & 0x0F0F0F0F | first >> 2 & 0x30303030
        factors[name] = np.stack([first & 0x3F3F3F3F, last], axis=1).view(np.int8)
    return factors


def _q4_k(blocks: Bytes) -> Arrays:
    """Most bytes of most files are of this type, so its codes take a short cut.

    A run of 32 bytes holds one block in its low nibbles, and the next in its high ones. They come apart when
    the high nibbles of its first half change places with the low nibbles of its second.
    """
    swapped = blocks.copy()
    words = swapped.view(np.uint64).ravel()
    first, second = words[:-2], words[2:]
    difference = first >> 4
    difference ^= second
    difference &= np.tile(_Q4_K_FIRST_HALVES, len(blocks))[:-2]
    second ^= difference
    difference <<= 4
    first ^= difference
    factors, codes = _split(swapped, 16)
    return _k_factors(factors) | {"values": codes}


def _q5_k(blocks: Bytes) -> Arrays:
    factors, high, low = _split(blocks, 16, 32)
    return _k_factors(factors) | {"values": _packed(_bit_fields(low, 4) | _bit_fields(high, 1) << 4, 5)}


def _q6_k(blocks: Bytes) -> Arrays:
    low, high, subscales, scale = _split(blocks, 128, 64, 16)
    codes = _bit_fields(low, 4, run=64) | _bit_fields(high, 2) << 4
    return {"scales": _halves(scale), "subscales": subscales.view(np.int8), "values": _packed(codes, 6)}


def _iq4_xs(blocks: Bytes) -> Arrays:
    scale, high, low, codes = _split(blocks, 2, 2, 4)
    index = np.arange(8, dtype=np.uint32)
    subscales = low.view(np.uint32) >> 4 * index & 15 | (high.view(np.uint16) >> 2 * index & 3) << 4
    return {"scales": _halves(scale), "subscales": subscales.astype(np.int8) - 32, "values": codes}


def _q2_k(blocks: Bytes) -> Arrays:
    multiples, codes, scale, minimum = _split(blocks, 16, 64, 2)
    return {
        "scales": _halves(scale),
        "offsets": -_halves(minimum),
        "subscales": (multiples & 15).view(np.int8),
        "suboffsets": (multiples >> 4).view(np.int8),
        "values": _packed(_bit_fields(codes, 2), 4),
    }


def _q3_k(blocks: Bytes) -> Arrays:
    high, low, subscales_low, subscales_high, scale = _split(blocks, 32, 64, 8, 4)
    codes = (
        _bit_fields(low, 2) | _bit_fields(high, 1) << 2
    ) + 4 * _EACH_BYTE  # The centre moves from 4 to 8.
    subscales = _by_block(_bit_fields(subscales_low, 4, run=8) | _bit_fields(subscales_high, 2, run=4) << 4)
    return {"scales": _halves(scale), "subscales": subscales.view(np.int8) - 32, "values": _packed(codes, 4)}


def _through_q8_0(kind: Type, blocks: Bytes) -> Arrays:
    """Rounds the weights again, by less than 0.4% of the largest among 32."""
    weights = quants.dequantize(blocks.reshape(1, -1), kind)  # The package would loop over rows.
    return _q8_0(quants.quantize(weights, Type.Q8_0).reshape(-1, 2 + BLOCK))


_Q4, _Q5, _Q8 = (Blocks(bits=bits, group=BLOCK) for bits in (4, 5, 8))
_Q4_K = Blocks(bits=4, group=_SUPERBLOCK, subgroup=BLOCK, coding="offset")
_Q6_K = Blocks(bits=6, group=_SUPERBLOCK, subgroup=BLOCK // 2)
_ROUNDED = "IQ1_S IQ1_M IQ2_XXS IQ2_XS IQ2_S IQ3_XXS IQ3_S TQ1_0 TQ2_0 NVFP4"

REPACKINGS: dict[Type, Repacking] = {
    Type.Q4_0: Repacking(_Q4, _q4_0),
    Type.Q4_1: Repacking(replace(_Q4, coding="offset"), _q4_1),
    Type.Q5_0: Repacking(_Q5, _q5_0),
    Type.Q5_1: Repacking(replace(_Q5, coding="offset"), _q5_1),
    Type.Q8_0: Repacking(_Q8, _q8_0),
    Type.Q4_K: Repacking(_Q4_K, _q4_k),
    Type.Q5_K: Repacking(replace(_Q4_K, bits=5), _q5_k),
    Type.Q6_K: Repacking(_Q6_K, _q6_k),
    Type.IQ4_NL: Repacking(replace(_Q4, coding="iq4"), _q4_0),
    Type.IQ4_XS: Repacking(replace(_Q4_K, coding="iq4"), _iq4_xs),
    Type.MXFP4: Repacking(replace(_Q4, coding="e2m1", scale_dtype=torch.uint8), _mxfp4),
    Type.Q2_K: Repacking(replace(_Q6_K, bits=4, coding="offset"), _q2_k, widens=True),
    Type.Q3_K: Repacking(replace(_Q6_K, bits=4), _q3_k, widens=True),
} | {Type[name]: Repacking(_Q8, partial(_through_q8_0, Type[name]), widens=True) for name in _ROUNDED.split()}
