"""What the parts of speculative decoding tell each other."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from ...step.heads.interface import Outcome
from ...step.heads.sampling import Draw, Sampling


@dataclass(frozen=True, slots=True)
class Verification(Sampling):
    drafts: Sequence[int | None]  # For each draw, the draft that it follows, if any.

    def valid_draws(self, token_ids: Sequence[int]) -> Iterator[Draw]:
        """A draw after a draft counts if the draw before it counted, and gave that draft."""
        valid = True
        for draw, draft in zip(self.draws, self.drafts, strict=True):
            valid = draft is None or (valid and draft == token_ids[draw.sample - 1])
            if valid:
                yield draw


@dataclass(frozen=True, slots=True, kw_only=True)
class Proposed(Outcome):
    """A token from a step of the draft model."""

    sequence: int
    token: int
