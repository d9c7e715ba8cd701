"""The fifth stage: hands each request its rows, checks for stops, and settles the step."""

import math
from collections.abc import Iterator, Mapping
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import NDArray

from .errors import RequestFailed
from .messages import Outcome, Sampled, Settled
from .plan import Draw, Sampling, Scoring
from .request import Ending, Request, TextReader, Token


class Dispatcher:
    def __init__(self) -> None:
        # The readers of a request's unfinished sequences, by index.
        self._readers: WeakKeyDictionary[Request, dict[int, TextReader]] = WeakKeyDictionary()

    async def __call__(self, sampled: Sampled) -> Settled:
        faults = await sampled.returned.wait()
        outcomes: list[Outcome] = []
        for scoring in sampled.plan.scorings:
            _score(scoring, sampled.samples)
        for sampling in sampled.plan.samplings:
            if not sampling.request.recipient.listening:
                continue
            try:
                outcomes += self._dispatch(sampling, sampled.samples, faults)
            except Exception as error:  # A tokenizer may refuse to decode what the model has drawn.
                _fail(sampling.request, f"its output could not be delivered: {error!r}", error)
        return Settled(sampled.plan.number, tuple(outcomes))

    def _dispatch(
        self, sampling: Sampling, samples: NDArray[np.void], faults: Mapping[int, BaseException]
    ) -> Iterator[Outcome]:
        request = sampling.request
        if request not in self._readers:
            self._readers[request] = {
                draw.sequence: request.recipient.new_reader() for draw in sampling.draws
            }
        readers = self._readers[request]
        tokens = _tokens(request, samples, sampling.first_sample, len(sampling.draws))
        for sample, (draw, token) in enumerate(
            zip(sampling.draws, tokens, strict=True), sampling.first_sample
        ):
            if draw.sequence not in readers:
                continue  # Computed past a stop.
            if sample in faults:
                _fail(request, f"a logits processor raised {faults[sample]!r}", faults[sample])
                return
            if math.isnan(token.logprob):
                _fail(request, "no token can be sampled: all are masked, or the logits are not finite")
                return
            finished = _deliver(request, draw, token, readers[draw.sequence])
            if finished:
                del readers[draw.sequence]
            yield Outcome(request, draw.sequence, token.id, finished)


def _deliver(request: Request, draw: Draw, token: Token, reader: TextReader) -> bool:
    """Gives the token to the caller, and says whether it ends its sequence."""
    if request.max_new_tokens == 0:  # Its one draw only marks the end of the prompt.
        request.recipient.generated(draw.sequence, None, "", Ending("length"))
        return True
    length = draw.position + 1
    may_stop = length >= request.config.min_new_tokens
    ending = None
    if token.id in request.stop_token_ids:
        text, stop, ending = "", None, Ending("stop", token.id)
    else:
        text, stop = reader.add(token.id, may_stop=may_stop)
        if length == request.max_new_tokens:
            ending = Ending("length")
    if ending and stop is None:
        rest, stop = reader.flush(may_stop=may_stop)
        text += rest
    if stop is not None:
        ending = Ending("stop", stop)
    request.recipient.generated(draw.sequence, token, text, ending)
    return ending is not None


def _score(scoring: Scoring, samples: NDArray[np.void]) -> None:
    tokens = _tokens(scoring.request, samples, scoring.first_sample, len(scoring.targets))
    if any(math.isnan(token.logprob) for token in tokens):
        _fail(scoring.request, "the prompt cannot be scored: its logits are not finite")
    elif scoring.request.recipient.listening:
        scoring.request.recipient.scored(tokens)


def _tokens(request: Request, samples: NDArray[np.void], first: int, count: int) -> list[Token]:
    wanted = request.config.top_logprobs
    return [
        Token(token, logprob, _top(top_tokens[:wanted], top_logprobs[:wanted]) if wanted else {})
        for token, logprob, top_tokens, top_logprobs in samples[first : first + count].tolist()
    ]


def _top(tokens: NDArray[np.int32], logprobs: NDArray[np.float32]) -> dict[int, float]:
    pairs = zip(tokens.tolist(), logprobs.tolist(), strict=True)
    return {token: logprob for token, logprob in pairs if logprob > -math.inf}


def _fail(request: Request, message: str, cause: BaseException | None = None) -> None:
    error = RequestFailed(message)
    error.__cause__ = cause
    request.recipient.fail(error)
