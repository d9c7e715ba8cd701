"""Every architecture against transformers, on tiny checkpoints with every parameter randomised."""

from dataclasses import replace
from functools import cache

import pytest
import torch

from headrace.models.architectures import ARCHITECTURES, rotary
from headrace.models.architectures.decoder import Decoder
from headrace.models.kernels.native import supported_levels
from headrace.pipeline import Engine
from support.checkpoints import random_model, random_tokens, save
from support.distributions import FILTERS, chi_square_tail, exact_distribution

TOLERANCE = 1e-4
PROMPT = random_tokens(150)


def scaled(rope_type, **parameters):
    return "llama", {"rope_parameters": {"rope_type": rope_type, "rope_theta": 500.0, **parameters}}


_ORIGINAL = {"factor": 4.0, "original_max_position_embeddings": 256}
_SLIDING = {"use_sliding_window": True, "sliding_window": 21, "max_window_layers": 1}
_ODD = {"hidden_size": 35, "intermediate_size": 51, "num_attention_heads": 5, "num_key_value_heads": 1}
VARIANTS = {
    "llama": ("llama", {}),
    "llama-biased-tied": ("llama", {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True}),
    "llama-odd": ("llama", _ODD | {"head_dim": 18, "hidden_act": "gelu_pytorch_tanh", "rms_norm_eps": 0.01}),
    "linear": scaled("linear", factor=4.0),
    "dynamic": scaled("dynamic", factor=4.0),
    "yarn": scaled("yarn", **_ORIGINAL),
    "llama3": scaled("llama3", low_freq_factor=1.0, high_freq_factor=4.0, **_ORIGINAL),
    "longrope": scaled("longrope", short_factor=[1, 1.2, 1.5, 2, 2.5, 3], long_factor=[4] * 6, **_ORIGINAL),
    "mistral": ("mistral", {"sliding_window": 21}),
    "mistral-unwindowed": ("mistral", {"sliding_window": None}),
    "qwen2": ("qwen2", {}),
    "qwen2-sliding": ("qwen2", _SLIDING),
    "qwen3": ("qwen3", {"head_dim": 20}),
    "qwen3-biased-sliding": ("qwen3", _SLIDING | {"attention_bias": True}),
    "gpt2": ("gpt2", {}),
    "gpt2-odd": ("gpt2", {"n_embd": 35, "n_head": 5, "n_inner": 51, "tie_word_embeddings": False}),
    "gpt2-scaled": ("gpt2", {"scale_attn_weights": False, "scale_attn_by_inverse_layer_idx": True}),
}


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    """Gives a variant's model in transformers, and its folder."""

    @cache
    def make(variant, **options):
        model_type, overrides = VARIANTS[variant]
        model = random_model(model_type, **overrides)
        return model, save(model, tmp_path_factory.mktemp(variant), tokenizer=False, **options)

    return make


def small_engine(folder, **settings):
    return Engine.open(
        folder, **{"kv_cache_tokens": 512, "max_step_tokens": 64, "max_step_rows": 2} | settings
    )


async def worst_error(model, folder, **settings):
    """Over the actual token and the 20 likeliest, at every position of chunked prefill and decode."""
    async with small_engine(folder, **settings) as engine:
        result = await engine.generate(
            PROMPT, max_new_tokens=6, ignore_eos=True, seed=0, prompt_logprobs=True, top_logprobs=20
        )
    (sequence,) = result.sequences
    tokens = PROMPT + sequence.token_ids
    with torch.no_grad():
        expected = model(torch.tensor([tokens[:-1]])).logits[0].float().log_softmax(-1)
    own = zip(tokens[1:], result.prompt_logprobs[1:] + sequence.logprobs, strict=True)
    tops = result.prompt_top_logprobs[1:] + sequence.top_logprobs
    found = torch.tensor([[pair, *top.items()] for pair, top in zip(own, tops, strict=True)])
    return float((found[..., 1] - expected.gather(1, found[..., 0].long())).abs().max())


