"""The `system_fingerprint` changes with all that decides a request's bits, and with nothing else."""

import json
import shutil
from dataclasses import asdict

import pytest
import torch

from headrace.models.kernels.native import kernels as native
from headrace.models.loading.digest import tensor_digest
from headrace.models.loading.weights import Weights
from headrace.pipeline import Engine, EngineInfo, LoadError
from support.checkpoints import random_model, save


async def fingerprint(folder, **settings):
    async with Engine.open(folder, **{"kv_cache_tokens": 256} | settings) as engine:
        return engine.info.system_fingerprint


def edited(folder, copy, file, **changes):
    path = shutil.copytree(folder, copy) / file
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    return copy


async def test_what_changes_no_bit_leaves_it(tiny, tmp_path):
    own = await fingerprint(tiny)
    assert own.startswith("fp_")
    for settings in (
        {"instruction_level": "portable", "threads": 3},
        {"max_model_len": 100, "max_step_tokens": 17, "steps_in_flight": 1, "prefix_cache": False},
        {"speculate": "ngram", "kv_cache_tokens": 512},
    ):
        assert await fingerprint(tiny, **settings) == own
    assert await fingerprint(save(random_model(), tmp_path / "shards", max_shard_size="40KB")) == own
    assert await fingerprint(edited(tiny, tmp_path / "noted", "config.json", attention_dropout=0.1)) == own


async def test_what_decides_bits_changes_it(tiny, tmp_path, monkeypatch):
    rope = {"rope_type": "default", "rope_theta": 500.0}
    found = [
        await fingerprint(tiny),
        await fingerprint(tiny, dtype="bfloat16"),
        await fingerprint(tiny, dtype="bfloat16", fixed_point=False),
        await fingerprint(tiny, quantize="int8"),
        await fingerprint(edited(tiny, tmp_path / "epsilon", "config.json", rms_norm_eps=0.1)),
        await fingerprint(edited(tiny, tmp_path / "rope", "config.json", rope_parameters=rope)),
        await fingerprint(edited(tiny, tmp_path / "end", "generation_config.json", eos_token_id=5)),
        await fingerprint(edited(tiny, tmp_path / "defaults", "generation_config.json", top_k=5)),
    ]
    monkeypatch.setattr(native, "_VERSION", 0)
    found.append(await fingerprint(tiny))
    assert len(set(found)) == len(found)


async def test_it_is_null_where_the_kernels_promise_nothing(tiny):
    async with Engine.open(tiny, kv_cache_tokens=256, kernels="reference") as engine:
        assert engine.info.system_fingerprint is None
        await engine.update_weights(tiny)
        assert (await engine.generate("Hi", max_new_tokens=1)).system_fingerprint is None


@pytest.mark.parametrize("model_type", ["llama", "gpt2", "glm4_moe", "qwen3_5_text"])
async def test_one_number_of_any_tensor_changes_it(tmp_path, model_type):
    model = random_model(model_type)
    async with Engine.open(save(model, tmp_path), kv_cache_tokens=2048) as engine:
        seen = {engine.info.system_fingerprint}
        for name, parameter in model.named_parameters():
            parameter.data.view(-1)[-1] += 1
            await engine.update_weights(model.state_dict())
            assert engine.info.system_fingerprint not in seen, name
            seen.add(engine.info.system_fingerprint)


@pytest.mark.parametrize("settings", [{"dtype": "bfloat16"}, {"quantize": "int8"}], ids=str)
async def test_it_follows_the_weights_however_they_arrive(tiny, tmp_path, settings):
    trained = random_model(seed=1).bfloat16()
    expected = await fingerprint(save(trained, tmp_path), **settings)
    async with Engine.open(tiny, kv_cache_tokens=256, **settings) as engine:
        first = engine.info.system_fingerprint
        async with engine.stream("Hi", max_new_tokens=2) as before:
            await engine.update_weights(trained.float().state_dict())
            assert before.system_fingerprint == (await before.result()).system_fingerprint == first
        after = await engine.generate("Hi", max_new_tokens=2)
        assert after.system_fingerprint == engine.info.system_fingerprint == expected != first
        await engine.update_weights(tiny)
    assert engine.info.system_fingerprint == first


async def test_weights_that_were_partly_loaded_have_none(engine, tiny, monkeypatch):
    monkeypatch.setattr(Weights, "fill", lambda *_: 1 / 0)
    with pytest.raises(LoadError, match="partly"):
        await engine.update_weights(tiny)
    assert engine.info.system_fingerprint is None


async def test_info_can_be_built_and_compared_without_it(engine):
    fields = asdict(engine.info)
    assert fields.pop("system_fingerprint")
    assert EngineInfo(**fields) == engine.info


def test_a_large_tensor_is_hashed_whole_in_any_layout():
    tensor = torch.arange(3000 * 1000, dtype=torch.float32).view(3000, 1000)
    own = tensor_digest(tensor)
    assert tensor_digest(tensor.T.contiguous().T) == own
    tensor[-1, -1] = 0
    assert tensor_digest(tensor) != own
