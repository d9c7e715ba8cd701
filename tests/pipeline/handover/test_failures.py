"""Whatever becomes of a peer or a message, the caller gets the same answer, and no block stays held."""

import asyncio
import logging
import threading
from contextlib import AsyncExitStack
from dataclasses import replace

import numpy as np
import pytest

from headrace.pipeline import EngineClosed, RequestFailed, RequestTimeout
from headrace.pipeline.handover import catalogs
from headrace.pipeline.handover.messages import BlocksWanted, Offer, PeerError, Progress
from headrace.pipeline.handover.prefill import PrefillSide
from support.checkpoints import VOCAB_SIZE, random_model, random_tokens, save
from support.handover import SETTINGS, calls_of_each_kind, split
from support.sameness import Answer, Call, all_at_once, until_idle
from support.waiting import until

CALLS = calls_of_each_kind()
ENDLESS = {"max_new_tokens": 900, "ignore_eos": True}


def lost_at(count, kind=object):
    """Lets so many messages of the kind pass."""
    seen = []

    def change(message):
        if isinstance(message, kind):
            seen.append(message)
        if len(seen) > count:
            raise PeerError("lost")
        return message

    return change


def spoiled(kind, spoil):
    return lambda message: spoil(message) if isinstance(message, kind) else message


def failovers(caplog):
    return [record for record in caplog.records if getattr(record, "event", None) == "request.failover"]


async def test_each_kind_of_request_goes_on_where_its_peer_was_lost(tiny, answers, caplog):
    """First on the second peer and then, since that is lost too, here."""
    async with split(tiny, {}, {}) as both:
        for kind, call in CALLS.items():
            for count in (0, 1, 4):
                for peer in both.peers:
                    peer.change = lost_at(count, Progress)
                assert Answer.of(await call.on(both.engine)) == answers[kind], (kind, count)
        assert sum(record.output_tokens > 0 for record in failovers(caplog)) > 2 * len(CALLS)


async def test_a_peer_may_be_lost_at_any_message(tiny, answers, small_pieces):
    async with split(tiny, {"prefix_cache": False}) as both:
        for kind in ("vectors", "no keys", "scores", "catalog"):
            for count in range(6):
                both.peers[0].change = lost_at(count)
                assert Answer.of(await CALLS[kind].on(both.engine)) == answers[kind], (kind, count)
        assert both.totals.local_decodes >= 20


async def test_a_recurrent_request_goes_on_too(tmp_path):
    async with split(save(random_model("qwen3_5_text"), tmp_path), {}, {}) as both:
        for call in (CALLS["samples"], CALLS["no keys"]):
            undisturbed = Answer.of(await call.on(both.engine))
            both.peers[0].change = lost_at(2, Progress)
            assert Answer.of(await call.on(both.engine)) == undisturbed
            both.peers[0].change = lambda message: message
        assert (both.totals.failovers, both.totals.local_decodes) == (2, 0)


async def test_a_request_without_a_seed_keeps_the_one_that_it_was_given(tiny):
    offers = []
    async with split(tiny, {}) as both:
        lose = lost_at(2, Progress)
        both.peers[0].change = lambda message: lose(offers.append(message) or message)
        options = {"max_new_tokens": 20, "ignore_eos": True}
        result = await both.engine.generate("Chance", **options)
        again = await both.engine.generate("Chance", seed=offers[0].config.seed, **options)
        assert Answer.of(result) == Answer.of(again)


@pytest.mark.parametrize("small", [{"max_requests": 2}, {"kv_cache_tokens": 400}], ids=str)
async def test_what_a_full_peer_refuses_runs_here_without_a_second_prefill(tiny, answers, small):
    async with split(tiny, small) as both:
        results = await all_at_once(both.engine, CALLS.values())
        assert dict(zip(CALLS, map(Answer.of, results), strict=True)) == answers
        assert both.totals.handovers > 0 < both.totals.local_decodes
        before = both.engine.stats().computed_tokens
        both.peers[0].change = lost_at(0)
        await CALLS["no keys"].on(both.engine)
        assert both.engine.stats().computed_tokens - before == 300 + 23


