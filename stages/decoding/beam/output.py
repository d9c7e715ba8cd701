"""A beam search between its rounds: merges the slices' candidates, and ranks the beams that have ended.

The rules are those of transformers, so that both find the same beams.
"""

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from ....models.step.records import CANDIDATE, CANDIDATE_WORDS
from ...dispatcher.follower import SequenceOutput
from ...dispatcher.records import no_token, read_tokens
from ...messages import Faults, Regrouped
from ...requests.errors import processor_fault
from ...requests.request import Request, Token
from ...step.plan import Selection
from .beam import ROOT, Beam


class Search:
    """Does not hold its request, under which it is kept weakly."""

    def __init__(self, request: Request) -> None:
        # Only a stop string needs the text of beams that may be dropped.
        self._live = {ROOT: SequenceOutput.start(request, text=bool(request.config.stop))}
        self._ended: list[tuple[float, Beam]] = []  # With their scores, the best first.
        self._slices: list[NDArray[np.void]] = []  # This round's candidates. Their rows are beams.
        self._greedy: dict[int, Token] = {}  # For each beam that this round has seen.

    def add(self, selection: Selection, samples: NDArray[np.void], faults: Faults) -> Iterator[Regrouped]:
        """Takes a slice. After a round's last, yields the next beams: none, once the results are out."""
        request = selection.request
        if request.constraint and request.constraint.ended(request.constraint_state):
            yield self._finish(request)  # There is nothing to find.
            return
        if fault := faults.get(selection.first_sample):
            raise processor_fault(fault)
        self._collect(selection, samples)
        if len(self._greedy) < len(selection.beams):
            return
        length = selection.draws[0].position + 1
        self._regroup(selection, length)
        if self._live and self._may_improve(request, length):
            yield Regrouped(request, tuple(self._live), 0)
        elif self._ended:
            yield self._finish(request)
        else:
            raise no_token(request)

    def _collect(self, selection: Selection, samples: NDArray[np.void]) -> None:
        greedy = read_tokens(selection.request, samples[selection.samples])
        words = samples[selection.first_candidate :].view(np.int32)[: selection.candidates * CANDIDATE_WORDS]
        candidates = words.view(CANDIDATE)
        if any(math.isnan(token.logprob) for token in greedy) or not candidates["total"][0] < math.inf:
            raise no_token(selection.request)
        candidates = candidates[candidates["total"] > -math.inf]
        indices = [draw.sequence for draw in selection.draws]
        candidates["row"] = np.take(indices, candidates["row"])
        self._slices.append(candidates)
        self._greedy |= zip(indices, greedy, strict=True)

    def _regroup(self, selection: Selection, length: int) -> None:
        request, config = selection.request, selection.request.config
        merged = np.concatenate(self._slices)
        ranked = merged[np.lexsort((merged["row"], -merged["total"]))[: selection.candidates]]
        width, live = config.beam_width(length - 1), dict[Beam, SequenceOutput]()
        for rank, (row, token_id, logprob, processed, total) in enumerate(ranked.tolist()):
            if len(live) == width:
                break
            parent, reported = (
                selection.beams[row],
                processed if config.logprobs_mode == "processed" else logprob,
            )
            token = Token(token_id, reported, self._greedy[row].top_logprobs)
            beam, follower = Beam(parent, token, total), self._live[parent].fork()
            delta = follower.add(request, token)
            if not delta.finish:
                live[beam] = follower
            elif rank < width or delta.item:  # Whole items are results at any rank.
                self._ended.append((total / length ** _length_penalty(request), beam))
        self._ended.sort(key=lambda entry: -entry[0])
        del self._ended[_capacity(request) :]
        self._live, self._slices, self._greedy = live, [], {}

    def _may_improve(self, request: Request, length: int) -> bool:
        if len(self._ended) < _capacity(request):
            return True
        if request.config.early_stopping is True:
            return False
        if request.config.early_stopping == "never" and _length_penalty(request) > 0:
            length = request.max_new_tokens
        best: float = next(iter(self._live)).total / length ** _length_penalty(request)
        return best > self._ended[-1][0]

    def _finish(self, request: Request) -> Regrouped:
        results, tokens = self._ended[: request.config.num_return_sequences], 0
        request.recipient.expect(len(results))
        start = SequenceOutput.start(request)
        for index, (score, beam) in enumerate(results):
            follower = start.fork()
            for token in beam.tokens():
                delta = follower.add(request, token)
                if delta.finish:
                    delta = delta._replace(finish=replace(delta.finish, score=score))
                request.recipient.add_delta(index, delta)
                tokens += 1
        return Regrouped(request, (), tokens)


def _length_penalty(request: Request) -> float:
    """A catalog's items compete by their plain probabilities, unless the caller says otherwise."""
    if request.config.length_penalty is not None:
        return request.config.length_penalty
    return 0.0 if request.catalog else 1.0


def _capacity(request: Request) -> int:
    return request.config.beam_width(request.max_new_tokens - 1)
