"""int4 weights: their rounding, against llama.cpp's Q4_0, and whole engines."""

import subprocess
import sys

import gguf
import pytest
import torch
from safetensors.torch import load_file, save_file

from headrace.models.quantization import int4
from headrace.models.quantization.int4 import Int4, int4_format
from headrace.models.quantization.int8 import Int8
from headrace.pipeline import Engine
from support.checkpoints import random_model, random_tokens, save
from support.instructions import ENVIRONMENTS
from support.kernels import noise
from support.sameness import Call, assert_same_answers

SIZES = {
    "llama": {"hidden_size": 96, "intermediate_size": 288, "head_dim": 16},
    "gpt2": {"n_embd": 96},
    # The experts' last product is no whole number of blocks.
    "qwen3_moe": {"hidden_size": 96, "head_dim": 16},
}
ENCODE = """
import sys
from safetensors.torch import load_file, save_file
from headrace.models.quantization.int4 import Int4
save_file(Int4().encode(load_file(sys.argv[1])["weight"]), sys.argv[2])
"""


def rounded(weight):
    return Int4().decode(Int4().encode(weight))


def as_q4_0(weight):
    kind = gguf.GGMLQuantizationType.Q4_0
    return torch.from_numpy(gguf.dequantize(gguf.quantize(weight.numpy(), kind), kind))


def assert_equal(found, expected):
    assert found.keys() == expected.keys()
    assert all(torch.equal(found[name], expected[name]) for name in expected)


@pytest.mark.parametrize("tails", [1, 1.5])
@pytest.mark.parametrize("depth", [32, 288, 1024])
def test_the_squared_error_is_well_below_that_of_q4_0(depth, tails):
    weight = noise(500, depth).sign() * noise(500, depth).abs() ** tails
    error = (rounded(weight) - weight).square().sum()
    assert error < 0.75 * (as_q4_0(weight) - weight).square().sum()


def test_small_weights_on_loud_inputs_are_kept_closely():
    """Trained layers have such inputs. Weights that were all rounded alike would lose to Q4_0 there."""
    loudness = torch.ones(512)
    loudness[5::50] = 10
    weight = noise(300, 512) / loudness
    ours, theirs = (
        ((each - weight) * loudness).square().sum() for each in (rounded(weight), as_q4_0(weight))
    )
    assert ours < theirs / 2


def test_weights_of_any_size_are_rounded_alike():
    weight = noise(51, 288) * torch.logspace(-25, 30, 51)[:, None]
    weight[7], weight[8, 32:64], weight[45] = 0, 0, 1.2345e30
    error = (rounded(weight) - weight).abs()
    assert (error <= weight.abs().amax(1, keepdim=True) * 2.5 / 16).all()
    assert not error[8, 32:64].any()
    assert not rounded(torch.zeros(1, 32)).any()
    assert rounded(noise(3, 32) * 1e-40).abs().max() < 1e-38


@pytest.mark.parametrize("broken", [torch.nan, torch.inf, -torch.inf, 3e38])
def test_a_broken_weight_spoils_its_own_group_only(broken):
    weight = noise(40, 512)
    weight[3, 300] = broken
    spoilt = torch.zeros(40, 512, dtype=torch.bool)
    spoilt[3, 256:] = True
    found = rounded(weight)
    assert torch.equal(~found.isfinite(), spoilt)
    assert (found - weight)[~spoilt].abs().max() < 0.5


def test_only_the_values_decide_the_bits(monkeypatch):
    weight = (noise(70, 288) * noise(288).exp()).half()
    expected = Int4().encode(weight)
    for same in (weight.double(), weight.T.contiguous().T, weight.float().requires_grad_()):
        assert_equal(Int4().encode(same), expected)
    monkeypatch.setattr(int4, "_CHUNK", 1000)
    assert_equal(Int4().encode(weight), expected)


def test_the_bits_do_not_depend_on_the_hosts_instructions(tmp_path):
    weight, path = noise(400, 800) * noise(800).exp(), tmp_path / "weight"
    weight[1, 1], weight[2], weight[3, ::2] = torch.nan, weight[2] * 1e-39, -0.0
    save_file({"weight": weight}, path)
    command = [sys.executable, "-P", "-c", ENCODE, path, tmp_path / "encoded"]
    subprocess.run(command, env=ENVIRONMENTS["lowest"], check=True)
    assert_equal(load_file(tmp_path / "encoded"), Int4().encode(weight))


def test_layers_get_their_own_formats():
    assert int4_format("layers.0.mlp.up_proj", 96) == Int4()
    assert int4_format("layers.0.mlp.up_proj", 100) == Int8()
    assert int4_format("embed_tokens", 96) == int4_format("lm_head", 96) == Int8()
    assert sum(each.nbytes for each in Int4().encode(noise(1, 2048)).values()) * 8 / 2048 == 4.625


@pytest.mark.parametrize("model_type", SIZES)
async def test_an_engine_stays_near_its_unquantised_self(tmp_path, model_type):
    folder, scores = save(random_model(model_type, **SIZES[model_type]), tmp_path), {}
    settings = {
        "plain": {},
        "int8": {"quantize": "int8"},
        "native": {"quantize": "int4"},
        "reference": {"quantize": "int4", "kernels": "reference", "dtype": "float32"},
    }
    for name, own in settings.items():
        async with Engine.open(folder, device="cpu", **own) as engine:
            assert engine.info.quantize == own.get("quantize")
            result = await engine.generate(random_tokens(200), max_new_tokens=0, prompt_logprobs=True)
            scores[name] = torch.tensor(result.prompt_logprobs[1:])
    errors = {name: (each - scores["plain"]).abs().median() for name, each in scores.items()}
    # A step of 4 bits is 16 times one of 8.
    assert 2 * errors["int8"] < errors["native"] < 16 * errors["int8"]
    assert (scores["native"] - scores["reference"]).abs().median() < errors["reference"] / 4


async def test_same_answers_under_any_load(tmp_path):
    folder = save(random_model(**SIZES["llama"]), tmp_path)
    calls = [
        Call(random_tokens(40, seed), seed=seed, max_new_tokens=40, ignore_eos=True) for seed in range(3)
    ]
    await assert_same_answers(folder, calls, tight_cache_tokens=128, quantize="int4")
