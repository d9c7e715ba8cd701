"""Catalogs and runs of items, through the engine."""

import asyncio
from itertools import product

import numpy as np
import pytest

from headrace.pipeline import Engine, InvalidRequest, RequestFailed
from support.checkpoints import CONTEXT, EOS, VOCAB_SIZE, random_tokens
from support.processors import Scripts
from support.sameness import Call, all_at_once, assert_same_answers, until_idle

PROMPT = random_tokens(21)
GRID = [list(item) for item in product((5, 6, 7), (8, EOS), (10, 11, 12))]
RAGGED = [[5], [5, 6], [5, 6, 7], [5, 8, 9, 10], [EOS, 3], [11], [12, EOS, 4], [12, 13]]
COMBOS = {"catalog": GRID, "combo_token_size": 3}


def items(sequence):
    return [item.token_ids for item in sequence.items]


def ids(result):
    return sorted(each for sequence in result.sequences for item in sequence.items for each in item.ids)


def wide(width):
    return {"num_beams": width, "num_return_sequences": width}


@pytest.mark.parametrize("width", [len(RAGGED), 4096])
@pytest.mark.parametrize("options", [{}, {"logit_bias": {0: 1}}], ids=["sparse", "dense"])
async def test_a_search_as_wide_as_the_catalog_equals_exhaustive_scoring(engine, width, options):
    scored = []
    for row, item in enumerate(RAGGED):
        tokens = [*item, EOS] if item in ([5], [5, 6]) else item
        fresh = await engine.generate(PROMPT + tokens, max_new_tokens=0, prompt_logprobs=True)
        scored.append((tokens, fresh.prompt_logprobs[len(PROMPT) :], [item], [row]))
    scored.sort(key=lambda entry: -sum(entry[1]))
    found = (await engine.generate(PROMPT, catalog=RAGGED, **wide(width), **options)).sequences
    assert [(each.token_ids, each.logprobs, items(each), each.items[0].ids) for each in found] == scored
    assert [each.score for each in found] == pytest.approx([each.cum_logprob for each in found], abs=1e-4)
    assert {each.finish_reason for each in found} == {"stop"}


async def test_sampling_a_catalog_equals_a_processor_that_lists_its_items(engine):
    class Listed(Scripts):
        def apply(self, states, logits):
            return logits + super().apply(states, logits)

    options = {"num_return_sequences": 12, "seed": 3, "logprobs_mode": "processed", "max_new_tokens": 3}
    ours = await engine.generate(PROMPT, catalog=GRID, **options)
    listed = await engine.generate(PROMPT, logits_processors=[Listed(*GRID)], ignore_eos=True, **options)
    expected = [([each.token_ids], each.logprobs) for each in listed.sequences]
    assert [(items(each), each.logprobs) for each in ours.sequences] == expected


async def test_text_items_come_back_as_text_with_all_their_ids(engine):
    info = await engine.set_catalog(
        "shop", ["tea", "tea pot", "mug", "mug", "é"], ids=["t", "p", "m", 7, "e"]
    )
    result = await engine.generate("Buy ", catalog="shop", **wide(9))
    found = {each.text: each.items[0].ids for each in result.sequences}
    assert found == {"tea": ["t"], "tea pot": ["p"], "mug": ["m", 7], "é": ["e"]}
    assert (info.items, info.distinct_items, info.longest_item) == (5, 4, 7)
    assert (result.catalog_version, engine.catalogs()) == (info.version, [info])

    for excluded, left in [(["m", "t", "?"], {"tea pot", "mug", "é"}), (["m", "7", "p"], {"tea", "é"})]:
        result = await engine.generate("Buy ", catalog="shop", exclude_items=excluded, **wide(9))
        assert {each.text for each in result.sequences} == left


@pytest.mark.parametrize(
    "options", [{"catalog": RAGGED}, COMBOS | {"max_items": 4}, {"combo_token_size": 2, "max_items": 4}]
)
async def test_sequences_start_equal_and_advance_apart_beside_other_widths(engine, options):
    options = options | {"seed": 5, "temperature": 5}
    calls = [Call(PROMPT, num_return_sequences=n, reuse_cache=False, **options) for n in (1, 3, 9)]
    others = [Call(PROMPT[:9], catalog=GRID, **wide(4)), Call(PROMPT[:5], max_new_tokens=9)]
    one, three, nine, *_ = await all_at_once(engine, calls + others)
    assert (one.sequences, three.sequences) == (nine.sequences[:1], nine.sequences[:3])
    assert len({tuple(each.token_ids) for each in nine.sequences}) > 1
    for sequence in nine.sequences:
        found = items(sequence)
        assert len(found) == len({tuple(item) for item in found}) == options.get("max_items", 1)
        assert all(item in options.get("catalog", found) for item in found)
        assert sequence.token_ids in (whole := [token for item in found for token in item], [*whole, EOS])


