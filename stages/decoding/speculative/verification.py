"""Speculative decoding's parts in the sampler gatherer and the dispatcher check the drafts."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from ...step.heads.sampling import Draw, Sampling
from ...step.output import StepOutput
from ..plain.output import PlainOutput
from ..plain.planner import Drawn
from ..plain.sampler import PlainSampler, StatesOrFault


@dataclass(frozen=True, slots=True)
class Verification(Sampling):
    drafts: Sequence[int | None]  # For each draw, the draft that it follows, if any.

    def valid_draws(self, token_ids: Sequence[int]) -> Iterator[tuple[int, Draw]]:
        """A draw after a draft counts if the draw before it counted, and gave that draft."""
        valid = True
        for index, draft in enumerate(self.drafts):
            valid = draft is None or (valid and draft == token_ids[index - 1])
            if valid:
                yield index, self.draws[index]


class SpeculativeSampler(PlainSampler):
    def _row_states(self, sampling: Sampling) -> dict[int, StatesOrFault]:
        """The processors of a draft's row have seen the drafts up to it."""
        assert isinstance(sampling, Verification)
        by_row = super()._row_states(sampling)
        for draw, draft in zip(sampling.draws, sampling.drafts, strict=True):
            if draft is not None:
                by_row[draw.logit_row] = self._after(by_row[draw.logit_row - 1], draft)
        return by_row


class SpeculativeOutput(PlainOutput):
    def process(self, sampling: Sampling, output: StepOutput) -> Drawn:
        drawn = super().process(sampling, output)
        sequences = {index for index, _ in drawn.tokens}
        return replace(drawn, accepted_tokens=len(drawn.tokens) - len(sequences))


def verdicts(drafts: list[int], drawn: list[int]) -> Iterator[bool]:
    """Whether each draft was right, up to the first that was not."""
    for draft, token in zip(drafts, drawn, strict=False):
        yield draft == token
        if draft != token:
            return
