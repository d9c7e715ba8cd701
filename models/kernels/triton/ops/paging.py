"""The kernels that write to a layer's cache: [blocks, keys and values, key heads, BLOCK_TOKENS, size]."""

import triton
import triton.language as tl
from torch import Tensor

from ....layers import Attention
from ....step import limits
from ....step.batch import Batch
from .rowwise import norm_arguments, normalised, row_tiles

BLOCK_TOKENS = tl.constexpr(limits.BLOCK_TOKENS)
_COPY_TILE = 4096


def copy_blocks(cache: Tensor, batch: Batch, group: int) -> None:
    copies = batch.copies[group]
    if len(copies):
        layer_blocks = cache.stride(0) // cache.stride(1)
        _copy_blocks[len(copies) // 2, len(cache)](cache, copies, layer_blocks, cache.stride(1), _COPY_TILE)


def rotate_and_store(qkv: Tensor, layer: Attention, cache: Tensor, batch: Batch) -> Tensor:
    """Norms and rotates queries and keys, and caches keys and values. The queries get the cache's dtype."""
    heads = layer.heads
    queries = cache.new_empty(len(qkv), heads.queries * heads.size)
    grid, options = row_tiles(qkv.numel() // heads.size, heads.size)
    _rotate_and_store[grid](
        queries,
        cache,
        qkv,
        layer.rotary,
        *norm_arguments(layer.query_norm),
        *norm_arguments(layer.key_norm),
        batch.positions,
        batch.tables[layer.group],
        batch.blocks,
        len(qkv),
        heads.queries,
        heads.keys,
        heads.size if layer.rotary is None else layer.rotary.shape[1],
        **options,
    )
    return queries


@triton.jit
def slots(
    table: tl.tensor,
    position: tl.tensor,
    wanted: tl.tensor,
    head: tl.tensor,  # The value heads count on from the key heads.
    KEYS: tl.constexpr,
    SIZE: tl.constexpr,
) -> tl.tensor:
    """Returns where a head's vectors start in a layer's cache, in 64 bits, since that may pass 2**31."""
    block = tl.load(table + position // BLOCK_TOKENS, wanted, 0).to(tl.int64)
    return ((block * (2 * KEYS) + head) * BLOCK_TOKENS + position % BLOCK_TOKENS) * SIZE


@triton.jit(do_not_specialize=["layer_blocks"])
def _copy_blocks(
    cache: tl.tensor, copies: tl.tensor, layer_blocks: tl.tensor, BLOCK: tl.constexpr, TILE: tl.constexpr
) -> None:
    first = tl.program_id(1).to(tl.int64) * layer_blocks
    source = first + tl.load(copies + 2 * tl.program_id(0))
    target = first + tl.load(copies + 2 * tl.program_id(0) + 1)
    if source != target:  # They are equal in a graph's padding.
        for start in range(0, BLOCK, TILE):
            index = start + tl.arange(0, TILE)
            values = tl.load(cache + source * BLOCK + index, index < BLOCK)
            tl.store(cache + target * BLOCK + index, values, index < BLOCK)


@triton.jit(do_not_specialize=["tokens"])
def _rotate_and_store(
    queries: tl.tensor,
    cache: tl.tensor,
    qkv: tl.tensor,
    rotary: tl.tensor,
    query_weight: tl.tensor,
    query_bias: tl.tensor,
    query_epsilon: tl.tensor,
    key_weight: tl.tensor,
    key_bias: tl.tensor,
    key_epsilon: tl.tensor,
    positions: tl.tensor,
    tables: tl.tensor,
    blocks: tl.tensor,
    tokens: tl.tensor,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
    ROTARY: tl.constexpr,
    WIDTH: tl.constexpr,
    PADDED: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """A row of the tile is one head of one token."""
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    token, head = row // (QUERIES + 2 * KEYS), row % (QUERIES + 2 * KEYS)
    is_query, is_value = head < QUERIES, head >= QUERIES + KEYS
    columns = tl.arange(0, PADDED)[None, :]
    live = token < tokens
    inside = live & (columns < WIDTH)
    position = tl.load(positions + token, live, 0)

    # Rotation pairs each value with the one half the rotary part away: a second load, in swapped order.
    HALF: tl.constexpr = ROTARY // 2
    swapped = tl.where(columns < ROTARY, (columns + HALF) % ROTARY, columns)
    source = qkv + row.to(tl.int64) * WIDTH
    given = tl.load(source + columns, inside, 0.0).to(tl.float32)
    x, partner = given, tl.load(source + swapped, inside, 0.0).to(tl.float32)
    if query_weight is not None:
        x = tl.where(is_query, normalised(x, columns, query_weight, query_bias, query_epsilon, WIDTH), x)
        normed = normalised(partner, swapped, query_weight, query_bias, query_epsilon, WIDTH)
        partner = tl.where(is_query, normed, partner)
    if key_weight is not None:
        x = tl.where(is_query, x, normalised(x, columns, key_weight, key_bias, key_epsilon, WIDTH))
        normed = normalised(partner, swapped, key_weight, key_bias, key_epsilon, WIDTH)
        partner = tl.where(is_query, partner, normed)
    if rotary is not None:
        angle = rotary + position.to(tl.int64) * ROTARY + columns % HALF
        rotates = live & (columns < ROTARY)
        cos, sin = tl.load(angle, rotates, 1.0), tl.load(angle + HALF, rotates, 0.0)
        x = x * cos + tl.where(columns < HALF, -partner, partner) * sin

    tl.store(queries + (token.to(tl.int64) * QUERIES + head) * WIDTH + columns, x, inside & is_query)
    table = blocks + tl.load(tables + token, live, 0)
    slot = slots(table, position, live, head - QUERIES, KEYS, WIDTH)
    tl.store(cache + slot + columns, tl.where(is_value, given, x), inside & (head >= QUERIES))
