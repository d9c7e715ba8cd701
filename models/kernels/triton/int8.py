"""Products with int8 matrices, which are widened in registers, so that only their bytes are read."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...layers import Matrix

# Rows, columns and depth of a program: for decode, where many narrow programs draw the most bandwidth, and
# for prefill. Warm-up runs both.
_LOW = {"ROWS": 16, "SPAN": 32, "STEP": 256}
_TALL = {"ROWS": 64, "SPAN": 128, "STEP": 64}
_MOST_LOW_ROWS = 256


def multiply(x: Tensor, matrix: Matrix) -> Tensor:
    """Without the matrix's activation."""
    out = torch.empty(len(x), matrix.columns, dtype=x.dtype, device=x.device)
    tile = _LOW if len(x) <= _MOST_LOW_ROWS else _TALL
    grid = triton.cdiv(len(x), tile["ROWS"]), triton.cdiv(matrix.columns, tile["SPAN"])
    tensors = matrix.data, matrix.scales, matrix.bias
    _multiply_int8[grid](out, x, *tensors, len(x), matrix.columns, matrix.depth, **tile)
    return out


@triton.jit(do_not_specialize=["count"])
def _multiply_int8(
    out: tl.tensor,
    x: tl.tensor,
    matrix: tl.tensor,
    scales: tl.tensor,
    bias: tl.tensor,
    count: tl.tensor,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    ROWS: tl.constexpr,
    SPAN: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.program_id(1).to(tl.int64) * SPAN + tl.arange(0, SPAN)[None, :]
    total = tl.zeros((ROWS, SPAN), tl.float32)
    for start in range(0, DEPTH, STEP):
        k = start + tl.arange(0, STEP)
        left = tl.load(x + rows * DEPTH + k[None, :], (rows < count) & (k[None, :] < DEPTH), 0.0)
        right = tl.load(matrix + columns * DEPTH + k[:, None], (columns < COLUMNS) & (k[:, None] < DEPTH), 0)
        total = tl.dot(left, right.to(left.dtype), total, input_precision="ieee")
    total *= tl.load(scales + columns, columns < COLUMNS, 0.0)
    if bias is not None:
        total += tl.load(bias + columns, columns < COLUMNS, 0.0)
    tl.store(out + rows * COLUMNS + columns, total, (rows < count) & (columns < COLUMNS))
