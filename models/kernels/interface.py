"""What an architecture is written against."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from ..layers import Attention, AttentionHeads, DeltaRule, Experts, Matrix, Norm
from ..step.batch import Batch
from ..step.limits import StepLimits


class ForwardOutputs(NamedTuple):
    """Valid until the next forward. Either tensor may have more rows than the batch asked for."""

    hidden: Tensor  # [tokens, hidden]
    logits: Tensor  # [logit rows, vocabulary]


Forward = Callable[[Batch], ForwardOutputs]


class Kernels(Protocol):
    """Activations are [rows, width], in a dtype of the set's choosing. The residual is float32."""

    name: str
    level: str | None  # The instruction level, for a set that has several.
    device: torch.device
    dtype: torch.dtype  # Of the cache, and of what is multiplied.
    storage: torch.dtype  # Of the matrices: `dtype`, or int8 if they have scales.

    def new_matrix(self, columns: int, depth: int) -> Tensor:
        """Room for a matrix's data."""

    def new_matrices(self, count: int, columns: int, depth: int) -> Sequence[Tensor]:
        """Room for one matrix of each of a layer's experts."""

    def fill(self, matrix: Matrix, weight: Tensor) -> None:
        """Stores a [columns, depth] weight of any dtype and device."""

    def block_bytes(self, heads: AttentionHeads) -> int:
        """The size of a cache block in one layer."""

    def new_cache(self, layers: int, blocks: int, heads: AttentionHeads) -> Tensor:
        """[layers, blocks, ...], zeroed."""

    def compile(self, forward: Forward, limits: StepLimits) -> Forward:
        """A faster form of a function that calls nothing but these kernels."""

    def copy_blocks(self, cache: Tensor, batch: Batch, group: int) -> None: ...

    def embed(self, batch: Batch, tokens: Matrix, positions: Matrix | None, scale: float = 1.0) -> Tensor:
        """The residual's first value: a token's scaled embedding or its vector, plus its position's."""

    def linear(self, x: Tensor, matrix: Matrix) -> Tensor:
        """The product, plus the matrix's bias, through its activation."""

    def add_norm(self, residual: Tensor, x: Tensor | None, norm: Norm) -> Tensor:
        """Adds `x` to the residual in place, and returns the norm of the sum.

        Without `x`, any activation may stand for the residual.
        """

    def gate(self, x: Tensor, gates: Tensor) -> Tensor:
        """`x` times the sigmoid of `gates`."""

    def experts(self, x: Tensor, layer: Experts, shared: Tensor | None) -> Tensor:
        """The weighted sum of the outputs of each row's experts, plus `shared`."""

    def delta_rule(self, x: Tensor, layer: DeltaRule, cache: Tensor, batch: Batch) -> Tensor:
        """Takes each row's state from the first block of its table, or from zero, to the second.

        Rows may read the same block, but none writes a block that another reads.
        """

    def attention(self, qkv: Tensor, layer: Attention, cache: Tensor, batch: Batch) -> Tensor:
        """Rotates, writes all the batch's keys and values to the layer's cache, and only then attends.

        A row may therefore read blocks that another row of the same batch fills. `qkv` is used up.
        """

    def pick(self, x: Tensor, batch: Batch) -> Tensor:
        """The rows of the batch's logit tokens."""

    def sample(self, logits: Tensor, processed: Tensor, draws: Tensor, samples: Tensor) -> None:
        """Writes a SAMPLE record for each DRAW record. `processed` is float32, in the shape of `logits`.

        Temperature, top_k, top_p and min_p apply in that order, and each keeps ties.
        """
