"""The formats in which a matrix can be stored."""

import torch

from .formats import ChooseFormat, Unquantized
from .int4 import int4_format
from .int8 import Int8

_QUANTIZED: dict[str, ChooseFormat] = {"int8": lambda name, depth: Int8(), "int4": int4_format}


def formats_for(quantize: str | None, dtype: torch.dtype) -> ChooseFormat:
    """Returns the formats that the `quantize` and `dtype` settings ask for."""
    return _QUANTIZED[quantize] if quantize else lambda name, depth: Unquantized(dtype)
