"""The most that this machine was seen to multiply, and to read, in a second."""

import math
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from time import perf_counter

import torch

from ...models.devices.host import usable_cores
from ...models.kernels.interface import Kernels
from ...models.kernels.native import NativeKernels, supported_levels
from ...models.kernels.reference import ReferenceKernels
from ...models.quantization.formats import Unquantized

Shape = tuple[int, int, int]  # A product has rows, columns and a depth.

# On the CPU, small operands stay in a core's own cache, and larger ones hide what a product costs to start.
# A GPU needs very large ones to fill it.
_PRODUCTS: dict[str, list[Shape]] = {"cpu": [(192, 512, 256), (96, 2048, 2048)], "cuda": [(8192, 8192, 8192)]}
_READ_DEPTH = 1024
_MOST_READ_BYTES = 1 << 30  # This is larger than any cache.


@dataclass(frozen=True, slots=True)
class Machine:
    operations_per_second: float
    bytes_per_second: float


def measure(device: torch.device, threads: int, weight_bytes: int, seconds: float = 0.25) -> Machine:
    """Returns the best of every way to multiply that is at hand, each tried for `seconds`.

    It reads as many bytes as the weights have, so a cache that holds them counts for the limit too.
    """
    workers = min(threads, usable_cores()) if device.type == "cpu" else 1
    operations, reads = [], []
    for new_kernels, dtype in _kernel_sets(device):
        for shape in _PRODUCTS[device.type]:
            products = _products_per_second(new_kernels, shape, workers, seconds)
            operations.append(2 * math.prod(shape) * products)
        column_bytes = _READ_DEPTH * dtype.itemsize
        columns = math.ceil(min(weight_bytes, _MOST_READ_BYTES) / workers / column_bytes)
        passes = _products_per_second(new_kernels, (1, columns, _READ_DEPTH), workers, seconds)
        reads.append(columns * column_bytes * passes)
    return Machine(max(operations), max(reads))


def _kernel_sets(device: torch.device) -> Iterator[tuple[Callable[[], Kernels], torch.dtype]]:
    """Yields each set in both dtypes, since the faster one differs by processor."""
    levels = supported_levels() if device.type == "cpu" else []
    for dtype in (torch.bfloat16, torch.float32):
        yield partial(ReferenceKernels, device, dtype), dtype
        if levels:
            yield partial(NativeKernels, levels[0], dtype, 1), dtype


def _products_per_second(
    new_kernels: Callable[[], Kernels], shape: Shape, workers: int, seconds: float
) -> float:
    """Measures workers that have their own operands and wait for no other. Each one's fastest counts."""
    ready = threading.Barrier(workers)

    def work(_: int) -> float:
        try:
            multiply = _product(new_kernels(), shape)
            multiply()
        finally:
            ready.wait()
        fastest, end = math.inf, perf_counter() + seconds
        while perf_counter() < end or fastest == math.inf:
            started = perf_counter()
            multiply()
            fastest = min(fastest, perf_counter() - started)
        return 1 / fastest

    with ThreadPoolExecutor(workers, initializer=torch.set_num_threads, initargs=(1,)) as pool:
        return sum(pool.map(work, range(workers)))


def _product(kernels: Kernels, shape: Shape) -> Callable[[], None]:
    rows, columns, depth = shape
    (matrix,) = kernels.new_matrices(Unquantized(kernels.dtype), columns, depth)
    matrix.tensors["values"].fill_(1)  # Pages that were never written all map to one.
    dtype = torch.float32 if isinstance(kernels, NativeKernels) else kernels.dtype
    x = torch.ones(rows, depth, dtype=dtype, device=kernels.device)

    def multiply() -> None:
        kernels.linear(x, matrix)
        if kernels.device.type == "cuda":
            torch.cuda.synchronize(kernels.device)

    return multiply
