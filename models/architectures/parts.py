"""A layer: a mixer across positions, then a feed-forward. Each calls kernels only, so it can be recorded."""

from dataclasses import dataclass, replace
from typing import Self

from torch import Tensor

from ..cache.groups import CacheSpec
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

    def in_group(self, group: int) -> Self:
        return replace(self, core=replace(self.core, group=group))


@dataclass(frozen=True, slots=True, kw_only=True)
class DeltaNet:
    into: Matrix
    core: DeltaRule
    out: Matrix

    def forward(self, k: Kernels, x: Tensor, cache: Tensor, batch: Batch) -> Tensor:
        return k.linear(k.delta_rule(k.linear(x, self.into), self.core, cache, batch), self.out)

    def in_group(self, group: int) -> Self:
        return replace(self, core=replace(self.core, group=group))


@dataclass(frozen=True, slots=True, kw_only=True)
class MLP:
    up: Matrix
    down: Matrix

    def forward(self, k: Kernels, x: Tensor) -> Tensor:
        return k.linear(k.linear(x, self.up), self.down)


@dataclass(frozen=True, slots=True, kw_only=True)
class MoE:
    experts: Experts
    shared: MLP | None = None  # An expert that every token goes through.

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
        return self.mixer.core.spec

    @property
    def group(self) -> int:
        return self.mixer.core.group

    def in_group(self, group: int) -> Self:
        """The same layer, reading that cache group's tables."""
        return replace(self, mixer=self.mixer.in_group(group))

    def forward(self, k: Kernels, residual: Tensor, x: Tensor | None, cache: Tensor, batch: Batch) -> Tensor:
        """`x`, like the result, is still to be added to the residual: the next norm does that on its way."""
        x = self.mixer.forward(k, k.add_norm(residual, x, self.mixer_norm), cache, batch)
        if self.mixer_output_norm:
            x = k.add_norm(x, None, self.mixer_output_norm)
        x = self.mlp.forward(k, k.add_norm(residual, x, self.mlp_norm))
        return k.add_norm(x, None, self.mlp_output_norm) if self.mlp_output_norm else x
