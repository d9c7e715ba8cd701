"""Waits for a step's samples, and hands them to their requests."""

import math
from collections.abc import Iterable, Iterator
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import NDArray

from ..decoding.beam.output import Search
from ..messages import Drawn, Faults, Outcome, Proposed, Sampled, Settled
from ..processors.interface import NothingLeft
from ..requests.errors import RequestFailed, processor_fault
from ..requests.request import Delta, Finish, Request
from ..step.plan import Plan, Sampling, Scoring, Selection
from .follower import SequenceOutput
from .records import no_token, read_tokens


class Dispatcher:
    def __init__(self) -> None:
        # The followers of a request's unfinished sequences, by index.
        self._followers: WeakKeyDictionary[Request, dict[int, SequenceOutput]] = WeakKeyDictionary()
        self._searches: WeakKeyDictionary[Request, Search] = WeakKeyDictionary()

    async def __call__(self, sampled: Sampled) -> Settled:
        faults = await sampled.returned.wait()
        plan, samples = sampled.plan, sampled.samples
        if plan.drafting:
            return Settled(plan.number, tuple(_proposals(plan, samples)))
        outcomes: list[Outcome] = []
        for readout in plan.readouts:
            if readout.request.recipient.listening:
                readout.request.recipient.set_hidden_state(samples.view(np.float32)[readout.words].copy())
        for scoring in plan.scorings:
            outcomes += _guarded(scoring.request, _score(scoring, samples))
        for sampling in plan.samplings:
            outcomes += _guarded(sampling.request, self._deliver(sampling, samples, faults))
        for selection in plan.selections:
            outcomes += _guarded(selection.request, self._search(selection, samples, faults))
        return Settled(plan.number, tuple(outcomes))

    def _deliver(self, sampling: Sampling, samples: NDArray[np.void], faults: Faults) -> Iterator[Outcome]:
        request = sampling.request
        if request not in self._followers:
            start, outputs = SequenceOutput.start(request), request.unfinished()
            self._followers[request] = {index: start.after(request, outputs[index]) for index in outputs}
        followers = self._followers[request]
        tokens = read_tokens(request, samples[sampling.samples])
        for index, draw in sampling.accepted([token.id for token in tokens]):
            sample, token = sampling.first_sample + index, tokens[index]
            if not (follower := followers.get(draw.sequence)):
                continue  # Computed past a stop.
            if request.max_new_tokens == 0:  # Its one draw only marks the end of the prompt.
                delta = Delta(finish=Finish("length"))
            elif isinstance(faults.get(sample), NothingLeft):
                delta = follower.end(request, Finish("stop"), Delta())
            elif sample in faults:
                raise processor_fault(faults[sample])
            elif math.isnan(token.logprob):
                raise no_token(request)
            else:
                delta = follower.add(request, token)
            request.recipient.add_delta(draw.sequence, delta)
            if delta.finish:
                del followers[draw.sequence]
            ended, given = bool(delta.finish), bool(delta.token)
            yield Drawn(request, draw.sequence, token.id, ended, given, draw.draft is not None)

    def _search(self, selection: Selection, samples: NDArray[np.void], faults: Faults) -> Iterator[Outcome]:
        if selection.request not in self._searches:
            self._searches[selection.request] = Search(selection.request)
        yield from self._searches[selection.request].add(selection, samples, faults)


def _proposals(plan: Plan, samples: NDArray[np.void]) -> Iterator[Proposed]:
    for sampling in plan.samplings:
        for draw, token in zip(sampling.draws, samples["token"][sampling.samples].tolist(), strict=True):
            yield Proposed(sampling.request, draw.sequence, token)


def _score(scoring: Scoring, samples: NDArray[np.void]) -> Iterator[Outcome]:
    tokens = read_tokens(scoring.request, samples[scoring.samples])
    if any(math.isnan(token.logprob) for token in tokens):
        raise RequestFailed("the prompt cannot be scored: its logits are not finite")
    scoring.request.recipient.add_prompt_scores(tokens)
    yield from ()


def _guarded(request: Request, work: Iterable[Outcome]) -> list[Outcome]:
    """Does the work if the caller still listens. What goes wrong fails this request alone."""
    try:
        return list(work) if request.recipient.listening else []
    except RequestFailed as error:
        request.recipient.fail(error.with_traceback(None))
    except Exception as cause:  # A tokenizer may refuse to decode what the model has drawn.
        failure = RequestFailed(f"its output could not be delivered: {cause!r}")
        failure.__cause__ = cause
        request.recipient.fail(failure)
    return []
