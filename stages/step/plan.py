"""A step's plan maps model rows to logit rows to samples once, so that no stage counts again."""

from dataclasses import dataclass

from ...models.step.row import Row
from .heads.interface import Head
from .heads.sampling import SamplingHead


@dataclass(frozen=True, slots=True, kw_only=True)
class Plan:
    number: int
    model: int  # Which of the engine's models runs it. The served model is 0, and a draft model 1.
    rows: tuple[Row, ...]
    copies: tuple[tuple[tuple[int, int], ...], ...]  # For each cache group, source and target blocks.
    logit_tokens: tuple[int, ...]  # For each logit row, its token in the batch.
    heads: tuple[Head, ...]  # They deliver in this order.
    sampling: SamplingHead  # The last of the heads.
    output_words: int

    @property
    def reads_hidden(self) -> bool:
        """Whether some head reads hidden states. Sampling reads only logits."""
        return len(self.heads) > 1
