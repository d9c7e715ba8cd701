"""The fourth stage: applies logits processors, samples, and starts the copy back."""

from .stage import SamplerGatherer

__all__ = ["SamplerGatherer"]
