"""Short hashes of tensors and of plain values. They catch accidents, and not forgeries."""

import json

import torch
from torch import Tensor
from xxhash import xxh3_64_hexdigest, xxh3_128_digest

# A tensor is hashed in pieces of about so many bytes, which bounds the copy that a transposed one needs.
_PIECE_BYTES = 1 << 22


def tensor_digest(tensor: Tensor) -> str:
    """Hashes the dtype, the shape and the values, wherever and in whatever order they are stored."""
    rows = max(1, _PIECE_BYTES * len(tensor) // max(1, tensor.nbytes))
    pieces = map(_piece_digest, torch.split(tensor, rows))
    return xxh3_64_hexdigest(f"{tensor.dtype} {list(tensor.shape)}".encode() + b"".join(pieces))


def value_digest(value: object) -> str:
    """Hashes anything that JSON can hold. The order of a mapping's keys does not count."""
    return xxh3_64_hexdigest(json.dumps(value, sort_keys=True, default=str).encode())


def _piece_digest(piece: Tensor) -> bytes:
    return xxh3_128_digest(piece.cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
