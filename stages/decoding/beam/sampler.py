"""Selects the best continuations of a slice of beams. Used on the compute thread only."""

from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

import numpy as np
from torch import Tensor

from ....models.execution.beam_selection import Continuations
from ....models.step.records import CANDIDATE_WORDS
from ...processors.processed import ProcessedLogits
from ...processors.tensors import to_device_of
from ...requests.request import Request
from ...sampler_gatherer.states import States, advanced, allowed_alone, apply_all
from ...step.plan import Selection
from .beam import Beam


@dataclass(slots=True)
class _Round:
    position: int = 0
    parents: dict[Beam, States] = field(default_factory=dict)
    states: dict[Beam, States] = field(default_factory=dict)


class BeamSelector:
    def __init__(self) -> None:
        self._rounds: WeakKeyDictionary[Request, _Round] = WeakKeyDictionary()

    def select(
        self, selection: Selection, logits: Tensor, processed: ProcessedLogits, samples: Tensor
    ) -> None:
        """Follows the sampling kernel, whose greedy draw of each beam normalises its row."""
        request, rows = selection.request, selection.logit_rows
        beams = [selection.beams[draw.sequence] for draw in selection.draws]
        totals = to_device_of(logits, np.array([beam.total for beam in beams], np.float32))
        continuations = Continuations(logits[rows], samples[selection.samples], totals)
        words = samples[selection.first_candidate :].view(-1)[: selection.candidates * CANDIDATE_WORDS]
        out = words.view(-1, CANDIDATE_WORDS)
        if not request.processors:
            return continuations.select(out)
        states = self._states(request, selection.draws[0].position, beams)
        if allowed := allowed_alone(request, states):
            return continuations.select_among(
                to_device_of(logits, allowed[0]), to_device_of(logits, allowed[1]), out
            )
        continuations.write_logprobs(logprobs := processed.writable(rows))
        apply_all(request, states, logprobs)
        return continuations.select_processed(logprobs, out)

    def _states(self, request: Request, position: int, beams: list[Beam]) -> list[States]:
        current = self._rounds.setdefault(request, _Round())
        if current.position < position:
            current = self._rounds[request] = _Round(position, current.states)
        for beam in beams:
            current.states[beam] = (
                advanced(request, current.parents[beam.parent], beam.token.id)
                if beam.parent and beam.token
                else request.processor_states
            )
        return [current.states[beam] for beam in beams]
