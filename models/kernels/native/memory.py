"""Memory on huge pages, where streaming the weights costs far fewer address translations."""

import contextlib
import math
import mmap

import torch
from torch import Tensor

_CHUNK = 64 << 20
_CACHE_LINE = 64


class Arena:
    """Hands out zeroed tensors. A page takes memory from its first write until its chunk is dropped."""

    def __init__(self) -> None:
        self._rest = torch.empty(0, dtype=torch.uint8, device="cpu")

    def zeros(self, *shape: int, dtype: torch.dtype) -> Tensor:
        size = math.prod(shape) * dtype.itemsize
        if size >= _CHUNK:
            return _map(size).view(dtype).view(shape)
        if size > len(self._rest):
            self._rest = _map(_CHUNK)
        memory, self._rest = self._rest[:size], self._rest[size + -size % _CACHE_LINE :]
        return memory.view(dtype).view(shape)


def address(tensor: Tensor | None, dtype: torch.dtype = torch.float32) -> int:
    """Returns a tensor as a kernel takes it."""
    if tensor is None:
        return 0
    if tensor.dtype != dtype or not tensor.is_cpu or not tensor.is_contiguous():
        raise TypeError(f"a native kernel needs a contiguous {dtype} tensor on the CPU")
    return tensor.data_ptr()


def _map(size: int) -> Tensor:
    pages = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    with contextlib.suppress(AttributeError, OSError):  # Only Linux takes this advice, and not every build.
        pages.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(pages, dtype=torch.uint8)
