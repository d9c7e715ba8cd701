"""Speculative decoding's part in the sampler gatherer shows the drafts to the logits processors."""

from ...step.heads.sampling import Sampling
from ..plain.sampler import PlainSampler, StatesOrFault
from .messages import Verification


class SpeculativeSampler(PlainSampler):
    def _row_states(self, sampling: Sampling) -> dict[int, StatesOrFault]:
        assert isinstance(sampling, Verification)
        by_row = super()._row_states(sampling)
        for draw, draft in zip(sampling.draws, sampling.drafts, strict=True):
            if draft is not None:
                by_row[draw.logit_row] = self._after(by_row[draw.logit_row - 1], draft)
        return by_row