@pytest.mark.parametrize("model", [{}, {"model_type": "mistral", "sliding_window": 40}], ids=str)
async def test_small_caches_on_both_sides_serve_a_crowd(tmp_path, model):
    calls = [
        Call(random_tokens(20 + 9 * seed, seed % 3), seed=seed, max_new_tokens=50, ignore_eos=True, **more)
        for seed in range(0, 12, 2)
        for more in ({}, {"reuse_cache": False, "num_return_sequences": 2, "prompt_logprobs": True})
    ]
    async with split(
        save(random_model(**model), tmp_path), {"kv_cache_tokens": 400}, kv_cache_tokens=320
    ) as both:
        alone = [Answer.of(await call.on(both.engine)) for call in calls]
        assert list(map(Answer.of, await all_at_once(both.engine, calls))) == alone
        assert both.engine.stats().preemptions + both.peers[0].engine.stats().preemptions


async def test_a_caller_may_leave_at_any_message(tiny, small_pieces):
    async with split(tiny, {"prefix_cache": False, "max_requests": 1}, max_requests=1) as both:
        for count in range(6):
            task, seen = asyncio.create_task(both.engine.generate(random_tokens(100), **ENDLESS)), []

            def change(message, task=task, seen=seen, count=count):
                seen.append(message)
                if len(seen) == count + 1:
                    task.cancel()
                return message

            both.peers[0].change = change
            await asyncio.wait([task])
            assert task.cancelled()
            assert (await until_idle(both.peers[0].engine)).output_tokens < 900
        assert both.totals.failovers == 0  # No place stayed taken either.


async def test_a_caller_may_leave_during_the_prefill(tiny):
    async with split(tiny, {}, max_step_tokens=4, max_requests=1) as both:
        for steps in (0, 0, 3, 9):
            goal = both.engine.stats().computed_tokens + 4 * steps
            async with both.engine.stream(random_tokens(900, steps), max_new_tokens=2):
                await until(lambda goal=goal: both.engine.stats().computed_tokens >= goal)
        assert both.totals.handovers == 0


async def test_a_catalog_is_built_once_though_its_first_caller_leaves(tiny, answers, monkeypatch):
    loop, begun, left = asyncio.get_running_loop(), asyncio.Event(), threading.Event()
    builds, unpack = [], catalogs._unpack

    def slowly(data):
        builds.append(data)
        loop.call_soon_threadsafe(begun.set)
        left.wait(60)
        return unpack(data)

    monkeypatch.setattr(catalogs, "_unpack", slowly)
    async with split(tiny, {}) as both:
        async with both.engine.stream("Buy a", catalog="shop"):
            await begun.wait()
        await until_idle(both.engine)
        left.set()
        assert Answer.of(await CALLS["catalog"].on(both.engine)) == answers["catalog"]
        assert (len(builds), both.totals.handovers) == (1, 1)


async def test_errors_are_those_of_one_engine(tiny):
    async with split(tiny, {}) as both:
        with pytest.raises(RequestFailed, match="no token can be sampled"):
            await both.engine.generate("aa", no_repeat_ngram_size=1, structured_outputs={"regex": "b+a"})
        with pytest.raises(RequestTimeout):
            await both.engine.generate("Go on", num_return_sequences=8, timeout=0.02, **ENDLESS)


async def test_closing_the_prefill_engine_reaches_the_peer(tiny):
    async with split(tiny, {}) as both, AsyncExitStack() as later:
        async with PrefillSide.open(tiny, lambda _: both.peers, **SETTINGS) as side:
            stream = await later.enter_async_context(side.engine.stream("Go on", **ENDLESS))
            await anext(stream)
        with pytest.raises(EngineClosed):
            await stream.result()
        assert 0 < (await until_idle(both.peers[0].engine)).output_tokens < 900


def updated(**changes):
    return lambda progress: Progress([replace(progress.updates[0], **changes)])


def offered(**changes):
    return spoiled(Offer, lambda offer: replace(offer, **changes))


def catalog_with(old, new):
    return spoiled(
        bytes, lambda piece: piece.replace(old, new, 1) if piece.startswith(b'{"items"') else piece
    )


