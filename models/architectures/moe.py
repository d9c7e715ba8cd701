"""Llama's layers with a mixture of experts for a feed-forward: Qwen3-MoE and GLM-4.5."""

from typing import Any

from ..layers import Experts, Router
from ..loading.weights import Weights
from .decoder import activation_named
from .llama import Biases, Llama, Qwen3
from .parts import FeedForward, MoE


class Qwen3Moe(Qwen3):
    def window(self, config: Any, layer: int) -> int | None:
        return config.sliding_window or None

    def feed_forward(self, config: Any, index: int) -> FeedForward:
        has_experts = config.num_experts and index not in config.mlp_only_layers
        if not has_experts or (index + 1) % config.decoder_sparse_step:
            return super().feed_forward(config, index)
        mlp = f"layers.{index}.mlp"
        router = Router(
            weight=self.weights.tensor(f"{mlp}.gate.weight", config.num_experts, config.hidden_size),
            chosen=config.num_experts_per_tok,
            normalised=config.norm_topk_prob,
        )
        return MoE(experts=_experts(self.weights, config, mlp, router))


class Glm4Moe(Llama):
    partial_rotary = True

    def biases(self, config: Any) -> Biases:
        return Biases(qkv=config.attention_bias)

    def has_qk_norm(self, config: Any) -> bool:
        return bool(config.use_qk_norm)

    def declare(self, config: Any, context: int) -> None:
        super().declare(config, context)
        # The layers for multi-token prediction are numbered on from the others.
        for extra in range(config.num_mtp_layers):
            self.weights.allow(f"layers.{config.num_hidden_layers + extra}.")

    def feed_forward(self, config: Any, index: int) -> FeedForward:
        if index < config.first_k_dense_replace:
            return super().feed_forward(config, index)
        mlp, count = f"layers.{index}.mlp", config.n_routed_experts
        router = Router(
            weight=self.weights.tensor(f"{mlp}.gate.weight", count, config.hidden_size),
            chosen=config.num_experts_per_tok,
            normalised=config.norm_topk_prob,
            sigmoid=True,
            bias=self.weights.tensor(f"{mlp}.gate.e_score_correction_bias", count),
            groups=config.n_group,
            kept_groups=config.topk_group,
            scale=config.routed_scaling_factor,
        )
        inner = config.moe_intermediate_size * config.n_shared_experts
        shared = self.mlp(config, f"{mlp}.shared_experts", inner) if inner else None
        return MoE(experts=_experts(self.weights, config, mlp, router), shared=shared)


def _experts(weights: Weights, config: Any, mlp: str, router: Router) -> Experts:
    hidden, inner = config.hidden_size, config.moe_intermediate_size
    names = [f"{mlp}.experts.{expert}" for expert in range(len(router.weight))]
    gate_up = [{f"{name}.gate_proj": inner, f"{name}.up_proj": inner} for name in names]
    return Experts(
        router=router,
        up=weights.matrices(gate_up, hidden, gate=activation_named(config.hidden_act)),
        down=weights.matrices([{f"{name}.down_proj": hidden} for name in names], inner),
    )
