"""What 16-bit fixed point rounds away, and that its integer sums never overflow."""

import pytest
import torch

from headrace.models.kernels.native import NativeKernels
from headrace.models.layers import Attention
from headrace.models.quantization.formats import Unquantized
from headrace.models.quantization.int8 import Int8
from headrace.models.shapes import AttentionHeads
from support.kernels import Bench, assert_rows_close, factors, new_row, noise

STRETCH, LONGEST = 256, 46300  # As in csrc/matmul/operand.hpp and csrc/core/fixed_point.hpp.


@pytest.fixture
def fixed(invariant_set):
    return invariant_set.bench(torch.bfloat16)


@pytest.fixture
def multiply(fixed):
    return lambda x, weight, **fields: fixed.kernels.linear(x, fixed.matrix(weight, **fields))


def relative_error(found, x, weight):
    exact = x.double() @ weight.double().T
    return (found - exact).norm() / exact.norm()


@pytest.mark.parametrize("depth", [33, 576, 4501])
@pytest.mark.parametrize("size", [1e-12, 1, 1e12])
def test_it_is_several_times_nearer_than_bfloat16_activations(multiply, depth, size):
    x, weight = noise(30, depth) * (size / 3), noise(70, depth, seed=1)
    rounded = x.bfloat16().double() @ weight.double().T
    assert relative_error(multiply(x, weight), x, weight) < relative_error(rounded, x, weight) / 5


def test_all_but_the_smallest_weights_are_exact(multiply):
    weight = noise(70, 600) * 2.0 ** torch.arange(-35, 35)[:, None]
    stored = multiply(torch.eye(600), weight).T
    assert (stored == weight).float().mean() > 0.95
    assert ((stored - weight).abs() <= weight.norm(dim=1, keepdim=True) / 2**15).all()


@pytest.mark.parametrize("times", [30, 100, 300, 1e3, 1e4, 1e5, 1e9])
@pytest.mark.parametrize("places", [[5], [5, 6, 200], range(7, 4096, 100)], ids=["one", "three", "spread"])
def test_outliers_whose_weights_are_zero_cost_less_than_in_bfloat16(multiply, times, places):
    x, weight = noise(16, 4096) / 3, noise(40, 4096, seed=1)
    x[:, places], weight[:, places] = times / 3, 0
    rounded = x.bfloat16().double() @ weight.double().T
    assert relative_error(multiply(x, weight), x, weight) < relative_error(rounded, x, weight)


def test_outliers_of_unlike_sizes_are_all_taken_out(multiply):
    x, weight = factors(3, 3 * STRETCH), factors(40, 3 * STRETCH, seed=1)
    places = [STRETCH + 5, STRETCH + 6, STRETCH + 90]
    x[:, places] = weight[:, places] = 0
    expected = multiply(x, weight)
    x[:, places] = torch.tensor([1e12, -1e8, 1e4])
    assert torch.equal(multiply(x, weight), expected)


@pytest.mark.parametrize(
    "fields", [{}, {"table": True}, {"weight_format": Int8()}], ids=["plain", "table", "int8"]
)
@pytest.mark.parametrize("rows", [1, 30])
def test_outliers_count_in_full(multiply, fields, rows):
    """The rows have up to 29 in a stretch of each slice."""
    x, weight = factors(rows, 2301), factors(70, 2301, seed=1)
    for row in range(rows):
        x[row, 2300 - torch.arange(1 + row) * 3] *= 4096
        x[row, 256 : 256 + row] *= 4096
    weight_format = fields.get("weight_format", Unquantized(torch.bfloat16))
    exact = x @ weight_format.decode(weight_format.encode(weight)).float().T
    assert_rows_close(multiply(x, weight, **fields), exact)


def test_a_stretch_with_too_many_outliers_to_take_out_is_still_near(multiply):
    x, weight = noise(60, 300) / 3, noise(70, 300, seed=1)
    for row in range(60):
        x[row, : 20 + row] *= 8.0 ** (4 + torch.arange(20 + row) % 3)
    rounded = x.bfloat16().double() @ weight.double().T
    assert relative_error(multiply(x, weight), x, weight) < relative_error(rounded, x, weight) / 5


@pytest.mark.parametrize("rows", [1, 30])
def test_a_table_multiplies_as_any_matrix_and_reads_back_as_it_was(fixed, multiply, rows):
    x, weight = noise(rows, 301) / 3, noise(70, 301, seed=1) ** 5
    assert torch.equal(multiply(x, weight, table=True), multiply(x, weight))
    found = fixed.kernels.embed(fixed.batch([new_row(0, (0, 69, 33), (0,))]), fixed.table(weight), None)
    assert torch.equal(found, weight.bfloat16().float()[[0, 69, 33]])


