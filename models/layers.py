"""The parameters that architectures hand to kernels."""

from dataclasses import dataclass
from typing import Literal

from torch import Tensor

from .cache.groups import AttentionSpec, RecurrentSpec
from .errors import LoadError

Activation = Literal["silu", "gelu_tanh"]


@dataclass(frozen=True, slots=True, kw_only=True)
class Matrix:
    """A [columns, depth] weight and what follows it. `data` is in the layout of the set that made it."""

    data: Tensor
    bias: Tensor | None
    columns: int
    depth: int
    scales: Tensor | None = None  # float32 [columns], if the data is int8
    activation: Activation | None = None
    gated: bool = False  # The first half of the columns is activated, and multiplied by the second.
    table: bool = False  # `embed` reads it, and has to give each row as it was stored.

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
class AttentionHeads:
    queries: int
    keys: int
    size: int

    def __post_init__(self) -> None:
        if self.keys < 1 or self.queries % self.keys:
            raise LoadError(f"{self.queries} query heads cannot be shared evenly among {self.keys} key heads")


@dataclass(frozen=True, slots=True, kw_only=True)
class Attention:
    heads: AttentionHeads
    scale: float
    window: int | None = None  # How many positions a query sees, its own among them.
    rotary: Tensor | None = None  # [positions, cosines + sines], float32. It may turn only a head's start.
    query_norm: Norm | None = None
    key_norm: Norm | None = None
    group: int = 0  # Of the cache. The decoder sets it.

    @property
    def spec(self) -> AttentionSpec:
        return AttentionSpec(self.heads, self.window)

    def __post_init__(self) -> None:
        if self.window is not None and self.window < 1:
            raise LoadError(f"the sliding window is {self.window}; it has to be at least 1")


@dataclass(frozen=True, slots=True, kw_only=True)
class DeltaHeads:
    keys: int  # There are as many query heads.
    values: int
    key_size: int
    value_size: int

    def __post_init__(self) -> None:
        if min(self.keys, self.values, self.key_size, self.value_size) < 1 or self.values % self.keys:
            raise LoadError(f"{self} needs sizes of at least 1, and value heads that share key heads evenly")

    @property
    def value_width(self) -> int:
        return self.values * self.value_size

    @property
    def channels(self) -> int:
        """The queries, keys and values of a token."""
        return 2 * self.keys * self.key_size + self.value_width


@dataclass(frozen=True, slots=True, kw_only=True)
class DeltaRule:
    """The gated delta rule, behind a causal convolution. Its tensors are float32.

    A token's input is its channels, an output gate for each value, and then for the value heads their write
    strengths and their time steps. A block holds the heads' [key size, value size] states, and then the
    channels of the last taps - 1 tokens.
    """

    heads: DeltaHeads
    filter: Tensor  # [taps, channels], the oldest token's first
    decay_rate: Tensor  # [value heads], its logarithm
    decay_bias: Tensor  # [value heads], added to the time steps
    norm: Norm  # Of each head's output.
    group: int = 0  # Of the cache. The decoder sets it.

    def __post_init__(self) -> None:
        if not len(self.filter):
            raise LoadError("the delta rule's convolution has no taps; it needs at least 1")

    @property
    def spec(self) -> RecurrentSpec:
        heads = self.heads
        return RecurrentSpec(heads.key_size * heads.value_width + (len(self.filter) - 1) * heads.channels)


@dataclass(frozen=True, slots=True, kw_only=True)
class Router:
    """Chooses each token's experts by their scores, which are also their weights. It works in float32."""

    weight: Tensor  # [experts, hidden]
    chosen: int
    normalised: bool  # A token's weights sum to 1, before the scale.
    scale: float = 1.0
    sigmoid: bool = False  # Otherwise the scores are a softmax.
    bias: Tensor | None = None  # [experts]: counts in the choice, but not in the weights.
    groups: int = 1
    kept_groups: int = 1  # The choice is within those whose two best experts score the most.

    def __post_init__(self) -> None:
        experts, groups, kept = len(self.weight), self.groups, self.kept_groups
        if not 1 <= kept <= groups or experts % groups or (kept < groups and experts < 2 * groups):
            raise LoadError(f"{experts} experts cannot form {groups} groups of two or more, with {kept} kept")
        if not 1 <= self.chosen <= (candidates := experts // groups * kept):
            raise LoadError(f"each token is to choose {self.chosen} experts; it can choose 1 to {candidates}")


@dataclass(frozen=True, slots=True, kw_only=True)
class Experts:
    """The matrices have no biases, and each tuple's data comes from one call of `new_matrices`."""

    router: Router
    up: tuple[Matrix, ...]
    down: tuple[Matrix, ...]
