"""Encoding beside other requests: what is shared, what keeps moving, and how it ends early."""

import asyncio
import time

import pytest
import torch

from headrace.pipeline import Engine, EngineClosed, RequestFailed, RequestTimeout
from headrace.pipeline.admission.prompts import image_features
from support.pictures import TILE_TOKENS, ask, data_url, noise, url_part

GREEDY = {"temperature": 0, "max_new_tokens": 4}


class Endless(list):
    """An encoder's pieces, which begin with idle ones for as long as `held` is set."""

    def __init__(self, engine):
        encoder = engine._core.loaded.images._encoder
        super().__init__(encoder.pieces)
        encoder.pieces = self
        self.held, self.begun = True, asyncio.Event()

    def __iter__(self):
        self.begun.set()
        deadline = time.monotonic() + 60
        while self.held:
            assert time.monotonic() < deadline, "the encoder was never let go"
            yield lambda value: value
        yield from super().__iter__()


async def test_a_picture_is_encoded_once_for_each_detail_and_salt(viewer, encoded):
    prompts = [ask(noise(), "One"), ask("Two", url_part(data_url(noise()))), ask(noise(), noise())]
    await asyncio.gather(*(viewer.generate(prompt, **GREEDY) for prompt in prompts))
    await viewer.generate(ask("Later", noise()), **GREEDY)
    assert len(encoded) == 1
    await viewer.generate(ask(url_part(data_url(noise()), detail="low")), **GREEDY)
    await viewer.generate(ask(noise()), cache_salt="another", **GREEDY)
    assert len(encoded) == 3


async def test_the_longest_unused_features_go_first(viewer, encoded, monkeypatch):
    monkeypatch.setattr(
        image_features, "CACHE_BYTES", 2 * 7 * TILE_TOKENS * 72 * 4
    )  # Two pictures of seven tiles.
    for seed in (0, 1, 0, 2, 0, 1):
        await viewer.generate(ask(noise(seed)), **GREEDY)
    assert encoded == [noise(seed) for seed in (0, 1, 2, 1)]


async def test_company_changes_no_bits(viewer):
    prompts = [ask(noise(seed, (40 + 30 * seed, 60)), "Well?") for seed in range(4)]
    together = await asyncio.gather(*(viewer.generate(prompt, **GREEDY) for prompt in prompts))
    for prompt, result in zip(prompts, together, strict=True):
        assert (await viewer.generate(prompt, cache_salt="alone", **GREEDY)).sequences == result.sequences


async def test_others_finish_during_an_encoding_which_keeps_its_own_pixels(viewer):
    expected = await viewer.generate(ask(noise()), **GREEDY)
    pieces, image = Endless(viewer), noise()
    slow = asyncio.create_task(viewer.generate(ask(noise(1)), **GREEDY))
    await pieces.begun.wait()
    waiting = asyncio.create_task(viewer.generate(ask(image), cache_salt="anew", **GREEDY))
    assert (await viewer.generate("Text", ignore_eos=True, **GREEDY)).usage.output_tokens == 4
    assert (await viewer.generate(ask(noise()), **GREEDY)).sequences == expected.sequences
    assert not slow.done()
    image.paste("black", (0, 0, 50, 30))
    pieces.held = False
    assert (await waiting).sequences == expected.sequences != (await slow).sequences


async def test_a_twin_outlives_a_cancelled_and_a_late_encoding(viewer):
    expected = await viewer.generate(ask(noise()), cache_salt="before", **GREEDY)
    pieces = Endless(viewer)
    with pytest.raises(RequestTimeout):
        await viewer.generate(ask(noise()), timeout=0.05)
    pieces.begun.clear()
    first, twin = (asyncio.create_task(viewer.generate(ask(noise()), **GREEDY)) for _ in range(2))
    await pieces.begun.wait()
    first.cancel()
    with pytest.raises(asyncio.CancelledError):
        await first
    pieces.held = False
    assert (await twin).sequences == expected.sequences


async def test_closing_answers_those_that_encode_and_those_that_wait(seeing):
    async with Engine.open(seeing, kv_cache_tokens=1024) as engine:
        pieces = Endless(engine)
        tasks = [asyncio.create_task(engine.generate(ask(noise(seed)))) for seed in range(3)]
        await pieces.begun.wait()
    assert [type(error) for error in await asyncio.gather(*tasks, return_exceptions=True)] == [
        EngineClosed
    ] * 3


async def test_pieces_have_all_threads_and_a_failing_one_fails_only_its_request(seeing):
    def failing(value):
        raise MemoryError(f"on {torch.get_num_threads()} threads")

    async with Engine.open(seeing, kv_cache_tokens=1024, threads=3) as engine:
        pieces = engine._core.loaded.images._encoder.pieces
        pieces.append(failing)
        with pytest.raises(RequestFailed, match="on 3 threads"):
            await engine.generate(ask(noise()))
        pieces.pop()
        assert (await engine.generate(ask(noise()), max_new_tokens=1)).usage.output_tokens == 1