def test_every_architecture_has_a_variant():
    assert {model_type for model_type, _ in VARIANTS.values()} == set(ARCHITECTURES)


@pytest.mark.parametrize("kernels", ["native", "reference"])
@pytest.mark.parametrize("variant", VARIANTS)
async def test_logprobs_equal_transformers(checkpoint, variant, kernels):
    assert await worst_error(*checkpoint(variant), kernels=kernels) < TOLERANCE


@pytest.mark.parametrize("level", supported_levels())
@pytest.mark.parametrize("variant", ["qwen3-biased-sliding", "gpt2-odd"])
async def test_at_every_instruction_level(checkpoint, variant, level):
    assert await worst_error(*checkpoint(variant), instruction_level=level, threads=3) < TOLERANCE


@pytest.mark.parametrize("kernels", ["native", "reference"])
@pytest.mark.parametrize("variant", ["qwen2", "gpt2"])
async def test_from_shards(checkpoint, variant, kernels):
    model, folder = checkpoint(variant, max_shard_size="40KB")
    assert len(list(folder.glob("*.safetensors"))) > 3
    assert await worst_error(model, folder, kernels=kernels) < TOLERANCE


@pytest.mark.parametrize(
    ("variant", "part", "field"),
    [
        ("llama", "attention", "rotary"),
        ("mistral", "attention", "window"),
        ("qwen2-sliding", "attention", "window"),
        ("qwen3", "attention", "query_norm"),
        ("qwen3", "attention", "key_norm"),
        ("qwen2", "qkv", "bias"),
        ("llama-biased-tied", "out", "bias"),
        ("llama-biased-tied", "up", "bias"),
        ("gpt2", "down", "bias"),
        ("gpt2", "mlp_norm", "bias"),
    ],
)
async def test_the_comparison_notices_a_missing_part(checkpoint, monkeypatch, variant, part, field):
    forward = Decoder.forward

    def mutated(model, *arguments):
        last = model.layers[-1]
        model.layers[-1] = replace(last, **{part: replace(getattr(last, part), **{field: None})})
        return forward(model, *arguments)

    monkeypatch.setattr(Decoder, "forward", mutated)
    assert await worst_error(*checkpoint(variant)) > 100 * TOLERANCE


# `dynamic` scales nothing within the context that Headrace allows it.
@pytest.mark.parametrize("variant", ["linear", "yarn", "llama3", "longrope"])
async def test_the_comparison_notices_a_missing_rotary_scaling(checkpoint, monkeypatch, variant):
    unscaled = 500.0 ** -(torch.arange(0, 12, 2) / 12)
    monkeypatch.setattr(rotary, "_frequencies", lambda config, head_size: (unscaled, 1.0))
    assert await worst_error(*checkpoint(variant)) > 100 * TOLERANCE


@pytest.mark.parametrize(("variant", "context"), [("longrope", 256), ("dynamic", 1024), ("yarn", 1024)])
async def test_the_context_ends_where_frequencies_would_change(checkpoint, variant, context):
    async with small_engine(checkpoint(variant)[1], kv_cache_tokens=2048) as engine:
        assert engine.info.max_model_len == context


@pytest.mark.parametrize("options", [FILTERS[0], FILTERS[-1]], ids=str)
async def test_seeded_samples_follow_transformers_distribution(checkpoint, options):
    model, folder = checkpoint("llama")
    async with Engine.open(folder, kv_cache_tokens=1 << 17) as engine:
        result = await engine.generate(
            PROMPT[:16], max_new_tokens=1, num_return_sequences=4000, seed=1, **options
        )
    tokens = [sequence.token_ids[0] for sequence in result.sequences]
    with torch.no_grad():
        logits = model(torch.tensor([PROMPT[:16]])).logits[0, -1]
    assert chi_square_tail(tokens, exact_distribution(logits, **options)) > 1e-3
    assert chi_square_tail(tokens, exact_distribution(logits * 0.8, **options)) < 1e-3