@pytest.mark.parametrize("distinct", [False, True])
async def test_the_prompt_is_computed_once_and_an_item_takes_no_extra_step(engine, distinct):
    await engine.generate(PROMPT, max_items=2, num_return_sequences=7, distinct_items=distinct, **COMBOS)
    assert (await until_idle(engine)).computed_tokens == len(PROMPT) + 7 * 5


async def test_updates_carry_each_item_once(engine):
    streamed = [[], [], []]
    async with engine.stream(PROMPT, max_items=5, num_return_sequences=3, **COMBOS) as stream:
        async for update in stream:
            streamed[update.index] += update.items
        assert streamed == [each.items for each in (await stream.result()).sequences]
    assert list(map(len, streamed)) == [5, 5, 5]


@pytest.mark.parametrize(
    "options",
    [
        {"max_items": 30},
        {"max_items": 30, "num_beams": 3},
        {"ignore_eos": True},
        {"max_items": 30, "num_return_sequences": 5, "distinct_items": True},
        {"combo_token_size": None, "num_return_sequences": 20, "distinct_items": True, "temperature": 0},
    ],
    ids=str,
)
async def test_every_item_that_is_left_comes_once_and_then_the_output_stops(engine, options):
    bans = {"banned_combo_token_ids": GRID[:4], "exclude_items": [3, 4, 5, 17]}
    result = await engine.generate(PROMPT, **COMBOS | bans | options)
    assert ids(result) == list(range(6, 17))
    assert result.usage.output_tokens == 11 * 3
    assert {each.finish_reason for each in result.sequences} == {"stop"}


async def test_the_lower_index_wins_a_clash(engine):
    catalog = [[token] for token in range(40, 46)]
    drawn = await engine.generate(
        PROMPT, catalog=catalog, num_return_sequences=6, distinct_items=True, temperature=0
    )
    ranked = await engine.generate(PROMPT, catalog=catalog, **wide(6))
    assert [each.items for each in drawn.sequences] == [each.items for each in ranked.sequences]


async def test_with_everything_banned_nothing_comes(engine):
    options = {"catalog": RAGGED, "exclude_items": range(len(RAGGED))}
    assert (await engine.generate(PROMPT, **wide(3), **options)).sequences == []
    sampled = await engine.generate(PROMPT, num_return_sequences=2, **options)
    assert [(each.token_ids, each.finish_reason) for each in sampled.sequences] == [([], "stop")] * 2


@pytest.mark.parametrize(
    ("options", "count", "reason"),
    [
        (COMBOS, 1, EOS),
        (COMBOS | {"min_new_tokens": 7}, 3, EOS),
        (COMBOS | {"max_items": 4}, 4, None),
        (COMBOS | {"max_new_tokens": 8, "ignore_eos": True}, 2, None),
        ({"combo_token_size": 3, "max_items": 4}, 1, EOS),
        ({"combo_token_size": 3, "min_new_tokens": 4}, 2, EOS),
    ],
)
async def test_a_run_ends_only_between_items(engine, options, count, reason):
    (sequence,) = (await engine.generate(PROMPT, logit_bias={EOS: 100}, **options)).sequences
    assert (len(sequence.items), sequence.stop_reason) == (count, reason)
    assert len(sequence.token_ids) == 3 * count + (reason == EOS)


async def test_same_items_under_any_load(tiny):
    distinct = {"distinct_items": True, "num_return_sequences": 5}
    calls = [
        Call(random_tokens(40), catalog=RAGGED, exclude_items=[1], **wide(5)),
        Call(random_tokens(31, 1), max_items=9, seed=1, **distinct, **COMBOS),
        Call(random_tokens(14, 2), combo_token_size=1, max_items=20, temperature=0, stop="a", **distinct),
        Call(random_tokens(33, 3), max_items=8, num_return_sequences=3, seed=2, presence_penalty=1, **COMBOS),
        Call(random_tokens(15, 4), max_items=7, **wide(4), **COMBOS),
        Call(random_tokens(16, 5), catalog=RAGGED, seed=4, **distinct),
    ]
    await assert_same_answers(tiny, calls, tight_cache_tokens=17 * 16)


