"""The operations and the bytes that a model cannot do without."""

from collections import Counter
from dataclasses import dataclass, fields

import torch

from ...models.architectures import ARCHITECTURES, COMPOSITES
from ...models.architectures.parts import FeedForward, Mixer, MoE
from ...models.cache.groups import AttentionSpec, CacheSpec
from ...models.kernels.reference import ReferenceKernels
from ...models.layers import Matrix
from ...models.loading.checkpoint import open_checkpoint
from ...models.quantization import format_for
from ...pipeline import EngineInfo


@dataclass(frozen=True, slots=True, kw_only=True)
class Costs:
    """Counts matrix products and attention. Norms, activations, recurrences and sampling are free."""

    body: int  # A token passes through so many weights, counting only the experts that it chooses.
    head: int
    weight_size: int  # This and `cache_size` are the bytes of one number.
    cache_size: int
    layers: Counter[CacheSpec]

    @classmethod
    def of(cls, info: EngineInfo) -> "Costs":
        config = open_checkpoint(info.model, ARCHITECTURES, COMPOSITES).config
        kernels = ReferenceKernels(torch.device("meta"), getattr(torch, info.dtype))
        weight_format = format_for(info.quantize, kernels.dtype)
        model = ARCHITECTURES[config.model_type](config, kernels, 1, lambda names: weight_format)
        return cls(
            body=sum(_weights(layer.mixer) + _weights(layer.mlp) for layer in model.layers),
            head=_size(model.head),
            weight_size=model.head.tensors["values"].itemsize,
            cache_size=kernels.cache_dtype.itemsize,
            layers=Counter(layer.spec for layer in model.layers),
        )

    @property
    def weight_bytes(self) -> int:
        return (self.body + self.head) * self.weight_size

    def operations(self, start: int, end: int) -> int:
        """Counts the operations that compute these positions of one sequence, and the logits of the last."""
        total = 2 * self.body * (end - start) + 2 * self.head
        for spec, count in self.layers.items():
            if isinstance(spec, AttentionSpec):
                pairs = _pairs(end, spec.window) - _pairs(start, spec.window)
                total += count * pairs * 4 * spec.heads.queries * spec.heads.size
        return total

    def cache_bytes(self, start: int, end: int, length: int) -> int:
        """Counts the bytes of these positions that the last token of a sequence of `length` attends to."""
        total = 0
        for spec, count in self.layers.items():
            if isinstance(spec, AttentionSpec):
                seen = max(0, end - max(start, length - (spec.window or length)))
                total += count * seen * 2 * spec.heads.keys * spec.heads.size * self.cache_size
        return total


def _weights(part: Mixer | FeedForward) -> int:
    if isinstance(part, MoE):
        experts = part.experts
        one = _size(experts.up[0]) + _size(experts.down[0])
        return experts.router.chosen * one + (_weights(part.shared) if part.shared else 0)
    values = (getattr(part, each.name) for each in fields(part))
    return sum(_size(value) for value in values if isinstance(value, Matrix))


def _size(matrix: Matrix) -> int:
    return matrix.columns * matrix.depth


def _pairs(length: int, window: int | None) -> int:
    """Counts the pairs of a query and a key that it sees, in a sequence of this length."""
    growing = min(length, window or length)
    return growing * (growing + 1) // 2 + (length - growing) * growing
