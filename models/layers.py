"""The parameters that architectures hand to kernels."""

from dataclasses import dataclass
from typing import Literal

from torch import Tensor

from .errors import LoadError
from .groups import Paged

Activation = Literal["silu", "gelu_tanh"]


@dataclass(frozen=True, slots=True, kw_only=True)
class Matrix:
    """A [columns, depth] weight and what follows it. `data` is in the layout of the set that made it."""

    data: Tensor
    bias: Tensor | None
    columns: int
    depth: int
    activation: Activation | None = None
    gated: bool = False  # The first half of the columns is activated, and multiplied by the second.

    @property
    def width(self) -> int:
        """Of the output."""
        return self.columns // 2 if self.gated else self.columns


@dataclass(frozen=True, slots=True, kw_only=True)
class Norm:
    """Root-mean-square norm or, with a bias, layer norm. Its tensors are float32."""

    weight: Tensor
    bias: Tensor | None
    epsilon: float


@dataclass(frozen=True, slots=True, kw_only=True)
class Heads:
    queries: int
    keys: int
    size: int

    def __post_init__(self) -> None:
        if self.keys < 1 or self.queries % self.keys:
            raise LoadError(f"{self.queries} query heads cannot be shared evenly among {self.keys} key heads")


@dataclass(frozen=True, slots=True, kw_only=True)
class Attention:
    heads: Heads
    scale: float
    window: int | None = None  # How many positions a query sees, its own among them.
    rotary: Tensor | None = None  # [positions, cosines + sines], float32
    query_norm: Norm | None = None
    key_norm: Norm | None = None
    group: int = 0  # Of the cache. The decoder sets it.

    @property
    def kind(self) -> Paged:
        return Paged(self.heads, self.window)

    def __post_init__(self) -> None:
        if self.window is not None and self.window < 1:
            raise LoadError(f"the sliding window is {self.window}; it has to be at least 1")
