"""Matrix products. Weights of another dtype than the activations' are converted in registers."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn import functional

from ....layers import Matrix

# A program takes so many rows, columns and inputs at a time. In decode, many narrow programs draw the most
# bandwidth. Warm-up runs both tiles.
_DECODE_TILE = {"BLOCK_M": 16, "BLOCK_N": 32, "BLOCK_K": 256}
_PREFILL_TILE = {"BLOCK_M": 64, "BLOCK_N": 128, "BLOCK_K": 64}
_MAX_DECODE_ROWS = 256


def multiply(x: Tensor, matrix: Matrix) -> Tensor:
    """Adds the matrix's bias, but leaves out its activation."""
    values, scales = matrix.tensors["values"], matrix.tensors.get("scales")
    if values.dtype == x.dtype:
        return functional.linear(x, values, None if matrix.bias is None else matrix.bias.to(x.dtype))
    out = torch.empty(len(x), matrix.columns, dtype=x.dtype, device=x.device)
    tile = _DECODE_TILE if len(x) <= _MAX_DECODE_ROWS else _PREFILL_TILE
    grid = triton.cdiv(len(x), tile["BLOCK_M"]), triton.cdiv(matrix.columns, tile["BLOCK_N"])
    _linear[grid](out, x, values, scales, matrix.bias, len(x), matrix.columns, matrix.depth, **tile)
    return out


@triton.jit(do_not_specialize=["count"])
def _linear(
    out: tl.tensor,
    x: tl.tensor,
    matrix: tl.tensor,
    scales: tl.tensor,
    bias: tl.tensor,
    count: tl.tensor,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    rows = tl.program_id(0).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    columns = tl.program_id(1).to(tl.int64) * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    total = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for start in range(0, DEPTH, BLOCK_K):
        k = start + tl.arange(0, BLOCK_K)
        left = tl.load(x + rows * DEPTH + k[None, :], (rows < count) & (k[None, :] < DEPTH), 0.0)
        right = tl.load(matrix + columns * DEPTH + k[:, None], (columns < COLUMNS) & (k[:, None] < DEPTH), 0)
        total = tl.dot(left, right.to(left.dtype), total, input_precision="ieee")
    if scales is not None:
        total *= tl.load(scales + columns, columns < COLUMNS, 0.0)
    if bias is not None:
        total += tl.load(bias + columns, columns < COLUMNS, 0.0)
    tl.store(out + rows * COLUMNS + columns, total, (rows < count) & (columns < COLUMNS))
