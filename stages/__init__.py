"""The five stages, their messages, request state, cache accounting and logits processors."""