async def test_a_running_request_keeps_its_catalog(tiny):
    old, new = np.arange(200).reshape(-1, 2), np.arange(200)[::-1].reshape(-1, 2)
    options = {"catalog": "shop", "combo_token_size": 2, "max_items": 100}
    async with Engine.open(tiny, kv_cache_tokens=1024) as engine:
        before = await engine.set_catalog("shop", old)
        async with engine.stream(PROMPT, **options) as first:
            engine.remove_catalog("shop")  # Without a wait, so the request is certainly still running.
            after = await engine.set_catalog("shop", new)
            with pytest.raises(InvalidRequest):
                await engine.set_catalog("shop", [[VOCAB_SIZE]])
            results = await asyncio.gather(first.result(), engine.generate(PROMPT, **options))
    for result, info, array in zip(results, (before, after), (old, new), strict=True):
        assert result.catalog_version == info.version
        assert sorted(items(result.sequences[0])) == sorted(array.tolist())


async def test_a_version_depends_on_the_content_alone(engine):
    async def version(*source):
        return (await engine.set_catalog("shop", *source)).version

    numbers = list(range(100, 100 + len(GRID)))
    assert await version(GRID, numbers) == await version(np.array(GRID, ">u2"), np.array(numbers, np.int16))
    sources = [(GRID,), (GRID[::-1],), (GRID[1:],), (GRID, numbers), (GRID, list(map(str, numbers)))]
    assert len({await version(*source) for source in sources}) == len(sources)


async def test_no_allowed_token_fails_only_its_request(engine):
    doomed, other = await asyncio.gather(
        engine.generate(PROMPT, catalog=GRID, logits_processors=[Scripts([1])]),
        engine.generate(PROMPT, catalog=GRID),
        return_exceptions=True,
    )
    assert isinstance(doomed, RequestFailed)
    assert "all are masked" in str(doomed)
    assert other.sequences[0].token_ids in GRID


async def test_bad_catalogs_and_options_are_refused_with_the_cause(engine):
    for source, cause in [
        ([[1], [2, VOCAB_SIZE]], r"items\[1\]: 301 is no token id"),
        (np.array([[1, 2], [3, 4], [-1, 2]]), r"items\[2\]: -1 is no token id"),
        ([[1, EOS, 2], [1]], r"items\[1\]: this item is the start of another"),
        (["a", "b" * CONTEXT], r"items\[1\]: the item has 1,024 tokens"),
        (["\ud800"], "not valid Unicode"),
    ]:
        with pytest.raises(InvalidRequest, match=cause):
            await engine.set_catalog("shop", source)
    with pytest.raises(InvalidRequest, match="a catalog's name"):
        await engine.set_catalog("a/b", GRID)
    with pytest.raises(InvalidRequest, match="no catalog is named 'shop'"):
        engine.remove_catalog("shop")

    for field, options in [
        ("catalog", {"catalog": "shop"}),
        ("catalog", {"catalog": []}),
        ("catalog", {"catalog": [1, 2]}),
        ("catalog", {"catalog": [[1.5]]}),
        ("catalog", {"catalog": ["a"] * 4097}),
        ("catalog", {"catalog": ["a" * 1000] * 300}),
        ("max_new_tokens", {"catalog": RAGGED, "max_new_tokens": 3}),
        ("max_new_tokens", COMBOS | {"max_items": 3, "max_new_tokens": 8}),
        ("max_items", COMBOS | {"max_items": 1000}),
        ("min_new_tokens", {"catalog": RAGGED, "min_new_tokens": 1}),
        ("combo_token_size", {"catalog": RAGGED, "combo_token_size": 4}),
        ("max_items", {"catalog": GRID, "max_items": 2}),
        ("exclude_items", {"combo_token_size": 2, "exclude_items": [1]}),
        ("exclude_items", {"catalog": GRID, "exclude_items": [True]}),
        ("exclude_items", {"catalog": GRID, "exclude_items": "abc"}),
        ("exclude_items", {"catalog": GRID, "exclude_items": [1] * 65537}),
        ("banned_combo_token_ids", COMBOS | {"banned_combo_token_ids": [[1, 2]]}),
        ("banned_combo_token_ids", COMBOS | {"banned_combo_token_ids": [[1, 2, VOCAB_SIZE]]}),
        ("banned_combo_token_ids", COMBOS | {"banned_combo_token_ids": [[1, 2, 3]] * 30000}),
        ("distinct_items", {"distinct_items": True}),
        ("distinct_items", {"catalog": GRID, "distinct_items": True, "num_beams": 2}),
    ]:
        with pytest.raises(InvalidRequest, match=field) as refusal:
            await engine.generate(PROMPT, **options)
        assert refusal.value.field == field
