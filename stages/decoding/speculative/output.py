"""Speculative decoding's part in the dispatcher counts the drafts that were accepted."""

from dataclasses import replace

from ...step.heads.sampling import Sampling
from ...step.output import StepOutput
from ..plain.output import PlainOutput
from ..plain.planner import Drawn


class SpeculativeOutput(PlainOutput):
    def process(self, sampling: Sampling, output: StepOutput) -> Drawn:
        drawn = super().process(sampling, output)
        sequences = {index for index, _ in drawn.tokens}
        return replace(drawn, accepted_tokens=len(drawn.tokens) - len(sequences))
