"""The sampling kernel's records as tokens."""

import math

import numpy as np
from numpy.typing import NDArray

from ..errors import RequestFailed
from ..request import Request, Token


def read_tokens(request: Request, samples: NDArray[np.void]) -> list[Token]:
    wanted = request.config.top_logprobs
    return [
        Token(token, logprob, _top(top_tokens[:wanted], top_logprobs[:wanted]) if wanted else {})
        for token, logprob, top_tokens, top_logprobs in samples.tolist()
    ]


def no_token() -> RequestFailed:
    return RequestFailed("no token can be sampled: all are masked, or the logits are not finite")


def processor_fault(cause: BaseException) -> RequestFailed:
    error = RequestFailed(f"a logits processor raised {cause!r}")
    error.__cause__ = cause
    return error


def _top(tokens: NDArray[np.int32], logprobs: NDArray[np.float32]) -> dict[int, float]:
    pairs = zip(tokens.tolist(), logprobs.tolist(), strict=True)
    return {token: logprob for token, logprob in pairs if logprob > -math.inf}
