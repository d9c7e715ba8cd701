"""Routing, and the sum over a token's experts."""

import pytest
import torch

from support.kernels import assert_rows_close, noise

SOFTMAX = {"chosen": 2, "normalised": False}
GROUPED = {
    "chosen": 3,
    "normalised": True,
    "sigmoid": True,
    "biased": True,
    "groups": 6,
    "kept_groups": 2,
    "scale": 2.5,
}


@pytest.mark.parametrize(
    ("count", "routing", "tokens", "shared"),
    [(3, SOFTMAX, 70, False), (18, GROUPED, 1, False), (18, GROUPED, 7, True)],
)
def test_experts(bench, oracle, count, routing, tokens, shared):
    def case(on):
        base = on.activations(noise(tokens, 75, seed=1)) if shared else None
        return on.kernels.experts(
            on.activations(noise(tokens, 75)), on.experts(count, 75, 37, **routing), base
        )

    # The gate, the value, their product, an expert's output and the sum may each be rounded.
    assert_rows_close(case(bench), case(oracle), roundings=5 * (bench.kernels.dtype != torch.float32))


def test_a_token_that_overflowed_harms_no_other(kernel_set):
    bench, x = kernel_set.bench(), noise(3, 20)
    layer = bench.experts(18, 20, 8, **GROUPED)
    expected = bench.kernels.experts(bench.activations(x), layer, None).cpu()
    x[1] = torch.nan
    found = bench.kernels.experts(bench.activations(x), layer, None)
    assert found[1].isnan().all()
    assert_rows_close(found[::2], expected[::2])


def test_a_token_has_the_same_bits_in_any_batch_on_any_threads(invariant_set, dtype):
    x = noise(200, 75) / 3

    def case(threads, rows):
        on = invariant_set.bench(dtype, threads)
        return on.kernels.experts(on.put(x[rows]), on.experts(18, 75, 37, **GROUPED), on.put(x[rows]))

    whole = case(1, slice(None))
    for threads, rows in [(1, slice(1)), (2, slice(3, 10)), (3, slice(None))]:
        assert torch.equal(case(threads, rows), whole[rows])
