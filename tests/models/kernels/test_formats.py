"""Weight formats: the kernels against the weights that a format's tensors stand for."""

from dataclasses import dataclass

import pytest
import torch

from headrace.models.cache.groups import CacheGroup
from headrace.models.cache.memory import new_cache
from headrace.models.errors import LoadError
from headrace.models.quantization.formats import Unquantized
from headrace.models.quantization.int8 import Int8
from support.checkpoints import random_model, random_tokens
from support.kernels import KERNEL_SETS, REFERENCE, assert_rows_close, factors, new_row, noise


def both_matrices(bench, weight, bias=None, **activation):
    """Returns the matrix in int8, and in float32 what that stands for."""
    decoded = Int8().decode(Int8().encode(weight))
    matrix = bench.matrix(weight, bias, weight_format=Int8(), **activation)
    return matrix, REFERENCE.bench().matrix(decoded, bias, **activation)


every_set = pytest.mark.parametrize("kernel_set", [REFERENCE, *KERNEL_SETS], ids=str)


@every_set
@pytest.mark.parametrize(("columns", "depth"), [(134, 33), (70, 2101)])
@pytest.mark.parametrize("activation", [{}, {"activation": "silu", "gated": True}], ids=["plain", "gated"])
def test_int8_linear(kernel_set, columns, depth, activation):
    bench = kernel_set.bench()
    matrix, plain = both_matrices(bench, noise(columns, depth) / 8, noise(columns, seed=1), **activation)
    x = factors(270 if depth < 100 else 20, depth, seed=2)
    whole = bench.kernels.linear(bench.activations(x), matrix)
    assert_rows_close(whole, REFERENCE.bench().kernels.linear(x, plain))
    for rows in (1, 5) if bench.kernels.name == "native" else ():  # These widen in registers.
        assert torch.equal(bench.kernels.linear(x[:rows], matrix), whole[:rows])


@every_set
def test_int8_embed(kernel_set):
    bench = kernel_set.bench()
    (tokens, plain_tokens), (places, plain_places) = (
        both_matrices(bench, noise(rows, 37)) for rows in (131, 20)
    )
    found = bench.kernels.embed(bench.batch([new_row(3, (0, 130, 64), (0,))]), tokens, places)
    expected = plain_tokens.tensors["values"][[0, 130, 64]] + plain_places.tensors["values"][3:6]
    assert_rows_close(found, expected)


def logits_of(bench, model, tensors):
    model.weights.load(tensors, lambda share: None)
    caches = [new_cache(bench.kernels, CacheGroup(spec, 2), len(model.layers)) for spec in model.cache_specs]
    hidden = model.forward(bench.batch([new_row(0, tuple(random_tokens(20)), (1, 0))]), caches)
    return bench.kernels.linear(hidden, model.head)


@every_set
@pytest.mark.parametrize("model_type", ["llama", "qwen3_moe"])
def test_one_model_mixes_formats(kernel_set, oracle, model_type):
    source, bench = random_model(model_type, num_hidden_layers=1), kernel_set.bench()
    half, formats = Unquantized(kernel_set.dtypes[1]), {}

    def choose_format(name, depth):
        by_layer = {"embed_tokens": Int8(), "down_proj": Int8(), "gate_proj": half, "up_proj": half}
        by_layer |= dict.fromkeys(["q_proj", "k_proj", "v_proj"], Int8())
        formats[name] = by_layer.get(name.rpartition(".")[2], Unquantized(torch.float32))
        return formats[name]

    model = bench.decoder(source.config, 32, choose_format)
    attention = model.layers[0].mixer
    assert (attention.qkv.format, attention.out.format) == (Int8(), Unquantized(torch.float32))
    assert half in formats.values()
    found = logits_of(bench, model, source.state_dict())

    def rounded(name, weight):
        layer = name.removeprefix("model.").removesuffix(".weight")
        # transformers fuses the experts' matrices.
        layer = layer.replace("experts.gate_up_proj", "experts.0.gate_proj")
        chosen = formats.get(layer.replace("experts.down_proj", "experts.0.down_proj"))
        if chosen is None:
            return weight
        return chosen.decode(chosen.encode(weight.flatten(0, -2))).view_as(weight)

    decoded = {name: rounded(name, weight) for name, weight in source.state_dict().items()}
    expected = logits_of(oracle, oracle.decoder(source.config, 32), decoded)
    roundings = int(bench.kernels.name == "native")  # Narrow formats are multiplied in fixed point.
    assert_rows_close(found, expected, roundings=roundings)


@dataclass(frozen=True)
class Signs:
    """A format that no kernel knows: a sign for each weight, and a size for each row."""

    def empty(self, columns, depth, device):
        return {"negative": torch.empty(columns, depth, dtype=torch.bool), "sizes": torch.empty(columns, 1)}

    def encode(self, weight):
        return {"negative": weight < 0, "sizes": weight.abs().mean(1, keepdim=True)}

    def decode(self, encoded):
        return torch.where(encoded["negative"], -encoded["sizes"], encoded["sizes"])


def test_the_reference_set_runs_a_new_format_from_its_class_alone(oracle):
    x, weight = noise(3, 20), noise(7, 20, seed=1)
    found = oracle.kernels.linear(x, oracle.matrix(weight, weight_format=Signs()))
    assert_rows_close(found, x @ (weight.sign() * weight.abs().mean(1, keepdim=True)).T)


def test_a_format_without_kernels_is_refused_by_name(kernel_set):
    with pytest.raises(LoadError, match="Signs"):
        kernel_set.bench().matrix(noise(7, 20), weight_format=Signs())
