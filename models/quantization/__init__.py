"""The formats in which a matrix can be stored."""

import torch

from .formats import Unquantized, WeightFormat
from .int8 import Int8

_QUANTIZED: dict[str, WeightFormat] = {"int8": Int8()}


def format_for(quantize: str | None, dtype: torch.dtype) -> WeightFormat:
    """Returns the format that the `quantize` and `dtype` settings ask for."""
    return _QUANTIZED[quantize] if quantize else Unquantized(dtype)
