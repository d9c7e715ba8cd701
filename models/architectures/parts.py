"""A layer: a mixer across positions, then a feed-forward. Each calls kernels only, so it can be recorded."""

from dataclasses import dataclass, replace
from typing import Self

from torch import Tensor

from ..cache.groups import AttentionSpec, CacheSpec, RecurrentSpec
from ..kernels.interface import Kernels
from ..layers import Attention, DeltaRule, Experts, Matrix, Norm
from ..step.batch import Batch


@dataclass(frozen=True, slots=True, kw_only=True)
class SelfAttention:
    qkv: Matrix
    core: Attention
    out: Matrix
    gate: Matrix | None = None  # Its sigmoid multiplies the heads' outputs.

    def forward(self, k: Kernels, x: Tensor, cache: Tensor, batch: Batch) -> Tensor:
        mixed = k.attention(k.linear(x, self.qkv), self.core, cache, batch)
        return k.linear(k.gate(mixed, k.linear(x, self.gate)) if self.gate else mixed, self.out)


@dataclass(frozen=True, slots=True, kw_only=True)
class DeltaNet:
    in_proj: Matrix
    core: DeltaRule
    out: Matrix

    def forward(self, k: Kernels, x: Tensor, cache: Tensor, batch: Batch) -> Tensor:
        return k.linear(k.delta_rule(k.linear(x, self.in_proj), self.core, cache, batch), self.out)


@dataclass(frozen=True, slots=True, kw_only=True)
class MLP:
    up: Matrix
    down: Matrix

    def forward(self, k: Kernels, x: Tensor) -> Tensor:
        return k.linear(k.linear(x, self.up), self.down)


@dataclass(frozen=True, slots=True, kw_only=True)
class MoE:
    experts: Experts
    shared: MLP | None = None  # Every token goes through this expert.

    def forward(self, k: Kernels, x: Tensor) -> Tensor:
        return k.experts(x, self.experts, self.shared.forward(k, x) if self.shared else None)


Mixer = SelfAttention | DeltaNet
FeedForward = MLP | MoE


@dataclass(frozen=True, slots=True, kw_only=True)
class Layer:
    mixer_norm: Norm
    mixer: Mixer
    mlp_norm: Norm
    mlp: FeedForward
    mixer_output_norm: Norm | None = None
    mlp_output_norm: Norm | None = None

    @property
    def spec(self) -> CacheSpec:
        core = self.mixer.core
        if isinstance(core, Attention):
            return AttentionSpec(core.heads, core.window)
        return RecurrentSpec(core.state_floats)

    def in_group(self, group: int) -> Self:
        """Returns the same layer, set to read that cache group's tables."""
        mixer = replace(self.mixer, core=replace(self.mixer.core, group=group))  # type: ignore[arg-type]
        return replace(self, mixer=mixer)

    def forward(self, k: Kernels, residual: Tensor, x: Tensor | None, cache: Tensor, batch: Batch) -> Tensor:
        """`x`, like the result, is still to be added to the residual: the next norm does that on its way."""
        x = self.mixer.forward(k, k.add_norm(residual, x, self.mixer_norm), cache, batch)
        if self.mixer_output_norm:
            x = k.add_norm(x, None, self.mixer_output_norm)
        x = self.mlp.forward(k, k.add_norm(residual, x, self.mlp_norm))
        return k.add_norm(x, None, self.mlp_output_norm) if self.mlp_output_norm else x
