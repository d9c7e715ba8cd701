"""int8 weights: the kernels against the weights that the integers stand for, and whole engines."""

from functools import partial

import pytest
import torch

from headrace.models.kernels.native import NativeKernels, supported_levels
from headrace.models.kernels.reference import ReferenceKernels
from headrace.models.layers import Matrix
from headrace.models.quantization.int8 import quantize, store
from headrace.pipeline import Engine, LoadError
from support.checkpoints import random_model, random_tokens, save
from support.interpreter import HAS_TRITON, TRITON_DEVICE
from support.kernels import REFERENCE, Bench, assert_rows_close, factors, new_row, noise
from support.sameness import Call, assert_same_answers

SETS = {level: partial(NativeKernels, level, torch.bfloat16, 2) for level in supported_levels()}
SETS["reference"] = partial(ReferenceKernels, torch.device("cpu"), torch.float32)
if HAS_TRITON:
    from headrace.models.kernels.triton import TritonKernels

    SETS["triton"] = partial(TritonKernels, TRITON_DEVICE, torch.float32)


@pytest.fixture(params=SETS)
def bench(request):
    return Bench(SETS[request.param](int8=True), torch.float32)


def both_matrices(bench, weight, bias=None, **activation):
    """In int8, and in float32 what that stands for."""
    columns, depth = weight.shape
    rooms = {"data": bench.kernels.new_matrix(columns, depth), "scales": bench.put(torch.empty(columns))}
    matrix = Matrix(**rooms, bias=bench.put(bias), columns=columns, depth=depth, **activation)
    store(bench.kernels, matrix, weight)
    values, scales = quantize(weight)
    return matrix, REFERENCE.bench().matrix(values * scales[:, None], bias, **activation)


def test_no_weight_moves_by_more_than_half_a_step():
    weight = noise(5000, 9) * torch.logspace(-6, 3, 5000)[:, None]
    weight[7] = 0
    values, scales = quantize(weight)
    assert ((values * scales[:, None] - weight).abs() <= weight.abs().amax(1, keepdim=True) / 253.9).all()


@pytest.mark.parametrize(("columns", "depth"), [(134, 33), (70, 2101)])
@pytest.mark.parametrize("activation", [{}, {"activation": "silu", "gated": True}], ids=["plain", "gated"])
def test_linear(bench, columns, depth, activation):
    matrix, plain = both_matrices(bench, noise(columns, depth) / 8, noise(columns, seed=1), **activation)
    x = factors(270 if depth < 100 else 20, depth, seed=2)
    whole = bench.kernels.linear(bench.activations(x), matrix)
    assert_rows_close(whole, REFERENCE.bench().kernels.linear(x, plain))
    for rows in (1, 5) if bench.kernels.name == "native" else ():  # These widen in registers.
        assert torch.equal(bench.kernels.linear(x[:rows], matrix), whole[:rows])


def test_embed(bench):
    (tokens, plain_tokens), (places, plain_places) = (
        both_matrices(bench, noise(rows, 37)) for rows in (131, 20)
    )
    found = bench.kernels.embed(bench.batch([new_row(3, (0, 130, 64), (0,))]), tokens, places)
    assert_rows_close(found, plain_tokens.data[[0, 130, 64]] + plain_places.data[3:6])


@pytest.mark.parametrize("model_type", ["llama", "gpt2", "qwen3_moe"])
async def test_an_engine_stays_near_its_unquantised_self(tmp_path, model_type):
    folder, scores = save(random_model(model_type), tmp_path), {}
    settings = {
        "plain": {},
        "native": {"quantize": "int8"},
        "reference": {"quantize": "int8", "kernels": "reference"},
    }
    for name, own in settings.items():
        async with Engine.open(folder, device="cpu", **own) as engine:
            result = await engine.generate(random_tokens(200), max_new_tokens=0, prompt_logprobs=True)
            scores[name] = torch.tensor(result.prompt_logprobs[1:])
    for name in ("native", "reference"):
        assert 0 < (scores[name] - scores["plain"]).abs().median() < scores["plain"].std() / 20


async def test_same_answers_under_any_load(tiny):
    calls = [
        Call(random_tokens(40, seed), seed=seed, max_new_tokens=40, ignore_eos=True) for seed in range(3)
    ]
    await assert_same_answers(tiny, calls, tight_cache_tokens=128, quantize="int8")


async def test_float32_is_refused_on_the_native_kernels(tiny):
    with pytest.raises(LoadError, match="int8 weights need bfloat16"):
        async with Engine.open(tiny, quantize="int8", dtype="float32", device="cpu"):
            pass
