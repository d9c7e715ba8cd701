"""Granite: Llama, with multipliers on its embeddings, attention scores, layers' outputs and logits."""

import math
from typing import Any

from ..errors import LoadError
from ..layers import Norm
from .llama import Llama


class Granite(Llama):
    """No multiplier needs a kernel, or touches a matrix.

    Instead of multiplying each part's output, it holds the residual divided by that multiplier. Only norms
    read the residual, and their epsilon makes up for it. The final norm divides by the logits' scaling.
    """

    def attention_scale(self, config: Any, head_size: int) -> float:
        return float(config.attention_multiplier)

    def declare(self, config: Any, context: int) -> None:
        for option in ("residual_multiplier", "logits_scaling"):
            if not 0 < (value := getattr(config, option)) < math.inf:
                raise LoadError(f"{option} is {value!r}; it has to be a positive number")
        self.embedding_scale = self.supplied_scale = config.embedding_multiplier / config.residual_multiplier
        self.hidden_scale = float(config.logits_scaling)
        super().declare(config, context)

    def norm(self, config: Any, name: str, width: int | None = None) -> Norm:
        epsilon = config.rms_norm_eps / config.residual_multiplier / config.residual_multiplier
        divisor = self.hidden_scale if name == "norm" else 1
        return self.weights.norm(name, config.hidden_size, epsilon, divisor=divisor)
