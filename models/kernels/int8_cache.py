"""What an int8 cache holds, in every kernel set.

Each key and each value is whole numbers that count a bfloat16 unit of its own. A key is stored after a
Hadamard transform, which spreads its outliers over its dimensions. Queries get the same transform, divided
by its order, which leaves every score as it was.
"""

import torch
from torch import Tensor

# A unit is the bfloat16 nearest to a vector's largest number over this. The largest then always rounds to
# this count, so a vector that is decoded and encoded again keeps its bits.
HIGHEST = 127
LEAST_UNIT = 1e-18
UNIT_BYTES = 2


def hadamard_order(size: int) -> int:
    """The transform mixes so many neighbours: the largest power of two that divides the head's size."""
    return size & -size


def hadamard(x: Tensor) -> Tensor:
    """Each pass turns pairs (a, b) of the last dimension into (a + b, a - b). They lie 1, 2, 4... apart."""
    for level in range(hadamard_order(x.shape[-1]).bit_length() - 1):
        a, b = torch.unflatten(x, -1, (-1, 2, 1 << level)).unbind(-2)
        x = torch.stack([a + b, a - b], -2).flatten(-3)
    return x


def encode(vectors: Tensor) -> Tensor:
    """Returns each vector's counts, followed by the bytes of its unit."""
    units = (vectors.abs().amax(-1, keepdim=True) / HIGHEST).clamp(min=LEAST_UNIT).bfloat16()
    return torch.cat([(vectors / units).round().to(torch.int8), units.view(torch.int8)], -1)


def decode(stored: Tensor) -> Tensor:
    units = stored[..., -UNIT_BYTES:].contiguous().view(torch.bfloat16)
    return stored[..., :-UNIT_BYTES] * units.float()
