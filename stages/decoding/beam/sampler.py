"""A beam search's part in the sampler gatherer selects a slice's best continuations on the device."""

import numpy as np

from ....models.execution.beam_selection import Continuations
from ....models.step.records import DrawOptions
from ...processors.tensors import to_device_of
from ...requests.request import Request
from ...step.device_step import DeviceStep
from ...step.heads.sampling import Sampler
from ..logits import States, advance_states, allowed_tokens, apply_processors
from .messages import ROOT, Beam, BeamSlice


class BeamSampler(Sampler[BeamSlice]):
    def __init__(self, request: Request) -> None:
        super().__init__(request)
        # Each beam gets a greedy draw, whose log-probability normalises its row.
        self.options = DrawOptions(top_logprobs=request.config.top_logprobs)
        self._position = 0
        self._parents: dict[Beam, States] = {}  # The processors' states in the round before,
        self._states = {ROOT: request.processor_states}  # and in this one.

    def after_draws(self, sampling: BeamSlice, step: DeviceStep) -> None:
        try:
            self._select(sampling, step)
        except BaseException as error:
            step.faults[sampling.samples.start] = error

    def _select(self, sampling: BeamSlice, step: DeviceStep) -> None:
        request, logits = self.request, step.logits[sampling.logit_rows]
        out = step.section(sampling.candidates)
        beams = [sampling.beams[draw.sequence] for draw in sampling.draws]
        totals = to_device_of(logits, np.array([beam.total for beam in beams], np.float32))
        continuations = Continuations(logits, step.samples[sampling.samples], totals)
        if not request.processors:
            return continuations.select(out)
        states = self._states_of(beams, sampling.draws[0].position)
        if allowed := allowed_tokens(request, states):
            rows, tokens = (to_device_of(logits, each) for each in allowed)
            return continuations.select_among(rows, tokens, out)
        logprobs = step.processed.writable(sampling.logit_rows)
        continuations.write_logprobs(logprobs)
        apply_processors(request, states, logprobs)
        return continuations.select_processed(logprobs, out)

    def _states_of(self, beams: list[Beam], position: int) -> list[States]:
        if position > self._position:
            self._position, self._parents, self._states = position, self._states, {}
        for beam in beams:
            if beam.parent and beam.token:
                self._states[beam] = advance_states(self.request, self._parents[beam.parent], beam.token.id)
        return [self._states[beam] for beam in beams]
