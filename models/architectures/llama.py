"""Llama, and the architectures that differ from it in biases, head norms and windows."""

from typing import Any, NamedTuple

from torch import Tensor

from ..layers import Attention, Heads
from .decoder import Decoder, Layer, activation_named
from .rotary import fixed_context, rotary_table


class Biases(NamedTuple):
    qkv: bool = False
    out: bool = False
    mlp: bool = False


class Llama(Decoder):
    norms_heads = False

    def biases(self, config: Any) -> Biases:
        return Biases(qkv=config.attention_bias, out=config.attention_bias, mlp=config.mlp_bias)

    def window(self, config: Any, layer: int) -> int | None:
        return None

    @staticmethod
    def longest_context(config: Any) -> int:
        return fixed_context(config)

    def declare(self, config: Any, context: int) -> None:
        size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
        heads = Heads(queries=config.num_attention_heads, keys=config.num_key_value_heads, size=size)
        rotary = rotary_table(config, size, context).to(self.kernels.device)
        self.embedding = self.weights.matrix({"embed_tokens": config.vocab_size}, config.hidden_size)
        self.layers = [self._layer(config, index, heads, rotary) for index in range(config.num_hidden_layers)]
        self.final_norm = self.weights.norm("norm", config.hidden_size, config.rms_norm_eps)

    def _layer(self, config: Any, index: int, heads: Heads, rotary: Tensor) -> Layer:
        matrix, norm = self.weights.matrix, self.weights.norm
        hidden, inner, epsilon = config.hidden_size, config.intermediate_size, config.rms_norm_eps
        queries, keys = heads.queries * heads.size, heads.keys * heads.size
        layer = f"layers.{index}"
        attn, mlp = f"{layer}.self_attn", f"{layer}.mlp"
        biases = self.biases(config)
        qkv = {f"{attn}.q_proj": queries, f"{attn}.k_proj": keys, f"{attn}.v_proj": keys}
        gate_up = {f"{mlp}.gate_proj": inner, f"{mlp}.up_proj": inner}
        return Layer(
            attention_norm=norm(f"{layer}.input_layernorm", hidden, epsilon),
            qkv=matrix(qkv, hidden, bias=biases.qkv),
            attention=Attention(
                heads=heads,
                scale=heads.size**-0.5,
                window=self.window(config, index),
                rotary=rotary,
                query_norm=norm(f"{attn}.q_norm", heads.size, epsilon) if self.norms_heads else None,
                key_norm=norm(f"{attn}.k_norm", heads.size, epsilon) if self.norms_heads else None,
            ),
            out=matrix({f"{attn}.o_proj": hidden}, queries, bias=biases.out),
            mlp_norm=norm(f"{layer}.post_attention_layernorm", hidden, epsilon),
            up=matrix(gate_up, hidden, bias=biases.mlp, gate=activation_named(config.hidden_act)),
            down=matrix({f"{mlp}.down_proj": hidden}, inner, bias=biases.mlp),
        )


class Mistral(Llama):
    def biases(self, config: Any) -> Biases:
        return Biases()

    def window(self, config: Any, layer: int) -> int | None:
        return config.sliding_window or None


class Qwen2(Llama):
    def biases(self, config: Any) -> Biases:
        return Biases(qkv=True)

    def window(self, config: Any, layer: int) -> int | None:
        return config.sliding_window if config.layer_types[layer] == "sliding_attention" else None


class Qwen3(Qwen2):
    norms_heads = True

    def biases(self, config: Any) -> Biases:
        return Biases(qkv=config.attention_bias, out=config.attention_bias)
