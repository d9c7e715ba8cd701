"""The states of every sequence's logits processors. Used on the compute thread only."""

from typing import Any
from weakref import WeakKeyDictionary

from torch import Tensor

from ..plan import Sampling
from ..request import Request


class ProcessorStates:
    def __init__(self) -> None:
        # By sequence index. A sequence that has no entry yet is still in the prompt's states.
        self._states: WeakKeyDictionary[Request, dict[int, tuple[Any, ...]]] = WeakKeyDictionary()

    def advance(self, sampling: Sampling, tokens: list[int]) -> None:
        """Moves each sequence on by its token among the step's."""
        request = sampling.request
        states = self._states.setdefault(request, {})
        for sample, draw in enumerate(sampling.draws, sampling.first_sample):
            token = tokens[sample]
            if token in request.stop_token_ids or draw.position + 1 >= request.max_new_tokens:
                continue  # The sequence ends here.
            before = states.get(draw.sequence, request.processor_states)
            states[draw.sequence] = tuple(
                processor.advance(state, token)
                for processor, state in zip(request.processors, before, strict=True)
            )

    def apply(self, sampling: Sampling, logits: Tensor) -> None:
        """Processes the sampling's logit rows in place."""
        request = sampling.request
        states = self._states.get(request, {})
        by_row = {
            draw.logit_row: states.get(draw.sequence, request.processor_states) for draw in sampling.draws
        }
        for processor, own_states in zip(request.processors, zip(*by_row.values(), strict=True), strict=True):
            result = processor.apply(own_states, logits)
            if result is not None and result is not logits:
                logits.copy_(result)
