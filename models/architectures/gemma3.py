"""Gemma 3's text model: local and global layers, and a norm on both sides of every part."""

import math
from typing import Any

from ..errors import LoadError
from ..layers import Activation
from .decoder import activation_named
from .llama import Qwen3
from .parts import Layer

_REFUSED = ("attn_logit_softcapping", "final_logit_softcapping", "use_bidirectional_attention")


class Gemma3(Qwen3):
    norm_offset = 1.0

    def activation(self, config: Any) -> Activation:
        return activation_named(config.hidden_activation)

    def attention_scale(self, config: Any, head_size: int) -> float:
        return 1 / math.sqrt(config.query_pre_attn_scalar)

    def rotary_type(self, config: Any, layer: int) -> str | None:
        return str(config.layer_types[layer])

    def declare(self, config: Any, context: int) -> None:
        for option in _REFUSED:
            if value := getattr(config, option):
                raise LoadError(f"{option} is {value!r}; Headrace runs Gemma 3 only without it")
        super().declare(config, context)
        self.embedding_scale = math.sqrt(config.hidden_size)

    def layer(self, config: Any, index: int) -> Layer:
        layer = f"layers.{index}"
        return Layer(
            mixer_norm=self.norm(config, f"{layer}.input_layernorm"),
            mixer=self.mixer(config, index),
            mixer_output_norm=self.norm(config, f"{layer}.post_attention_layernorm"),
            mlp_norm=self.norm(config, f"{layer}.pre_feedforward_layernorm"),
            mlp=self.feed_forward(config, index),
            mlp_output_norm=self.norm(config, f"{layer}.post_feedforward_layernorm"),
        )
