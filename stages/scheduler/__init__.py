"""The first stage: sole owner of request state and cache blocks."""
