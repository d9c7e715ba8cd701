"""What the `avx512_vnni` level rounds away, and that its integer sums never overflow."""

import pytest
import torch

from headrace.models.kernels.native import NativeKernels, supported_levels
from support.kernels import Bench, factors, noise

pytestmark = pytest.mark.skipif("avx512_vnni" not in supported_levels(), reason="needs AVX-512 VNNI")

STRETCH, LONGEST = 256, 46300  # As in csrc/matmul/fixed_point.hpp.


@pytest.fixture
def multiply():
    bench = Bench(NativeKernels("avx512_vnni", torch.bfloat16, 2), torch.float32)
    return lambda x, weight: bench.kernels.linear(x, bench.matrix(weight))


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


def test_an_outlier_coarsens_only_its_own_stretch(multiply):
    x, weight = factors(3, 3 * STRETCH), factors(40, 3 * STRETCH, seed=1)
    weight[:, STRETCH : 2 * STRETCH] = 0
    expected = multiply(x, weight)
    x[:, STRETCH + 5] = 1e9
    assert torch.equal(multiply(x, weight), expected)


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
