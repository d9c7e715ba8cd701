"""Prompts in: from what the caller gave to the token ids and vectors that the model reads."""
