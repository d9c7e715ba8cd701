"""The gated delta rule and its blocks of state."""

import pytest
import torch

from headrace.models.cache.groups import CacheGroup, RecurrentSpec
from headrace.models.cache.memory import new_cache
from headrace.models.shapes import DeltaHeads
from support.kernels import assert_rows_close, new_row, noise

SMALL = DeltaHeads(keys=2, values=4, key_size=5, value_size=3)
WIDE = DeltaHeads(keys=1, values=2, key_size=19, value_size=70)  # Whole strips of columns, and a rest.

# A row is its first and last position, the block to read and the block to write.
FORKS = [
    [(0, 5, 2, 2), (0, 1, 3, 0)],
    [(5, 6, 2, 1), (1, 2, 0, 0), (5, 7, 2, 3)],  # Two rows read one block, and leave it as it is.
    [(5, 6, 2, 2), (6, 7, 1, 1), (0, 2, 0, 0)],  # Block 0 has a new owner.
]


def run(on, heads, taps, steps):
    """Every step's outputs, and the cache after them. A token's input depends on its position alone."""
    layer = on.delta_rule(heads, taps)
    cache = new_cache(on.kernels, CacheGroup(RecurrentSpec(layer.state_floats), 4), 1)[0].fill_(torch.nan)
    x = noise(40, heads.channels + heads.value_width + 2 * heads.values)
    outputs = []
    for rows in steps:
        batch = on.batch([new_row(start, (0,) * (end - start), tuple(table)) for start, end, *table in rows])
        outputs.append(on.kernels.delta_rule(on.activations(x[batch.positions.cpu()]), layer, cache, batch))
    return torch.cat(outputs), cache


@pytest.mark.parametrize(("heads", "taps"), [(SMALL, 4), (WIDE, 3), (WIDE, 1)])
def test_rows_start_continue_and_fork(bench, oracle, heads, taps):
    (found, cache), (expected, expected_cache) = (run(on, heads, taps, FORKS) for on in (bench, oracle))
    assert_rows_close(found, expected, roundings=found.dtype != torch.float32)
    assert_rows_close(cache, expected_cache)


def test_a_token_has_the_same_bits_chunked_and_in_a_crowd(invariant_set):
    whole, cache = run(invariant_set.bench(threads=1), WIDE, 4, [[(0, 40, 0, 0)]])
    chunks = [[(0, 1, 1, 1)], [(1, 3, 1, 1)], [(3, 30, 1, 2)], [(30, 40, 2, 0), (0, 40, 3, 3)]]
    found, chunked_cache = run(invariant_set.bench(threads=3), WIDE, 4, chunks)
    assert torch.equal(found, whole.repeat(2, 1))
    assert torch.equal(chunked_cache[[0, 3]], cache[[0, 0]])
