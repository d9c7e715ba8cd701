"""Sizes that the scheduler, the buffers and the kernels agree on."""

from dataclasses import dataclass

BLOCK_TOKENS = 16
MAX_TOP_LOGPROBS = 20
MAX_SEQUENCES = 4096  # How many sequences or beams one request may have.


def blocks_for(tokens: int) -> int:
    return -(-tokens // BLOCK_TOKENS)


@dataclass(frozen=True, slots=True, kw_only=True)
class StepLimits:
    """One step may hold at most so much."""

    tokens: int
    rows: int
    context: int  # How many positions one row may reach.
    hidden: int  # Supplied vectors and hidden states are so wide.
    groups: int = 1  # How many cache groups each row has a table for.
