"""Tiles of a matrix in any format. Weights are read in their stored size, and decoded in registers."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ....layers import Matrix
from ....quantization import bit_planes
from ....quantization.blocks import LEVELS, Blocks

_BLOCK = tl.constexpr(bit_planes.BLOCK)
# The first and the last eight levels, a byte each, plus 128.
_IQ4_LOW, _IQ4_HIGH = (
    tl.constexpr(int.from_bytes(bytes(level + 128 for level in half), "little"))
    for half in (LEVELS["iq4"][:8], LEVELS["iq4"][8:])
)


class StoredWeights(NamedTuple):
    """A matrix as one argument of a kernel. The fields are those of its format, and of its tensors."""

    DEPTH: tl.constexpr
    data: Tensor  # The format calls it `values`, which is a name that Triton's tuples keep for themselves.
    column_scales: Tensor | None = None  # These are int8's. The rest belongs to `Blocks`.
    scales: Tensor | None = None
    offsets: Tensor | None = None
    zeros: Tensor | None = None
    subscales: Tensor | None = None
    suboffsets: Tensor | None = None
    CODING: tl.constexpr = None
    BITS: tl.constexpr = None
    GROUP: tl.constexpr = None
    SPAN: tl.constexpr = None  # So many neighbours have all their factors in common.


def stored_weights(matrix: Matrix) -> StoredWeights:
    format, factors, depth = matrix.format, dict(matrix.tensors), tl.constexpr(matrix.depth)
    values = factors.pop("values")
    if not isinstance(format, Blocks):
        return StoredWeights(depth, values, column_scales=factors.get("scales"))
    return StoredWeights(
        depth,
        values.view(torch.int32),
        **factors,
        CODING=tl.constexpr(format.coding),
        BITS=tl.constexpr(format.bits),
        GROUP=tl.constexpr(format.group),
        SPAN=tl.constexpr(format.subgroup or bit_planes.BLOCK),
    )


@triton.jit
def load_tile(weights: tl.tuple, columns: tl.tensor, start: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    """Returns [columns, WIDTH] weights from input `start` on, which are zero past the matrix's depth.

    `columns` is [columns, 1] in int64, and all exist. The caller applies `scale_columns`.
    """
    if weights.CODING is None:
        k = start + tl.arange(0, WIDTH)[None, :]
        tile = tl.load(weights.data + columns * weights.DEPTH + k, k < weights.DEPTH, 0)
    else:
        tile = _decode_blocks(weights, columns, start, WIDTH)
    return tile


@triton.jit
def scale_columns(x: tl.tensor, weights: tl.tuple, columns: tl.tensor) -> tl.tensor:
    """A scale for a whole column is left until after the sum, so that 16 bits hold its weights exactly."""
    if weights.column_scales is not None:
        x *= tl.load(weights.column_scales + columns)
    return x


@triton.jit
def _decode_blocks(weights: tl.tuple, columns: tl.tensor, start: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    codes = _load_codes(weights, columns, start, WIDTH)  # [columns, spans, SPAN]
    if weights.CODING == "e4m3":
        levels = _small_floats(codes, 4, 3)
    elif weights.CODING == "e2m1":
        levels = 2 * _small_floats(codes, 2, 1)
    elif weights.CODING == "iq4":
        table = tl.where(codes < 8, _IQ4_LOW, _IQ4_HIGH)
        levels = _difference((table >> (codes & 7) * 8).to(tl.int32) & 255, 128)
    elif weights.CODING == "zero_point":
        zeros = _load_for_spans(weights.zeros, weights.GROUP, weights, columns, start, WIDTH)
        levels = _difference(codes, zeros)
    elif weights.CODING == "centred":
        levels = _difference(codes, 2 ** (weights.BITS - 1))
    else:
        tl.static_assert(weights.CODING == "offset")
        levels = _difference(codes, 0)

    tile = levels * _load_factors(weights.scales, weights.subscales, weights, columns, start, WIDTH)
    if weights.offsets is not None:
        tile += _load_factors(weights.offsets, weights.suboffsets, weights, columns, start, WIDTH)
    return tile.reshape(columns.shape[0], WIDTH)


@triton.jit
def _load_codes(weights: tl.tuple, columns: tl.tensor, start: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    """Neighbouring threads read neighbouring words, which `bit_planes` describes.

    A quad is a word with four neighbouring codes, a byte each.
    """
    COLUMNS: tl.constexpr = columns.shape[0]
    words = weights.data + columns * (weights.DEPTH // _BLOCK * weights.BITS)
    if weights.BITS == 8:
        index = start // 4 + tl.arange(0, WIDTH // 4)[None, :]
        quads = tl.load(words + index, index < weights.DEPTH // 4, 0)
    else:
        # Word i of a block's first plane has the low bits of its quads i and i + 4.
        index = tl.arange(0, WIDTH // 8)[None, :]
        block, i = start // _BLOCK + index // 4, index % 4
        inside = block < weights.DEPTH // _BLOCK
        words += block * weights.BITS
        quads = _split(tl.load(words + i, inside, 0), 2, 4) & 0x0F0F0F0F
        if weights.BITS > 4:
            HIGH: tl.constexpr = weights.BITS - 4
            high = tl.load(words + 4 + i % HIGH, inside, 0) >> i // HIGH * HIGH
            quads |= (_split(high, 2, 4) & 0x01010101 * (2**HIGH - 1)) << 4
        quads = quads.reshape(COLUMNS, WIDTH // _BLOCK, 4, 2).permute(0, 1, 3, 2).reshape(COLUMNS, WIDTH // 4)
    return (_split(quads, 4, 8) & 255).reshape(COLUMNS, WIDTH // weights.SPAN, weights.SPAN)


@triton.jit
def _split(words: tl.tensor, COUNT: tl.constexpr, STEP: tl.constexpr) -> tl.tensor:
    """Adds an axis, along which each word is shifted further right."""
    # Unlike indexing with None, a reshape keeps the new axis within a thread.
    return words.reshape(words.shape[0], words.shape[1], 1) >> tl.arange(0, COUNT) * STEP


@triton.jit
def _load_factors(
    factors: tl.tensor,
    subfactors: tl.tensor,
    weights: tl.tuple,
    columns: tl.tensor,
    start: tl.tensor,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    """Returns the scale or the offset of each span, in float32."""
    stored = _load_for_spans(factors, weights.GROUP, weights, columns, start, WIDTH)
    if stored.dtype == tl.uint8:
        # 2 ** (exponent - 128), which is subnormal for the first two.
        exponents = stored.to(tl.int32)
        bits = tl.where(exponents < 2, exponents + 1 << 21, exponents - 1 << 23)
        product = bits.to(tl.float32, bitcast=True)
    else:
        product = stored.to(tl.float32)
    if subfactors is not None:
        product *= _load_for_spans(subfactors, weights.SPAN, weights, columns, start, WIDTH).to(tl.float32)
    return product


@triton.jit
def _load_for_spans(
    table: tl.tensor,  # It has an entry for each GROUP inputs of each column.
    GROUP: tl.constexpr,
    weights: tl.tuple,
    columns: tl.tensor,
    start: tl.tensor,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    """Returns [columns, spans, 1]. Where a group is a power of two, its entry is loaded only once."""
    COLUMNS: tl.constexpr = columns.shape[0]
    RUN: tl.constexpr = min(GROUP & -GROUP, WIDTH)  # It is the greatest common divisor.
    runs = start // RUN + tl.arange(0, WIDTH // RUN)[None, :]
    row = table + columns * ((weights.DEPTH + GROUP - 1) // GROUP)
    entries = tl.load(row + runs // (GROUP // RUN), runs < (weights.DEPTH + RUN - 1) // RUN, 0)
    repeated = entries[:, :, None].broadcast_to(COLUMNS, WIDTH // RUN, RUN // weights.SPAN)
    return repeated.reshape(COLUMNS, WIDTH // weights.SPAN, 1)


@triton.jit
def _difference(codes: tl.tensor, zero: tl.tensor) -> tl.tensor:
    """Returns codes - zero as floats. A GPU converts integers slowly, so they become the end of 2 ** 23."""
    return (codes | 0x4B000000).to(tl.float32, bitcast=True) - (zero + 2.0**23)


@triton.jit
def _small_floats(codes: tl.tensor, EXPONENT: tl.constexpr, FRACTION: tl.constexpr) -> tl.tensor:
    """Moves the fields to their places in a float32, and corrects the bias. sm_80 has no 8-bit floats."""
    # The shift to the right repeats the sign, and the mask clears the repeats.
    spread = (codes << 31 - EXPONENT - FRACTION) >> 8 - EXPONENT
    bits = spread & (2 ** (23 + EXPONENT) - 1 - 2**31)
    return bits.to(tl.float32, bitcast=True) * 2.0 ** (128 - 2 ** (EXPONENT - 1))
