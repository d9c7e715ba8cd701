"""The gated delta rule. A program walks through one row's tokens, so launches depend on the rows alone."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ....layers import DeltaRule
from ....step.batch import Batch

_CHANNEL_TILE = 256


def delta_rule(x: Tensor, layer: DeltaRule, cache: Tensor, batch: Batch) -> Tensor:
    heads, (taps, channels) = layer.heads, layer.filter.shape
    rows, padded = len(batch.row_starts) - 1, triton.next_power_of_2
    mixed = x.new_empty(len(x), channels, dtype=torch.float32)
    out = x.new_empty(len(x), heads.value_width)
    step = batch.row_starts, batch.positions, batch.tables[layer.group], batch.blocks
    sizes = x.shape[1], channels, layer.state_floats
    grid = rows, triton.cdiv(channels, _CHANNEL_TILE)
    _convolve[grid](mixed, x, cache, layer.filter, *step, *sizes, taps, padded(taps), _CHANNEL_TILE)
    weights = layer.decay_rate, layer.decay_bias, layer.norm.weight, float(layer.norm.epsilon)
    shape = heads.keys, heads.values, heads.key_size, heads.value_size
    tile = padded(heads.key_size), padded(heads.value_size)
    _recur[rows, heads.values](out, mixed, x, cache, *weights, *step, *sizes, *shape, *tile, num_warps=8)
    return out


@triton.jit
def locate_row(
    cache: tl.tensor,
    row_starts: tl.tensor,
    positions: tl.tensor,
    tables: tl.tensor,
    blocks: tl.tensor,
    FLOATS: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """Returns the program's tokens, whether they continue a sequence, and the blocks to read and to write."""
    first, end = tl.load(row_starts + tl.program_id(0)), tl.load(row_starts + tl.program_id(0) + 1)
    table = blocks + tl.load(tables + first)
    source, target = tl.load(table).to(tl.int64), tl.load(table + 1).to(tl.int64)
    continues = tl.load(positions + first) > 0
    return first.to(tl.int64), end.to(tl.int64), continues, cache + source * FLOATS, cache + target * FLOATS


@triton.jit
def _convolve(
    mixed: tl.tensor,
    x: tl.tensor,
    cache: tl.tensor,
    filters: tl.tensor,
    row_starts: tl.tensor,
    positions: tl.tensor,
    tables: tl.tensor,
    blocks: tl.tensor,
    WIDTH: tl.constexpr,
    CHANNELS: tl.constexpr,
    FLOATS: tl.constexpr,
    TAPS: tl.constexpr,
    PADDED_TAPS: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    first, end, continues, source, target = locate_row(cache, row_starts, positions, tables, blocks, FLOATS)
    channel = tl.program_id(1) * TILE + tl.arange(0, TILE)
    tap = tl.arange(0, PADDED_TAPS)[:, None]
    inside = (tap < TAPS) & (channel[None, :] < CHANNELS)
    weights = tl.load(filters + tap * CHANNELS + channel[None, :], inside, 0.0)
    window = tl.zeros((PADDED_TAPS, TILE), tl.float32)
    for token in range(first, end):
        seen = token + 1 - TAPS + tap
        kept = source + FLOATS + (seen - first) * CHANNELS + channel[None, :]
        window = tl.load(kept, inside & (seen < first) & continues, 0.0)
        window += tl.load(x + seen * WIDTH + channel[None, :], inside & (seen >= first), 0.0).to(tl.float32)
        total = tl.sum(window * weights, 0)
        tl.store(mixed + token * CHANNELS + channel, total * tl.sigmoid(total), channel < CHANNELS)
    tl.debug_barrier()  # The target may be the source, which other warps are still reading.
    tl.store(target + FLOATS + (tap - TAPS) * CHANNELS + channel[None, :], window, inside & (tap > 0))


@triton.jit
def _recur(
    out: tl.tensor,
    mixed: tl.tensor,
    x: tl.tensor,
    cache: tl.tensor,
    decay_rates: tl.tensor,
    decay_biases: tl.tensor,
    norm: tl.tensor,
    epsilon: tl.tensor,
    row_starts: tl.tensor,
    positions: tl.tensor,
    tables: tl.tensor,
    blocks: tl.tensor,
    WIDTH: tl.constexpr,
    CHANNELS: tl.constexpr,
    FLOATS: tl.constexpr,
    KEYS: tl.constexpr,
    VALUES: tl.constexpr,
    KEY_SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    PADDED_KEY: tl.constexpr,
    PADDED_VALUE: tl.constexpr,
) -> None:
    """A program keeps one value head's state in its registers."""
    first, end, continues, source, target = locate_row(cache, row_starts, positions, tables, blocks, FLOATS)
    head = tl.program_id(1)
    i, j = tl.arange(0, PADDED_KEY), tl.arange(0, PADDED_VALUE)
    in_key, in_value = i < KEY_SIZE, j < VALUE_SIZE
    key_place, value_place = head // (VALUES // KEYS) * KEY_SIZE + i, head * VALUE_SIZE + j
    cells = (head * KEY_SIZE + i[:, None]) * VALUE_SIZE + j[None, :]
    inside = in_key[:, None] & in_value[None, :]
    state = tl.load(source + cells, inside & continues, 0.0)
    rate, bias = tl.exp(tl.load(decay_rates + head)), tl.load(decay_biases + head)
    gain = tl.load(norm + j, in_value, 0.0)
    for token in range(first, end):
        channels, gates = mixed + token * CHANNELS, x + token * WIDTH + CHANNELS
        query = tl.load(channels + key_place, in_key, 0.0)
        key = tl.load(channels + KEYS * KEY_SIZE + key_place, in_key, 0.0)
        value = tl.load(channels + 2 * KEYS * KEY_SIZE + value_place, in_value, 0.0)
        query *= tl.rsqrt((tl.sum(query * query, 0) + 1e-6) * KEY_SIZE)
        key *= tl.rsqrt(tl.sum(key * key, 0) + 1e-6)
        strength = tl.sigmoid(tl.load(gates + VALUES * VALUE_SIZE + head).to(tl.float32))
        elapsed = tl.load(gates + VALUES * VALUE_SIZE + VALUES + head).to(tl.float32) + bias
        state *= tl.exp(-rate * (tl.maximum(elapsed, 0.0) + tl.log(1 + tl.exp(-tl.abs(elapsed)))))
        state += key[:, None] * ((value - tl.sum(key[:, None] * state, 0)) * strength)[None, :]
        read = tl.sum(query[:, None] * state, 0)
        read *= tl.rsqrt(tl.sum(read * read, 0) / VALUE_SIZE + epsilon) * gain
        gate = tl.load(gates + value_place, in_value, 0.0).to(tl.float32)
        tl.store(out + token * VALUES * VALUE_SIZE + value_place, read * gate * tl.sigmoid(gate), in_value)
    tl.debug_barrier()
    tl.store(target + cells, state, inside)