SPOILED = [
    ("greedy", spoiled(bytes, lambda piece: piece[:-1]), "slabs of"),
    ("greedy", spoiled(bytes, lambda piece: piece * 2), "slabs of"),
    ("greedy", spoiled(bytes, lambda piece: b""), "slabs of"),
    ("greedy", spoiled(BlocksWanted, lambda _: BlocksWanted([[4]])), "does not have"),
    ("greedy", spoiled(BlocksWanted, lambda _: BlocksWanted([[-1]])), "does not have"),
    ("greedy", spoiled(BlocksWanted, lambda _: BlocksWanted([[0, 0]])), "does not have"),
    ("greedy", spoiled(BlocksWanted, lambda _: BlocksWanted([[0], [0]])), "does not have"),
    ("greedy", spoiled(BlocksWanted, lambda _: Progress([])), "in place of BlocksWanted"),
    ("greedy", spoiled(Progress, updated(index=1)), "not running"),
    ("greedy", spoiled(Progress, updated(logprobs=[])), "another number"),
    ("greedy", spoiled(Progress, updated(token_ids=[VOCAB_SIZE], logprobs=[0])), "the model lacks"),
    ("greedy", spoiled(Progress, updated(token_ids=[1] * 24, logprobs=[0] * 24)), "more tokens"),
    ("greedy", spoiled(Progress, lambda each: Progress(each.updates * 2)), "twice"),
    ("scores", spoiled(Progress, lambda each: Progress(each.updates, np.zeros(3))), "hidden state"),
    ("beams", spoiled(Progress, lambda each: Progress(each.updates[1:])), "a part"),
    ("greedy", offered(prompt=[VOCAB_SIZE]), "token ids"),
    ("greedy", offered(prompt=[1] * 5000), "5,000 tokens"),
    ("greedy", offered(outputs={0: (VOCAB_SIZE,)}), "token ids"),
    ("greedy", offered(outputs={0: (1,) * 24}), "no room for more"),
    ("greedy", offered(outputs={1: (1,)}), "request's sequences"),
    ("greedy", offered(ended=frozenset([0])), "one has to go on"),
    ("greedy", spoiled(Offer, lambda o: replace(o, sender=replace(o.sender, weights="0"))), "in weights"),
    ("greedy", spoiled(Offer, lambda o: replace(o, sender=replace(o.sender, kernels="new"))), "in kernels"),
    ("vectors", offered(spans=[(0, 2**40)]), "fit the prompt"),
    ("vectors", offered(spans=[(0, 29)]), "more than"),
    ("vectors", offered(spans=[(0, 31)]), "have come for the spans"),
    ("vectors", offered(spans=[(3, 20), (61, 10)]), "the prompt's last"),
    ("catalog", catalog_with(b'"items": 6', b'"items": 6000000000'), "malformed"),
    ("catalog", catalog_with(b'"a", ', b""), "5 ids for 6 items"),
    ("catalog", catalog_with(b'"a"', b'"z"'), "is of version"),
]


async def test_a_message_with_wrong_sizes_is_refused_and_harms_nobody(tiny, answers, caplog):
    caplog.set_level(logging.WARNING, "headrace")
    async with split(tiny, {"prefix_cache": False}) as both:
        for kind, change, refusal in SPOILED:
            caplog.clear()
            both.peers[0].change = change
            assert Answer.of(await CALLS[kind].on(both.engine)) == answers[kind], refusal
            assert [refusal in record.error for record in failovers(caplog)] == [True], caplog.text
        both.peers[0].change = lambda message: message
        assert Answer.of(await CALLS["greedy"].on(both.engine)) == answers["greedy"]
        assert both.totals.failovers == len(SPOILED)


async def test_blocks_of_a_refused_request_are_not_cached(tiny, answers):
    async with split(tiny, {}) as both:
        both.peers[0].change = spoiled(bytes, lambda piece: piece[:-1])
        await CALLS["greedy"].on(both.engine)
        assert (await until_idle(both.peers[0].engine)).blocks_cached == 0
