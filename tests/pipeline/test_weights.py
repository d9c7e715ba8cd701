import asyncio
import threading

import pytest
import torch

from headrace.models.loading.weights import Weights
from headrace.pipeline import Engine, EngineClosed, LoadError, RequestFailed
from support.checkpoints import random_model, random_tokens, save
from support.steering import Gate
from support.waiting import until

PROMPT = random_tokens(70)  # Several blocks, so that a stale prefix cache would show.


async def answer(engine, **options):
    result = await engine.generate(PROMPT, max_new_tokens=20, seed=1, ignore_eos=True, **options)
    return result.weights_version, result.sequences[0].logprobs


async def fresh_answer(folder, **settings):
    async with Engine.open(folder, kv_cache_tokens=1024, **settings) as engine:
        return (await answer(engine))[1]


async def until_draining(engine):
    await until(engine._core._weights._lock.locked)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    return save(random_model(seed=1), tmp_path_factory.mktemp("trained"))


@pytest.mark.parametrize(
    ("model_type", "overrides", "settings"),
    [
        ("llama", {"tie_word_embeddings": True}, {"dtype": "bfloat16"}),
        ("qwen2", {}, {"kernels": "reference"}),
        ("gpt2", {}, {}),
    ],
)
async def test_each_form_of_update_equals_a_fresh_engine(tmp_path, model_type, overrides, settings):
    models = [random_model(model_type, seed=seed, **overrides) for seed in (0, 1)]
    folders = [save(model, tmp_path / str(index)) for index, model in enumerate(models)]
    expected = [await fresh_answer(folder, **settings) for folder in folders]
    async with Engine.open(folders[0], kv_cache_tokens=1024, **settings) as engine:
        assert await answer(engine) == (0, expected[0])
        assert await engine.update_weights(folders[1]) == 1
        assert engine.stats().blocks_cached == 0
        assert await answer(engine) == (1, expected[1])
        await engine.update_weights(models[0].state_dict(), version="step-2")
        assert await answer(engine) == ("step-2", expected[0])
        await engine.update_weights(models[1].named_parameters(prefix="module"), version=30)
        with torch.no_grad():  # Training goes on, and the engine has its own copy.
            for parameter in models[1].parameters():
                parameter.zero_()
        assert await answer(engine) == (30, expected[1])


async def test_running_requests_finish_on_the_old_weights_and_new_ones_wait(engine, trained):
    before = await answer(engine)
    with Gate() as gate:
        running = asyncio.create_task(answer(engine, logits_processors=[gate]))
        await gate.reached.wait()
        update = asyncio.create_task(engine.update_weights(trained))
        await until_draining(engine)
        held = asyncio.create_task(answer(engine))
    assert await asyncio.gather(running, update, held) == [before, 1, (1, await fresh_answer(trained))]


async def test_a_refused_update_changes_nothing(engine, tmp_path):
    before, good, name = await answer(engine), random_model(seed=1).state_dict(), "model.norm.weight"
    for weights, cause in [
        ({key: value for key, value in good.items() if key != name}, "no tensor 'norm.weight'"),
        (good | {name: torch.ones(3)}, r"is \(3,\)"),
        (good | {name: good[name].to("meta")}, "without data"),
        (good | {"lora_A.weight": torch.ones(3)}, "no place for"),
        (random_model().parameters(), "not a name and a tensor"),
        (random_model(), "state_dict"),
        (tmp_path / "absent", "has no model.safetensors"),
        (save(random_model(rms_norm_eps=0.1), tmp_path), "rms_norm_eps"),
    ]:
        with pytest.raises(LoadError, match=cause):
            await engine.update_weights(weights)
    assert await answer(engine) == before


async def test_an_update_that_is_cancelled_as_it_waits_changes_nothing(engine, trained):
    before = await answer(engine)
    with Gate() as gate:
        running = asyncio.create_task(answer(engine, logits_processors=[gate]))
        await gate.reached.wait()
        update = asyncio.create_task(engine.update_weights(trained))
        await until_draining(engine)
        update.cancel()
    assert [await running, await answer(engine), update.cancelled()] == [before, before, True]


async def test_an_update_that_is_cancelled_as_it_loads_is_completed(engine, trained, monkeypatch):
    expected, fill, loop = await fresh_answer(trained), Weights.fill, asyncio.get_running_loop()
    cancelled = threading.Event()

    def cancel(share):
        loop.call_soon_threadsafe(lambda: (update.cancel(), cancelled.set()))
        cancelled.wait()

    monkeypatch.setattr(Weights, "fill", lambda self, tensors, progress: fill(self, tensors, cancel))
    update = asyncio.create_task(engine.update_weights(trained))
    await asyncio.wait([update])
    assert (update.cancelled(), await answer(engine)) == (True, (1, expected))


async def test_half_loaded_weights_serve_nobody_until_an_update_succeeds(engine, trained, monkeypatch):
    def fail(share):
        raise MemoryError

    with monkeypatch.context() as patch:
        fill = Weights.fill
        patch.setattr(Weights, "fill", lambda self, tensors, progress: fill(self, tensors, fail))
        with pytest.raises(LoadError, match="partly loaded"):
            await engine.update_weights(trained)
    with pytest.raises(RequestFailed, match="incomplete"):
        await answer(engine)
    await engine.update_weights(trained)
    assert await answer(engine) == (1, await fresh_answer(trained))


async def test_closing_the_engine_ends_an_update_that_waits(tiny, trained):
    async with Engine.open(tiny, kv_cache_tokens=1024) as engine:
        with Gate() as gate:
            running = asyncio.create_task(answer(engine, logits_processors=[gate]))
            await gate.reached.wait()
            update = asyncio.create_task(engine.update_weights(trained))
            await until_draining(engine)
    outcomes = await asyncio.gather(running, update, return_exceptions=True)
    assert [type(each) for each in outcomes] == [EngineClosed, EngineClosed]
