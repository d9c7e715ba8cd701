"""Mistral's dense models, which are Llama without biases and with windows."""

from typing import Any

from .llama import Biases, Llama


class Mistral(Llama):
    def biases(self, config: Any) -> Biases:
        return Biases()

    def window(self, config: Any, layer: int) -> int | None:
        return config.sliding_window or None


class Ministral(Mistral):
    def window(self, config: Any, layer: int) -> int | None:
        return config.sliding_window if config.layer_types[layer] == "sliding_attention" else None


class Ministral3(Mistral):
    """Past its original context it scales each query by its position. No kernel does, so it ends there."""

    @classmethod
    def longest_context(cls, config: Any) -> int:
        longest, rope = super().longest_context(config), config.rope_parameters
        if not rope.get("llama_4_scaling_beta"):
            return longest
        return min(longest, int(rope["original_max_position_embeddings"]))
