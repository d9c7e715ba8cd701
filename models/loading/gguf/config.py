"""transformers' configuration of a GGUF model, from its metadata and from which tensors it has."""

import math
import reprlib
from collections.abc import Callable
from typing import Any

import torch
from gguf import ExpertGatingFuncType, GGMLQuantizationType

from ...errors import LoadError
from ..checkpoint import reading
from .header import Header
from .metadata import Metadata
from .rope import MAX_CONTEXT, most_positions, original_context, rope_parameters

Options = dict[str, Any]

_GEMMA_27B_LAYERS = 62


def build_config(header: Header) -> Any:
    from transformers import AutoConfig

    metadata = Metadata(header, architecture := checked_architecture(header))
    with reading(f"the configuration in {header.path}"):
        options = _OPTIONS[architecture](metadata)
        metadata.check_unread()
        all_float32 = all(info.type == GGMLQuantizationType.F32 for info in header.tensors.values())
        return AutoConfig.for_model(
            **options,
            vocab_size=_vocab_size(header),
            tie_word_embeddings="output.weight" not in header.tensors,
            dtype=torch.float32 if all_float32 else torch.bfloat16,
            **dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id")),
        )


def checked_architecture(header: Header) -> str:
    name = header.metadata.get("general.architecture")
    if not isinstance(name, str) or name not in _OPTIONS:
        problem = f"{header.path} has the architecture {reprlib.repr(name)}"
        raise LoadError(f"{problem}; from GGUF, Headrace runs {', '.join(_OPTIONS)}.")
    return name


def _vocab_size(header: Header) -> int:
    if not (embedding := header.tensors.get("token_embd.weight")):
        raise LoadError(f"{header.path} has no tensor 'token_embd.weight', which every model needs")
    return embedding.rows


def _layers(metadata: Metadata) -> int:
    return metadata.size("block_count", most=len(metadata.header.tensors))


def _context(metadata: Metadata) -> int:
    return metadata.size("context_length", most=MAX_CONTEXT)


def _has(metadata: Metadata, *endings: str) -> bool:
    return any(name.endswith(endings) for name in metadata.header.tensors)


