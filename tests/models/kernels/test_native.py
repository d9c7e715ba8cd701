"""What only the native set has: records shared with C++, raw addresses, and recorded programs."""

from importlib import import_module

import pytest
import torch

from headrace.models.kernels.interface import ForwardOutputs
from headrace.models.kernels.native import NativeKernels, supported_levels
from headrace.models.kernels.native.memory import Arena
from headrace.models.step.limits import BLOCK_TOKENS, StepLimits
from headrace.models.step.records import DRAW, SAMPLE
from support.checkpoints import random_model, random_tokens
from support.kernels import Bench, new_row, noise


def test_the_native_kernels_are_built():
    """Without them every case that runs once for each level would be skipped."""
    assert supported_levels()[-1:] == ["portable"]


@pytest.mark.parametrize("level", supported_levels())
def test_records_have_the_same_size_in_python_and_cpp(level):
    """The order of their fields is held by the sampling tests, which set and read each one."""
    module = import_module(f"headrace.models.kernels.native._{level}")
    assert module.BLOCK_TOKENS == BLOCK_TOKENS
    assert DRAW.itemsize == module.DRAW_BYTES
    assert SAMPLE.itemsize == module.SAMPLE_BYTES


@pytest.mark.parametrize("x", [noise(4, 8).double(), noise(8, 4).T], ids=["dtype", "strides"])
def test_a_tensor_that_cpp_would_misread_is_refused(x):
    bench = Bench(NativeKernels("portable", torch.float32, 1), torch.float32)
    with pytest.raises(TypeError, match=r"contiguous torch\.float32"):
        bench.kernels.linear(x, bench.matrix(noise(3, 8)))


def test_an_arenas_tensors_are_zeroed_aligned_and_apart():
    arena = Arena()
    tensors = [arena.zeros(size, dtype=torch.uint8) for size in (1, 65, 40 << 20, 40 << 20, 64 << 20, 3)]
    for tensor in tensors:
        assert tensor.data_ptr() % 64 == 0
        assert not tensor[[0, -1]].any()
        tensor[[0, -1]] = 1


@pytest.mark.parametrize("model_type", ["qwen3", "gpt2"])
def test_a_compiled_forward_has_the_bits_of_the_plain_one(invariant_set, dtype, model_type):
    bench, source = invariant_set.bench(dtype), random_model(model_type)
    kernels = bench.kernels
    model = bench.decoder(source.config, 64)
    model.weights.load(source.state_dict(), lambda share: None)

    def forward_with_a_cache():
        cache = kernels.new_cache(len(model.layers), 4, model.cache_specs[0].heads)

        def forward(batch):
            hidden = model.forward(batch, [cache])
            return ForwardOutputs(hidden, kernels.linear(kernels.pick(hidden, batch), model.head))

        return forward

    plain = forward_with_a_cache()
    compiled = kernels.compile(forward_with_a_cache(), StepLimits(tokens=30, rows=4, context=64, hidden=72))
    for batch in (
        bench.batch([new_row(0, tuple(random_tokens(30)), (2, 0))]),
        bench.batch([new_row(30, (7,), (2, 0)), new_row(0, (1, 2, 3), (1,))], logit_tokens=[0, 3]),
    ):
        for found, expected in zip(compiled(batch), plain(batch), strict=True):
            assert torch.equal(found[: len(expected)], expected)
