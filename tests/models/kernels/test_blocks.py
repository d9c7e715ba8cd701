"""The block formats: every kernel set against the decoded weights, multiplied in float32."""

import pytest
import torch
from torch.nn import functional

from headrace.models.kernels.native import NativeKernels
from headrace.models.layers import Experts, Router, SplitMatrix
from headrace.models.quantization.formats import Unquantized
from headrace.models.quantization.int8 import Int8
from headrace.models.step.row import Span
from support.blocks import DEPTH, FORMATS, exact_inputs, random_encoded, random_matrices, random_matrix
from support.kernels import KERNEL_SETS, REFERENCE, Bench, assert_rows_close, new_row, noise

pytestmark = pytest.mark.parametrize("kernel_set", [REFERENCE, *KERNEL_SETS], ids=str)

GATED = {"activation": "silu", "gated": True}


def gated(y):
    gate, value = y.chunk(2, -1)
    return functional.silu(gate) * value


def assert_multiplies(bench, matrix, weight, rows, bias=0):
    """A set whose activations have 16 bits rounds the weights to that dtype, and then the output."""
    x = exact_inputs(rows, matrix.depth, order=matrix.order)
    found = bench.kernels.linear(bench.activations(x), matrix)
    expected = x @ weight.to(found.dtype).float().T + bias
    assert_rows_close(found, expected, roundings=found.dtype != torch.float32)


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.interpreted_in("float16")  # test_embed has every format in float32.
def test_linear(bench, name):
    matrix, weight = random_matrix(bench, FORMATS[name], 37, DEPTH)
    assert_multiplies(bench, matrix, weight, rows=3)


@pytest.mark.parametrize("name", ["Q5_K", "Q6_K", "e4m3", "reordered"])
@pytest.mark.parametrize(
    ("rows", "columns", "depth"), [(1, 5, 32), (1, 70, 288), (19, 32, 96), (260, 18, 32)]
)
def test_a_biased_linear_of_any_size(bench, name, rows, columns, depth):
    bias = noise(columns)
    matrix, weight = random_matrix(bench, FORMATS[name], columns, depth, bias=bias)
    assert_multiplies(bench, matrix, weight, rows, bias)


@pytest.mark.parametrize("name", ["Q4_K", "Q8_0", "reordered"])
@pytest.mark.parametrize("width", [16, 21])
def test_a_gated_linear(kernel_set, name, width):
    bench, bias = kernel_set.bench(), noise(2 * width)
    matrix, weight = random_matrix(bench, FORMATS[name], 2 * width, 256, bias=bias, **GATED)
    x = exact_inputs(5, 256, order=matrix.order)
    assert_rows_close(bench.kernels.linear(bench.activations(x), matrix), gated(x @ weight.T + bias))


@pytest.mark.parametrize("name", [name for name, format in FORMATS.items() if not format.reordered])
def test_embed(kernel_set, name):
    bench, vector = kernel_set.bench(), noise(1, DEPTH)
    table, weight = random_matrix(bench, FORMATS[name], 37, DEPTH, table=True)
    batch = bench.batch([new_row(0, (36, 0, 0, ~0, 17), (0,), (Span(2, vector.numpy()),))], previous=(5,))
    expected = torch.cat([weight[[36, 0]] * 2, vector, weight[[5, 17]] * 2])
    found = bench.kernels.embed(batch, table, None, 2.0).cpu()
    # A product and the sum with its offset may be rounded once or twice. The rest is exact.
    tolerance = 2**-23 * float(expected.abs().max()) if FORMATS[name].coding == "offset" else 0
    torch.testing.assert_close(found, expected, rtol=0, atol=tolerance)


def test_embed_adds_positions_of_another_format(kernel_set):
    bench = kernel_set.bench()
    table, tokens = random_matrix(bench, FORMATS["Q6_K"], 37, 32, table=True)
    position_table, positions = random_matrix(bench, FORMATS["Q4_1"], 6, 32, table=True)
    found = bench.kernels.embed(bench.batch([new_row(3, (36, 0, 17), (0,))]), table, position_table)
    assert_rows_close(found, tokens[[36, 0, 17]] + positions[3:])