def _decoder(metadata: Metadata, model_type: str, *, partial_rotary: bool = False) -> Options:
    """Reads what Llama and all its relatives have."""
    hidden, heads = metadata.size("embedding_length"), metadata.size("attention.head_count")
    head_size, context = metadata.size("attention.key_length", hidden // heads), _context(metadata)
    metadata.expect("attention.value_length", head_size)
    if not partial_rotary:
        metadata.expect("rope.dimension_count", head_size)
    rotated = metadata.size("rope.dimension_count", head_size, most=head_size)
    metadata.size("context_length", most=most_positions(rotated))
    return {
        "model_type": model_type,
        "num_hidden_layers": _layers(metadata),
        "max_position_embeddings": context,
        "hidden_size": hidden,
        "intermediate_size": metadata.size("feed_forward_length", 0, least=0),
        "num_attention_heads": heads,
        "num_key_value_heads": metadata.size("attention.head_count_kv", heads),
        "head_dim": head_size,
        "attention_bias": _has(metadata, "attn_q.bias", "attn_qkv.bias"),
        "rms_norm_eps": metadata.number("attention.layer_norm_rms_epsilon"),
        "rope_parameters": rope_parameters(metadata, context, rotated)
        | ({"partial_rotary_factor": _share(rotated, head_size)} if partial_rotary else {}),
    }


def _share(part: int, whole: int) -> float:
    """Returns a factor that gives `part` back, although the product is rounded down."""
    return part / whole if int(part / whole * whole) == part else (part + 0.5) / whole


def _biased(metadata: Metadata, model_type: str) -> Options:
    return _decoder(metadata, model_type) | {"mlp_bias": _has(metadata, "ffn_up.bias")}


def _windowed(metadata: Metadata, model_type: str, *, partial_rotary: bool = False) -> Options:
    """Reads what Mistral and its relatives have."""
    window = metadata.size("attention.sliding_window", 0, least=0)
    options = _decoder(metadata, model_type, partial_rotary=partial_rotary)
    return options | {"sliding_window": window or None, "attention_bias": False}


def _llama(metadata: Metadata) -> Options:
    if metadata.size("expert_count", 0, least=0):
        metadata.expect("expert_gating_func", ExpertGatingFuncType.SOFTMAX.value)
        return _windowed(metadata, "mixtral") | _experts(metadata, "feed_forward_length")
    if metadata.size("attention.sliding_window", 0, least=0):
        return _windowed(metadata, "mistral")
    return _biased(metadata, "llama")


def _mistral3(metadata: Metadata) -> Options:
    beta = metadata.number("attention.temperature_scale", 0)
    options = _windowed(metadata, "ministral3" if beta else "mistral")
    if beta:
        original = original_context(metadata, options["max_position_embeddings"], options["head_dim"])
        options["rope_parameters"] |= {
            "llama_4_scaling_beta": beta,
            "original_max_position_embeddings": original,
        }
    if weight := metadata.number("rope.scaling.yarn_log_multiplier", 0):
        options["rope_parameters"] |= {"mscale": 1.0, "mscale_all_dim": weight}
    return options


def _phi3(metadata: Metadata) -> Options:
    options = _windowed(metadata, "phi3", partial_rotary=True)
    # This option overrides the one in `rope_parameters`.
    name = "original_max_position_embeddings"
    return options | {name: options["rope_parameters"].get(name, options["max_position_embeddings"])}


def _granite(metadata: Metadata) -> Options:
    metadata.expect("rope.scaling.finetuned", True)  # Without it, Granite does not rotate.
    options = _biased(metadata, "granite")
    return options | {
        "attention_multiplier": metadata.number("attention.scale", 0) or 1 / math.sqrt(options["head_dim"]),
        "embedding_multiplier": metadata.number("embedding_scale", 0) or 1.0,
        "residual_multiplier": metadata.number("residual_scale", 0) or 1.0,
        "logits_scaling": metadata.number("logit_scale"),
    }


def _experts(metadata: Metadata, width_key: str = "expert_feed_forward_length") -> Options:
    count = metadata.size("expert_count")
    return {
        "num_local_experts": count,
        "num_experts_per_tok": metadata.size("expert_used_count", most=count),
        "moe_intermediate_size": metadata.size(width_key),
    }


def _experts_with_gated_one(metadata: Metadata) -> Options:
    metadata.expect("expert_gating_func", ExpertGatingFuncType.SOFTMAX.value)
    experts = _experts(metadata)
    return experts | {
        "num_experts": experts["num_local_experts"],
        "shared_expert_intermediate_size": metadata.size("expert_shared_feed_forward_length"),
    }


def _qwen2_moe(metadata: Metadata) -> Options:
    options = _decoder(metadata, "qwen2_moe") | _experts_with_gated_one(metadata)
    normalised = bool(metadata.get("expert_weights_norm", False))
    return options | {"qkv_bias": options["attention_bias"], "norm_topk_prob": normalised}


def _qwen3_moe(metadata: Metadata) -> Options:
    metadata.expect("expert_gating_func", ExpertGatingFuncType.SOFTMAX.value)
    metadata.expect("expert_shared_feed_forward_length", 0)
    normalised = bool(metadata.get("expert_weights_norm", True))
    return _decoder(metadata, "qwen3_moe") | _experts(metadata) | {"norm_topk_prob": normalised}


def _main_layers(metadata: Metadata) -> int:
    """The blocks for multi-token prediction follow the others, and count among them."""
    blocks = _layers(metadata)
    return blocks - metadata.size("nextn_predict_layers", 0, least=0, most=blocks - 1)


def _glm4_moe(metadata: Metadata) -> Options:
    metadata.expect("expert_gating_func", ExpertGatingFuncType.SIGMOID.value)
    layers, experts = _main_layers(metadata), _experts(metadata)
    groups = metadata.size("expert_group_count", 1, least=0, most=experts["num_local_experts"]) or 1
    own = {
        "num_hidden_layers": layers,
        # Some files leave out that layer, or its last norm.
        "num_mtp_layers": int(f"blk.{layers}.nextn.shared_head_norm.weight" in metadata.header.tensors),
        "use_qk_norm": _has(metadata, "attn_q_norm.weight"),
        "first_k_dense_replace": metadata.size("leading_dense_block_count", 0, least=0),
        "n_shared_experts": metadata.size("expert_shared_count", least=0),
        "n_group": groups,
        "topk_group": metadata.size("expert_group_used_count", 1, least=0, most=groups) or 1,
        "routed_scaling_factor": metadata.number("expert_weights_scale", 0) or 1.0,
        "norm_topk_prob": bool(metadata.get("expert_weights_norm", False)),
    }
    return _decoder(metadata, "glm4_moe", partial_rotary=True) | experts | own


def _layer_types(others: list[bool], other_type: str) -> list[str]:
    return [other_type if other else "full_attention" for other in others]


def _all_but_every(period: int, layers: int) -> list[bool]:
    return [number % period != 0 for number in range(1, layers + 1)]


def _qwen3_5(metadata: Metadata) -> Options:
    layers, keys = _main_layers(metadata), metadata.size("ssm.group_count")
    recurrent = _all_but_every(metadata.size("full_attention_interval", 4), layers)
    if "attention.recurrent_layers" in metadata:
        recurrent = metadata.flags("attention.recurrent_layers", layers)
    if (values := metadata.size("ssm.time_step_rank")) % keys:
        raise metadata.refusal("ssm.time_step_rank", f"it has to be a multiple of the {keys:,} key heads")
    return _decoder(metadata, "qwen3_5_text", partial_rotary=True) | {
        "num_hidden_layers": layers,
        "layer_types": _layer_types(recurrent, "linear_attention"),
        "linear_num_key_heads": keys,
        "linear_num_value_heads": values,
        "linear_key_head_dim": metadata.size("ssm.state_size"),
        "linear_value_head_dim": metadata.size("ssm.inner_size") // values,
        "linear_conv_kernel_dim": metadata.size("ssm.conv_kernel"),
    }


def _qwen3_5_moe(metadata: Metadata) -> Options:
    metadata.expect("expert_weights_norm", True)
    return _qwen3_5(metadata) | _experts_with_gated_one(metadata) | {"model_type": "qwen3_5_moe_text"}


def _gemma3(metadata: Metadata) -> Options:
    if "rope.global.freq_base" in metadata or "mm.tokens_per_image" in metadata:
        problem = f"{metadata.header.path} is Ollama's form of Gemma 3, which lacks part of the configuration"
        raise LoadError(f"{problem}. Use a file that llama.cpp has converted.")
    metadata.number("rope.freq_base")  # The usual default is not Gemma's.
    options, pattern = _decoder(metadata, "gemma3_text"), "attention.sliding_window_pattern"
    layers, window = options["num_hidden_layers"], metadata.size("attention.sliding_window", 0, least=0)
    if isinstance(metadata.get(pattern, 6), list):
        sliding = metadata.flags(pattern, layers)
    else:
        sliding = _all_but_every(metadata.size(pattern, 6), layers)
    # No key holds the scale of the queries. llama.cpp knows the one model that differs by its depth.
    narrow = options["hidden_size"] // options["num_attention_heads"]
    local = {"rope_type": "default", "rope_theta": metadata.number("rope.freq_base_swa", 10_000)}
    return options | {
        "sliding_window": window or None,
        "layer_types": _layer_types([each and window > 0 for each in sliding], "sliding_attention"),
        "query_pre_attn_scalar": narrow if layers == _GEMMA_27B_LAYERS else options["head_dim"],
        "rope_parameters": {"full_attention": options["rope_parameters"], "sliding_attention": local},
    }


def _gpt2(metadata: Metadata) -> Options:
    hidden, heads = metadata.size("embedding_length"), metadata.size("attention.head_count")
    if hidden % heads:
        raise metadata.refusal("attention.head_count", f"it has to divide the width of {hidden:,}")
    metadata.expect("attention.head_count_kv", heads)
    return {
        "model_type": "gpt2",
        "n_layer": _layers(metadata),
        "n_positions": _context(metadata),
        "n_embd": hidden,
        "n_inner": metadata.size("feed_forward_length"),
        "n_head": heads,
        "layer_norm_epsilon": metadata.number("attention.layer_norm_epsilon"),
    }


_OPTIONS: dict[str, Callable[[Metadata], Options]] = {
    "llama": _llama,
    "qwen2": lambda metadata: _decoder(metadata, "qwen2"),
    "qwen2moe": _qwen2_moe,
    "qwen3": lambda metadata: _decoder(metadata, "qwen3"),
    "qwen3moe": _qwen3_moe,
    "qwen35": _qwen3_5,
    "qwen35moe": _qwen3_5_moe,
    "glm4moe": _glm4_moe,
    "gemma3": _gemma3,
    "mistral3": _mistral3,
    "phi3": _phi3,
    "smollm3": lambda metadata: _biased(metadata, "smollm3"),
    "granite": _granite,
    "gpt2": _gpt2,
}
