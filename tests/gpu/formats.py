"""Measures the product of each weight format on a GPU. From tests/: python -m gpu.formats

A missed target is printed, and is not an error.
"""

import argparse
from dataclasses import replace

import torch
from gpu.benchmark import card_rates, seconds_of

from headrace.models.kernels.triton.graphs import CudaCapture
from headrace.models.quantization.formats import Unquantized
from headrace.models.quantization.int8 import Int8
from support.blocks import FORMATS, random_matrix
from support.interpreter import INTERPRETED
from support.kernels import TRITON, noise

DTYPE = torch.float16 if INTERPRETED else torch.bfloat16
PLAIN_FORMATS = {"unquantised": Unquantized(DTYPE), "int8": Int8()}
TARGET = 0.70  # Of the copy bandwidth, for one row.


def copies_of(bench, name, columns, depth, least_bytes):
    """Makes enough copies of a matrix that none is still in the card's cache when its turn comes again."""
    if name in PLAIN_FORMATS:
        matrix = bench.matrix(noise(columns, depth), weight_format=PLAIN_FORMATS[name])
    else:
        matrix, _ = random_matrix(bench, FORMATS[name], columns, depth)
    return [
        replace(matrix, tensors={key: tensor.clone() for key, tensor in matrix.tensors.items()})
        for _ in range(-(-least_bytes // bytes_of(matrix)))
    ]


def bytes_of(matrix):
    return sum(tensor.nbytes for tensor in matrix.tensors.values())


def seconds_a_product(bench, matrices, rows):
    """On a GPU they replay from a graph, as in decode, because a launch takes longer than a product."""
    x, device = bench.activations(noise(rows, matrices[0].depth)), bench.kernels.device

    def multiply():
        for matrix in matrices:
            bench.kernels.linear(x, matrix)

    return seconds_of(multiply if INTERPRETED else CudaCapture(device)(multiply), device) / len(matrices)


def main(arguments=None):
    names = [*PLAIN_FORMATS, *FORMATS]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--formats", nargs="+", choices=names, default=names)
    parser.add_argument("--columns", type=int, default=14336)
    parser.add_argument("--depth", type=int, default=4096, help="a multiple of 32")
    parser.add_argument("--rows", type=int, nargs="+", default=[16, 64, 2048], help="besides one row")
    parser.add_argument("--bytes", type=int, default=1 << 30, help="of weights that one run reads")
    options = parser.parse_args(arguments)
    bench = TRITON.bench(DTYPE)
    bandwidth, _ = card_rates(bench.kernels.device, side=2 * options.depth)
    row_counts = [1, *options.rows]
    print(f"Microseconds for rows of {options.depth} inputs and {options.columns} outputs\n")
    print(f"{'':18}" + "".join(f"{rows:>12}" for rows in row_counts) + "  one row, of the copy bandwidth")
    for name in options.formats:
        matrices = copies_of(bench, name, options.columns, options.depth, options.bytes)
        seconds = [seconds_a_product(bench, matrices, rows) for rows in row_counts]
        share = bytes_of(matrices[0]) / seconds[0] / bandwidth
        verdict = f"  {share:.1%}, {TARGET:.0%} {'met' if share >= TARGET else 'MISSED'}"
        print(f"{name:18}" + "".join(f"{1e6 * each:>12,.1f}" for each in seconds) + verdict)


if __name__ == "__main__":
    main()
