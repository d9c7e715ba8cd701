"""Sizes that the scheduler, the buffers and the kernels agree on."""

from dataclasses import dataclass

BLOCK_TOKENS = 16
MAX_TOP_LOGPROBS = 20
MAX_SEQUENCES = 4096  # Of one request.


def blocks_for(tokens: int) -> int:
    return -(-tokens // BLOCK_TOKENS)


@dataclass(frozen=True, slots=True, kw_only=True)
class StepLimits:
    """The most that one step may hold."""

    tokens: int
    rows: int
    context: int  # Positions of one row.
    hidden: int  # The width of a supplied vector, and of a hidden state.
    groups: int = 1  # Of the cache.

    @property
    def draws(self) -> int:
        """Room for the widest request to fan out and return a hidden state, beside a full step of others."""
        return self.rows + MAX_SEQUENCES + self.hidden // 32 + 1
