"""Qwen3.5's text model: layers of the gated delta rule, with gated attention in some."""

from typing import Any

import torch

from ..errors import LoadError
from ..layers import DeltaRule
from ..shapes import DeltaHeads
from .llama import Qwen3
from .parts import DeltaNet, Mixer, SelfAttention


class Qwen35(Qwen3):
    """Its rotation has three axes for images. In text they hold one position, which is plain RoPE."""

    norm_offset = 1.0
    partial_rotary = True

    def declare(self, config: Any, context: int) -> None:
        if "full_attention" not in config.layer_types:
            raise LoadError("layer_types has no full_attention layer, by which the cache is sized")
        if self.activation(config) != "silu":
            raise LoadError(f"hidden_act is {config.hidden_act!r}; the delta rule runs only with silu")
        super().declare(config, context)
        self.weights.allow("mtp.")

    def window(self, config: Any, layer: int) -> int | None:
        return None

    def mixer(self, config: Any, index: int) -> Mixer:
        if config.layer_types[index] == "linear_attention":
            return self._delta_net(config, f"layers.{index}.linear_attn")
        return self._gated_attention(config, index)

    def _gated_attention(self, config: Any, index: int) -> SelfAttention:
        matrix, hidden, bias = self.weights.matrix, config.hidden_size, config.attention_bias
        attn, core = f"layers.{index}.self_attn", self.attention(config, index)
        queries, keys = core.heads.queries * core.heads.size, core.heads.keys * core.heads.size
        # q_proj holds each head's query and then its gate.
        q_proj = {f"{attn}.q_proj": 2 * queries}
        columns = torch.arange(2 * queries + 2 * keys, device="cpu")
        is_gate = (columns < 2 * queries) & (columns // core.heads.size % 2 == 1)
        qkv = q_proj | {f"{attn}.k_proj": keys, f"{attn}.v_proj": keys}
        return SelfAttention(
            qkv=matrix(qkv, hidden, bias=bias, keep=columns[~is_gate]),
            core=core,
            gate=matrix(q_proj, hidden, bias=bias, keep=columns[is_gate]),
            out=matrix({f"{attn}.o_proj": hidden}, queries, bias=bias),
        )

    def _delta_net(self, config: Any, name: str) -> DeltaNet:
        weights, hidden = self.weights, config.hidden_size
        heads = DeltaHeads(
            keys=config.linear_num_key_heads,
            values=config.linear_num_value_heads,
            key_size=config.linear_key_head_dim,
            value_size=config.linear_value_head_dim,
        )
        parts = {"qkv": heads.channels, "z": heads.value_width, "b": heads.values, "a": heads.values}
        return DeltaNet(
            in_proj=weights.matrix({f"{name}.in_proj_{key}": width for key, width in parts.items()}, hidden),
            core=DeltaRule(
                heads=heads,
                filter=weights.filter(f"{name}.conv1d", heads.channels, config.linear_conv_kernel_dim),
                decay_rate=weights.tensor(f"{name}.A_log", heads.values),
                decay_bias=weights.tensor(f"{name}.dt_bias", heads.values),
                norm=weights.norm(f"{name}.norm", heads.value_size, config.rms_norm_eps),
            ),
            out=weights.matrix({f"{name}.out_proj": hidden}, heads.value_width),
        )
