"""A model row. Apart from `Batch`, so that the scheduler can plan rows without torch."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Row:
    """Consecutive tokens of one sequence."""

    start: int  # The first token's position.
    token_ids: tuple[int, ...]  # ~i stands for the token that the previous step's sample i gives.
    blocks: tuple[int, ...]  # The block table, from position 0.
