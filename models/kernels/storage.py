"""The storage that the reference and Triton sets share: a matrix lies just as its format encodes it."""

import torch

from ..layers import Matrix
from ..quantization.formats import Encoded, WeightFormat


class PlainStorage:
    def __init__(self, device: torch.device, dtype: torch.dtype, cache_dtype: torch.dtype | None = None):
        self.device = device
        self.dtype = dtype
        self.cache_dtype = cache_dtype or dtype

    def new_matrices(self, format: WeightFormat, columns: int, depth: int, count: int = 1) -> list[Matrix]:
        """The matrices follow one another in memory."""
        joined = format.empty(count * columns, depth, self.device)
        starts = (index * columns for index in range(count))
        parts = ({name: rows[start : start + columns] for name, rows in joined.items()} for start in starts)
        return [Matrix(format=format, tensors=tensors, columns=columns, depth=depth) for tensors in parts]

    def fill(self, matrix: Matrix, weight: Encoded) -> None:
        for name, tensor in matrix.tensors.items():
            tensor.copy_(weight[name])
