"""The sampling kernel: against the reference, and against the exact distribution."""

import numpy as np
import pytest
import torch

from support.distributions import FILTERS, chi_square_tail, exact_distribution
from support.kernels import KERNEL_SETS, REFERENCE, draws, noise

every_set = pytest.mark.parametrize("kernel_set", [REFERENCE, *KERNEL_SETS], ids=str)


def distinct_logits(rows, size, seed=0):
    return torch.randn(rows, size, generator=torch.Generator().manual_seed(seed)) * 3


def assert_same_samples(found, expected):
    np.testing.assert_array_equal(found["token"], expected["token"])
    np.testing.assert_allclose(found["logprob"], expected["logprob"], atol=2e-5)
    np.testing.assert_allclose(found["top_logprobs"], expected["top_logprobs"], atol=2e-5)
    listed = np.isfinite(expected["top_logprobs"])
    np.testing.assert_array_equal(found["top_tokens"][listed], expected["top_tokens"][listed])


@pytest.mark.parametrize("size", [1, 7, 301, 8209])
@pytest.mark.parametrize("options", [{"temperature": 0}, {"temperature": 1e-30}, *FILTERS], ids=str)
def test_draws_equal_the_references(kernel_set, oracle, size, options):
    logits, processed = distinct_logits(3, size), distinct_logits(3, size, seed=1)
    processed[:, 1::3] = -torch.inf
    records = draws(
        4,
        row=[2, 0, 1, 2],
        processed=[0, 0, 1, 1],
        report_processed=[0, 1, 0, 1] if options.get("temperature") != 1e-30 else 0,
        top_logprobs=[20, 3, 0, 20],
        uniform=np.random.default_rng(size).random(4),
        **options,
    )
    found = kernel_set.bench().sample(logits, records, processed)
    assert_same_samples(found, oracle.sample(logits, records, processed))


@every_set
def test_given_tokens_are_scored(kernel_set):
    logits, tokens = distinct_logits(3, 301), [300, 0, 17]
    found = kernel_set.bench().sample(logits, draws(3, row=range(3), token=tokens))
    assert found["token"].tolist() == tokens
    np.testing.assert_allclose(found["logprob"], logits.log_softmax(1)[range(3), tokens], atol=1e-5)


@every_set
@pytest.mark.interpreted_in()  # noqa: PT023
@pytest.mark.parametrize("options", FILTERS, ids=str)
def test_frequencies_follow_the_exact_distribution(kernel_set, options):
    logits, count = distinct_logits(1, 301) / 2, 1500 if kernel_set is REFERENCE else 20000
    records = draws(count, uniform=np.random.default_rng(0).random(count, np.float32), **options)
    tokens = kernel_set.bench().sample(logits, records)["token"]
    assert chi_square_tail(tokens, exact_distribution(logits[0], **options)) > 1e-3


@every_set
@pytest.mark.parametrize("options", [{"top_k": 1}, {"top_p": 0}, {"top_p": 0.1}, {"min_p": 1}], ids=str)
def test_filters_keep_ties(kernel_set, options):
    logits = noise(1, 301)
    logits[0, [3, 150, 300]] = 6
    found = kernel_set.bench().sample(logits, draws(3, uniform=[0.1, 0.5, 0.9], **options))
    assert found["token"].tolist() == [3, 150, 300]


@every_set
def test_greedy_takes_the_first_of_a_tie(kernel_set):
    logits = noise(1, 301)
    logits[0, [70, 200]] = 6
    assert kernel_set.bench().sample(logits, draws(1, temperature=0, uniform=0.9))["token"] == 70


@every_set
def test_the_extreme_draws_give_no_masked_token(kernel_set):
    logits = torch.full((1, 1000), -torch.inf)
    logits[0, 300:700] = noise(400)
    found = kernel_set.bench().sample(logits, draws(2, uniform=[0, 1 - 2**-24]))
    assert found["token"].tolist() == [300, 699]


@every_set
@pytest.mark.parametrize("temperature", [0, 1])
def test_a_row_without_a_distribution_is_marked_and_harms_no_other(kernel_set, temperature):
    sound, broken = noise(4, 301), noise(4, 301)
    broken[0, 300], broken[1, 5], broken[2] = torch.nan, torch.inf, -torch.inf
    for logits, processed in [(broken, None), (sound, broken)]:
        records = draws(4, row=range(4), processed=processed is not None, temperature=temperature)
        found = kernel_set.bench().sample(logits, records, processed)
        assert np.isnan(found["logprob"]).tolist() == [True, True, True, False]
        assert set(found["token"]) <= set(range(301))


def test_a_draw_has_the_same_bits_alone_and_among_others(invariant_set):
    logits = distinct_logits(9, 5003)
    records = draws(9, row=range(9), top_p=0.9, top_logprobs=5, uniform=np.linspace(0, 0.99, 9))
    together, single = invariant_set.bench(threads=3).sample(logits, records), invariant_set.bench(threads=1)
    assert together.tobytes() == b"".join(single.sample(logits, each).tobytes() for each in records[:, None])
