"""The states of every sequence's logits processors. Used on the compute thread only.

A fault is charged to a sequence, not to its request: the sequence may have met a stop string, which only
the dispatcher knows. No signal is raised on this thread, so even a `SystemExit` is a processor's own.
"""

from collections.abc import Sequence
from typing import Any
from weakref import WeakKeyDictionary

from torch import Tensor

from ..processors.catalog.trie import Allowed
from ..processors.processed import ProcessedLogits
from ..requests.request import AdmittedRequest, Request
from ..step.plan import Sampling

States = tuple[Any, ...]  # One for each of a request's processors.


class ProcessorStates:
    def __init__(self) -> None:
        # By sequence index. A sequence that has no entry yet is still in the prompt's states.
        self._states: WeakKeyDictionary[Request, dict[int, States | BaseException]] = WeakKeyDictionary()

    def advance(self, sampling: Sampling, tokens: list[int]) -> None:
        """Moves each draw's sequence on by its token. What is raised becomes its state."""
        request = sampling.request
        states = self._of(request)
        for index, draw in sampling.accepted(tokens):
            token, before = tokens[index], states.get(draw.sequence, request.processor_states)
            ends = token in request.stop_token_ids or draw.position + 1 >= request.max_new_tokens
            # Sequences that draw in turn have to know of each other's last tokens too.
            if not ends or request.config.in_turn:
                states[draw.sequence] = _after(request, before, token)

    def apply(
        self, sampling: Sampling, logits: Tensor, processed: ProcessedLogits
    ) -> dict[int, BaseException]:
        """Fills the sampling's rows of `processed`. Returns the faults, by sample."""
        request, rows = sampling.request, sampling.logit_rows
        states = self._of(request)
        by_row: dict[int, States | BaseException] = {}
        for draw in sampling.draws:
            by_row[draw.logit_row] = (
                states.get(draw.sequence, request.processor_states)
                if draw.draft is None
                else _after(request, by_row[draw.logit_row - 1], draw.draft)
            )
        if (fault := _apply(request, list(by_row.values()), logits, processed, rows)) is None:
            return {}
        faults = {
            row: _apply(request, [own], logits, processed, slice(row, row + 1))
            for row, own in by_row.items()
            if len(by_row) > 1
        }
        if all(each is None for each in faults.values()):  # No row is to blame on its own.
            faults = dict.fromkeys(by_row, fault)
        samples = enumerate(sampling.draws, sampling.first_sample)
        return {sample: error for sample, draw in samples if (error := faults[draw.logit_row]) is not None}

    def _of(self, request: Request) -> dict[int, States | BaseException]:
        if request not in self._states:
            self._states[request] = dict(request.resume.states)
        return self._states[request]


def advanced(request: AdmittedRequest, states: States, token: int) -> States:
    pairs = zip(request.processors, states, strict=True)
    return tuple(processor.advance(state, token) for processor, state in pairs)


def allowed_alone(request: Request, states: Sequence[States]) -> Allowed | None:
    """A constraint on its own names the few tokens that it allows, and the rest are never read."""
    only = request.constraint if request.processors == (request.constraint,) else None
    return only.allowed([state for (state,) in states]) if only else None


def _after(request: Request, states: States | BaseException, token: int) -> States | BaseException:
    try:
        return states if isinstance(states, BaseException) else advanced(request, states, token)
    except BaseException as error:
        return error


def apply_all(request: Request, states: Sequence[States], logits: Tensor) -> None:
    for processor, own_states in zip(request.processors, zip(*states, strict=True), strict=True):
        result = processor.apply(own_states, logits)
        if result is not None and result is not logits:
            logits.copy_(_checked(result, logits))


def _apply(
    request: Request,
    states: Sequence[States | BaseException],
    logits: Tensor,
    processed: ProcessedLogits,
    rows: slice,
) -> BaseException | None:
    sound = []
    for each in states:
        if isinstance(each, BaseException):
            return each
        sound.append(each)
    try:
        if allowed := allowed_alone(request, sound):
            processed.keep_only(rows, allowed, logits)
        else:
            apply_all(request, sound, processed.writable(rows).copy_(logits[rows]))
    except BaseException as error:
        return error
    return None


def _checked(result: object, logits: Tensor) -> Tensor:
    """`copy_` would broadcast a tensor of another shape."""
    if isinstance(result, Tensor) and result.shape == logits.shape:
        return result
    found = f"shape {list(result.shape)}" if isinstance(result, Tensor) else f"a {type(result).__name__}"
    raise TypeError(f"apply returned {found}; return None or a tensor of shape {list(logits.shape)}")
