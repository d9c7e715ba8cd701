"""Phi-3 and Phi-4: Mistral, saved with its matrices already fused, and rotating all or part of a head."""

from ..loading.weights import Parts
from .mistral import Mistral


class Phi3(Mistral):
    partial_rotary = True

    def qkv_parts(self, attn: str, queries: int, keys: int) -> Parts:
        return {f"{attn}.qkv_proj": queries + 2 * keys}

    def gate_up_parts(self, mlp: str, inner: int) -> Parts:
        return {f"{mlp}.gate_up_proj": 2 * inner}
