"""What the native kernels promise for block formats: exact weights, and the same bits everywhere."""

from functools import partial

import pytest
import torch

from headrace.models.kernels.native import NativeKernels, supported_levels
from headrace.models.quantization.bit_planes import pack_codes
from headrace.models.quantization.blocks import Blocks
from support.blocks import FORMATS, exact_inputs, random_encoded, random_matrix
from support.kernels import INVARIANT_SETS, Bench, assert_rows_close, new_row, noise

COLUMNS, DEPTH = 134, 800
# Rounding errs evenly within half a unit, and the largest of 32 normal numbers is about 2.4.
ROUNDING = 1.1 * 2.4 / 127 / 12**0.5
every_format = pytest.mark.parametrize("format", FORMATS.values(), ids=FORMATS)
pytestmark = pytest.mark.skipif(not supported_levels(), reason="the native kernels are not built")


def filled(bench, format, encoded, depth):
    (matrix,) = bench.kernels.new_matrices(format, len(encoded["values"]), depth)
    bench.kernels.fill(matrix, encoded)
    return matrix


@every_format
def test_a_row_has_the_same_bits_at_any_level_and_in_any_batch(format):
    x, results = noise(67, DEPTH) * noise(DEPTH, seed=1).exp(), []
    for kernel_set in INVARIANT_SETS:
        for threads, rows in ((2, 67), (1, 1), (3, 13)):
            bench = kernel_set.bench(threads=threads)
            matrix, _ = random_matrix(bench, format, COLUMNS, DEPTH, activation="silu", gated=True)
            results.append(torch.cat([bench.kernels.linear(part, matrix) for part in x.split(rows)]))
    assert all(torch.equal(result, results[0]) for result in results)


@every_format
def test_only_the_inputs_are_rounded(invariant_set, format):
    bench = invariant_set.bench()
    matrix, weight = random_matrix(bench, format, COLUMNS, DEPTH)
    x = noise(9, DEPTH)
    error = bench.kernels.linear(x, matrix) - x @ weight.T
    assert error.std() < ROUNDING * (x @ weight.T).std()


@every_format
def test_outliers_cost_their_neighbours_nothing(invariant_set, format):
    bench = invariant_set.bench()
    matrix, weight = random_matrix(bench, format, COLUMNS, DEPTH)
    x, outliers = noise(9, DEPTH), torch.zeros(9, DEPTH)
    outliers[:, [0, 5, 270, 515]] = torch.tensor([300.0, -200, 100, -500])
    outliers = outliers[:, matrix.order.argsort()] if format.reordered else outliers
    error = bench.kernels.linear(x + outliers, matrix) - (x + outliers) @ weight.T
    assert error.std() < ROUNDING * (x @ weight.T).std()


@every_format
@pytest.mark.parametrize("level", supported_levels())
def test_without_fixed_point_nothing_is_rounded(level, format):
    bench = Bench(NativeKernels(level, torch.bfloat16, 2, fixed_point=False), torch.float32)
    matrix, weight = random_matrix(bench, format, COLUMNS, DEPTH)
    assert torch.equal(bench.kernels.linear(torch.eye(DEPTH)[::7].contiguous(), matrix), weight.T[::7])


@every_format
def test_an_embedding_has_the_bits_of_its_decoded_row(invariant_set, format):
    bench, encoded = invariant_set.bench(), random_encoded(format, COLUMNS, DEPTH)
    batch = bench.batch([new_row(0, (0, 133, 64, 17), (0,))])
    found = bench.kernels.embed(batch, filled(bench, format, encoded, DEPTH), None)
    assert torch.equal(found, format.decode(encoded)[[0, 133, 64, 17]])


@pytest.mark.parametrize("name", ["Q4_0", "Q5_1", "Q6_K", "Q8_0", "IQ4_NL", "MXFP4"])
def test_the_largest_sums_do_not_overflow(invariant_set, name):
    bench, format = invariant_set.bench(), FORMATS[name]
    encoded = random_encoded(format, 1 << format.bits, 256)
    codes = torch.arange(1 << format.bits).to(torch.uint8)[:, None].expand(-1, 256)
    encoded["values"] = torch.from_numpy(pack_codes(codes.numpy(), format.bits))
    x = torch.tensor([[127.0], [-127.0]]).repeat(1, 256)
    found = bench.kernels.linear(x, filled(bench, format, encoded, 256))
    assert_rows_close(found, x @ format.decode(encoded).T)


@pytest.mark.parametrize("scale", [torch.float16, torch.bfloat16, torch.uint8], ids=str)
def test_every_scale_is_read_exactly(invariant_set, scale):
    bench, format = invariant_set.bench(), Blocks(bits=4, group=32, scale_dtype=scale)
    patterns = torch.arange(1 << 8 * scale.itemsize).to(torch.uint8 if scale == torch.uint8 else torch.int16)
    scales = patterns.view(scale).view(16, -1)
    depth = 32 * scales.shape[1]
    encoded = {"values": torch.full((16, depth // 2), 0x99, dtype=torch.uint8), "scales": scales}
    batch = bench.batch([new_row(0, tuple(range(16)), (0,))])
    found = bench.kernels.embed(batch, filled(bench, format, encoded, depth), None)
    torch.testing.assert_close(found, format.decode(encoded), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("number", [float("nan"), float("inf")])
def test_an_input_that_is_not_finite_spoils_its_row_alone(invariant_set, number):
    bench = invariant_set.bench()
    multiply = partial(bench.kernels.linear, matrix=random_matrix(bench, FORMATS["Q4_K"], COLUMNS, DEPTH)[0])
    x = exact_inputs(3, DEPTH)
    clean = multiply(x)
    x[1, 300] = number
    assert not multiply(x)[1].isfinite().any()
    assert torch.equal(multiply(x)[::2], clean[::2])


@pytest.mark.parametrize("name", ["Q4_0", "Q4_K", "Q6_K", "MXFP4", "zero_point_4", "e4m3"])
def test_packing_adds_no_bytes(invariant_set, name):
    (matrix,) = invariant_set.bench().kernels.new_matrices(FORMATS[name], 128, 2048)
    given = FORMATS[name].empty(128, 2048, torch.device("meta"))
    assert sum(each.nbytes for each in matrix.tensors.values()) == sum(each.nbytes for each in given.values())
