"""Logits processors: the seam, and the built-in ones."""