@pytest.mark.parametrize("rows", [1, 30])
def test_without_fixed_point_nothing_is_rounded(invariant_set, rows):
    bench = Bench(NativeKernels(invariant_set.name, torch.bfloat16, 2, fixed_point=False), torch.float32)
    x, weight = noise(rows, 2301) / 3, noise(70, 2301, seed=1)
    wide = bench.matrix(weight, weight_format=Unquantized(torch.float32))
    assert torch.equal(bench.kernels.linear(x, bench.matrix(weight)), bench.kernels.linear(x, wide))
    exact = x @ Int8().decode(Int8().encode(weight)).T
    assert_rows_close(bench.kernels.linear(x, bench.matrix(weight, weight_format=Int8())), exact)
    assert bench.kernels.cache_dtype == torch.float32


def attend(bench, queries, keys, values):
    """Runs one head over one prompt."""
    heads = AttentionHeads(queries=1, keys=1, size=keys.shape[1])
    batch = bench.batch([new_row(0, (0,) * len(keys), tuple(range(20)))])
    cache = bench.kernels.new_cache(1, 20, heads)[0]
    layer = Attention(heads=heads, scale=heads.size**-0.5)
    return bench.kernels.attention(torch.cat([queries, keys, values], 1), layer, cache, batch)


@pytest.mark.parametrize("size", [1, 2, 64, 512])
@pytest.mark.parametrize("height", [1e-9, 1, -1.37, 1e9])
def test_parallel_heads_and_even_weights_do_not_overflow(fixed, size, height):
    """Every token has the same key and the same value, which makes both products' largest sums."""
    same = torch.full((300, size), 1.0)
    torch.testing.assert_close(attend(fixed, same, same, same * height), same * height, rtol=5e-4, atol=0)
    # A score that overflowed would change its sign, and the weight would go to the first token.
    keys, values = same * 30, same.clone()
    keys[0], values[0] = 0, -1
    torch.testing.assert_close(attend(fixed, same, keys, values)[1:], same[1:], rtol=5e-4, atol=0)


def test_attention_is_several_times_nearer_than_with_a_bfloat16_cache(fixed, oracle):
    """As in real models, the first token takes much weight and has a small value, and keys have an offset."""
    queries, keys, values = noise(3, 300, 64) / 0.7
    queries[:, 0], keys[0, 0], values[0], keys[:, 9] = 3, 20, values[0] / 100, keys[:, 9] + 40
    exact = attend(oracle, queries, keys, values)
    rounded = attend(oracle, queries, keys.bfloat16().float(), values.bfloat16().float())
    assert (attend(fixed, queries, keys, values) - exact).norm() < (rounded - exact).norm() / 5


@pytest.mark.parametrize("filled", [1, 2, 3, STRETCH, 2500])
def test_parallel_operands_of_every_size_do_not_overflow(multiply, filled):
    """They make the largest sum that their lengths allow. The sizes are all of bfloat16's in an octave."""
    sizes = torch.arange(128, 256) / 128
    weight = torch.zeros(256, 2500)
    weight[:, :filled] = torch.cat([sizes, -sizes])[:, None]
    x = weight * 1.0037
    half_a_unit = STRETCH**0.5 / LONGEST  # At most, over a value. The weights are exact.
    exact = x.double() @ weight.double().T
    torch.testing.assert_close(multiply(x, weight).double(), exact, rtol=half_a_unit, atol=0)


@pytest.mark.parametrize("depth", [2304, 4400])
def test_no_sum_overflows_wherever_the_large_operands_lie(multiply, depth):
    """A deep product runs in slices, whose stretches have to be those that the weights' units allow for."""
    past_start = torch.arange(depth) - torch.arange(0, depth - STRETCH, 32)[:, None]
    filled = ((past_start >= 0) & (past_start < STRETCH)).float()
    x, weight = filled * (45 / 32), filled * (63 / 32)
    assert torch.equal(multiply(x, weight), x @ weight.T)


@pytest.mark.parametrize("small", [0.0, 1e-44, 1e-30])
def test_vanishing_operands_give_a_vanishing_product(multiply, small):
    tiny, plain = torch.full((2, 300), small), noise(2, 300)
    assert multiply(tiny, plain).abs().max() < 1e-25
    assert multiply(plain, tiny).abs().max() < 1e-25


@pytest.mark.parametrize("place", [0, 299, 599])
@pytest.mark.parametrize("broken", [torch.nan, torch.inf, -torch.inf, 1e30])
def test_what_does_not_fit_shows_in_its_own_row_or_column(multiply, broken, place):
    x, weight = noise(3, 600), noise(5, 600, seed=1)
    x[1, place] = weight[2, place] = broken
    spoiled = (torch.arange(3) == 1)[:, None] | (torch.arange(5) == 2)
    assert torch.equal(~multiply(x, weight).isfinite(), spoiled)