def test_embed_reads_exponents_from_the_least_to_the_greatest(kernel_set):
    bench, format = kernel_set.bench(), FORMATS["MXFP4"]
    exponents = torch.tensor([[0], [1], [2], [128], [252]], dtype=torch.uint8)
    encoded = random_encoded(format, 5, 32) | {"scales": exponents}
    table, _ = random_matrix(bench, format, 5, 32, table=True)
    bench.kernels.fill(table, encoded)
    found = bench.kernels.embed(bench.batch([new_row(0, tuple(range(5)), (0,))]), table, None)
    assert torch.equal(found.cpu(), format.decode(encoded))


@pytest.mark.parametrize("activation", [{}, GATED], ids=["plain", "gated"])
@pytest.mark.parametrize("rows", [1, 5])
def test_a_split_matrix_joins_its_parts_and_then_activates(kernel_set, activation, rows):
    bench, bias = kernel_set.bench(), noise(58)
    first, second, third, fourth = bias.split([19, 7, 20, 12])
    plain, small = noise(7, 256) / 16, noise(12, 256, seed=1) / 16
    parts, weights = zip(
        random_matrix(bench, FORMATS["Q4_K"], 19, 256, bias=first),
        (bench.matrix(plain, second, weight_format=Unquantized(torch.float32)), plain),
        random_matrix(bench, FORMATS["Q6_K"], 20, 256, bias=third),
        (bench.matrix(small, fourth, weight_format=Int8()), Int8().decode(Int8().encode(small))),
        strict=True,
    )
    x = exact_inputs(rows, 256)
    found = bench.kernels.linear(bench.activations(x), SplitMatrix(parts=parts, **activation))
    expected = x @ torch.cat(weights).T + bias
    assert_rows_close(found, gated(expected) if activation else expected)


def test_the_parts_of_a_split_matrix_have_orders_of_their_own(kernel_set):
    bench, x = kernel_set.bench(), torch.where(noise(3, 160) < 0, -127, 127) / 128  # exact in any order
    pairs = (random_matrix(bench, FORMATS["reordered"], 21, 160, seed) for seed in range(2))
    parts, weights = zip(*pairs, strict=True)
    found = bench.kernels.linear(bench.activations(x), SplitMatrix(parts=parts, **GATED))
    assert_rows_close(found, gated(x @ torch.cat(weights).T))


@pytest.mark.parametrize(
    ("up_names", "down_name", "tokens"),
    [
        (["Q4_K"], "Q6_K", 1),
        (["MXFP4"], "e4m3", 30),
        (["Q5_0", "IQ4_XS"], "zero_point_8", 3),
        (["reordered", "reordered"], "reordered", 3),
    ],
    ids=str,
)
def test_experts(kernel_set, oracle, up_names, down_name, tokens):
    bench, count, hidden, inner = kernel_set.bench(), 3, 96, 32
    if isinstance(bench.kernels, NativeKernels):  # It would round the inputs of `down`, which are not exact.
        bench = Bench(NativeKernels(bench.kernels.level, torch.float32, 2, fixed_point=False), torch.float32)
    formats = [FORMATS[name] for name in up_names]
    if len(formats) == 1:
        up, up_weights = random_matrices(bench, formats[0], count, 2 * inner, hidden, **GATED)
    else:
        gates, gate_weights = random_matrices(bench, formats[0], count, inner, hidden, seed=1)
        values, value_weights = random_matrices(bench, formats[1], count, inner, hidden, seed=2)
        up = tuple(SplitMatrix(parts=parts, **GATED) for parts in zip(gates, values, strict=True))
        up_weights = torch.cat([gate_weights, value_weights], 1)
    down, down_weights = random_matrices(bench, FORMATS[down_name], count, hidden, inner)

    def case(on, up, down):
        router = Router(weight=on.put(noise(count, hidden, seed=3) / 7), chosen=2, normalised=True)
        layer = Experts(router=router, up=up, down=down)
        return on.kernels.experts(on.activations(noise(tokens, hidden)), layer, None)

    expected = case(oracle, oracle.matrices(up_weights, **GATED), oracle.matrices(down_weights))
    assert_rows_close(case(bench, up, down), expected)
