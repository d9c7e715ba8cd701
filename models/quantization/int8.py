"""Weights as int8, with a scale for each output channel."""

import torch
from torch import Tensor

from ..kernels.interface import Kernels
from ..layers import Matrix

_ROWS = 4096  # At a time, which bounds the float32 copies.


def store(kernels: Kernels, matrix: Matrix, weight: Tensor) -> None:
    """Fills the matrix, quantising the weight if the matrix has scales."""
    if matrix.scales is not None:
        weight, scales = quantize(weight)
        matrix.scales.copy_(scales)
    kernels.fill(matrix, weight)


def quantize(weight: Tensor) -> tuple[Tensor, Tensor]:
    """int8 [columns, depth] and float32 [columns], whose product is nearest to the weight."""
    values = torch.empty(weight.shape, dtype=torch.int8, device=weight.device)
    scales = torch.empty(len(weight), dtype=torch.float32, device=weight.device)
    for start in range(0, len(weight), _ROWS):
        rows = slice(start, start + _ROWS)
        part = weight[rows].float()
        scales[rows] = (part.abs().amax(1) / 127).clamp(min=torch.finfo(torch.float32).tiny)
        values[rows] = (part / scales[rows, None]).round_()
    return values, scales
