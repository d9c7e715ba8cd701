"""Tiny checkpoints with every parameter randomised, and the names of the real ones."""

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DISTILGPT2 = "distilbert/distilgpt2"

# The tiny tokenizer has a token for each byte, and then these.
BOS, EOS = 256, 257
VOCAB_SIZE = 301  # Larger than the tokenizer's, and a multiple of no vector width.
CONTEXT = 1024

_TEMPLATE = (
    "{% for message in messages %}<s>{{ message.role }}\n{{ message.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant\n{% endif %}"
)
_LLAMA_SIZES = {
    "hidden_size": 72,
    "intermediate_size": 100,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "head_dim": 12,
    "max_position_embeddings": CONTEXT,
}
_GPT2_SIZES = {"n_embd": 72, "n_layer": 2, "n_head": 6, "n_positions": CONTEXT}
_EXPERTS = {"moe_intermediate_size": 36, "num_experts_per_tok": 3}
_SIZES = {
    "gpt2": _GPT2_SIZES,
    "qwen3_moe": _LLAMA_SIZES | _EXPERTS | {"num_experts": 7},
    "glm4_moe": _LLAMA_SIZES | _EXPERTS | {"n_routed_experts": 12},
    "gemma3_text": _LLAMA_SIZES
    | {
        "layer_types": ["sliding_attention", "full_attention"],
        "sliding_window": 21,
        "query_pre_attn_scalar": 30,
    },
    "qwen3_5_text": _LLAMA_SIZES
    | {
        "num_hidden_layers": 3,
        "layer_types": ["linear_attention", "full_attention", "linear_attention"],
        "head_dim": 16,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
        "linear_key_head_dim": 10,
        "linear_value_head_dim": 18,
    },
}

# A model with two cache groups.
MIXED_WINDOWS = {
    "model_type": "qwen2",
    "use_sliding_window": True,
    "sliding_window": 20,
    "max_window_layers": 1,
}


def random_model(model_type="llama", *, seed=0, **overrides):
    """transformers' own float32 model. Its default weights would hide a missing bias, norm or rotation."""
    sizes = _SIZES.get(model_type, _LLAMA_SIZES)
    ids = {"vocab_size": VOCAB_SIZE, "bos_token_id": BOS, "eos_token_id": EOS}
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **sizes | ids | overrides))
    randomise(model, seed)
    return model.eval()


def randomise(model, seed):
    generator = torch.Generator().manual_seed(seed)
    routing = [(name, buffer) for name, buffer in model.named_buffers() if name.endswith("correction_bias")]
    for name, parameter in [*model.named_parameters(), *routing]:
        noise = torch.randn(parameter.shape, generator=generator)
        if parameter.ndim > 1:
            parameter.data.copy_(noise * 1.5 * parameter.shape[-1] ** -0.5)
        elif name.endswith("A_log"):  # Some of the delta rule's heads have to remember a whole prompt.
            parameter.data.copy_(noise * 2 - 4)
        else:
            parameter.data.copy_(noise * 0.2 + name.endswith("weight"))


def byte_tokenizer():
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE({character: index for index, character in enumerate(alphabet)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(["<s>", "</s>"])
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="</s>", chat_template=_TEMPLATE
    )


def save(model, folder, *, tokenizer=True, **options):
    model.save_pretrained(folder, **options)
    if tokenizer:
        byte_tokenizer().save_pretrained(folder)
    return folder


def random_tokens(count, seed=0):
    """Byte tokens, so never a special one."""
    return torch.randint(256, (count,), generator=torch.Generator().manual_seed(seed)).tolist()
