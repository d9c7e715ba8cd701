"""The sampling kernel's records as tokens."""

import math

import numpy as np
from numpy.typing import NDArray

from ..requests.errors import RequestFailed
from ..requests.request import Request, Token

# The options that rule tokens out.
_MASKS = (
    "response_format",
    "structured_outputs",
    "catalog",
    "no_repeat_ngram_size",
    "min_new_tokens",
    "logits_processors",
)


def read_tokens(request: Request, samples: NDArray[np.void]) -> list[Token]:
    wanted = request.config.top_logprobs
    return [
        Token(token, logprob, _top(top_tokens[:wanted], top_logprobs[:wanted]) if wanted else {})
        for token, logprob, top_tokens, top_logprobs in samples.tolist()
    ]


def no_token(request: Request) -> RequestFailed:
    message = "no token can be sampled: all are masked, or the logits are not finite"
    if masks := [name for name in _MASKS if getattr(request.config, name)]:
        remedy = "Loosen it." if len(masks) == 1 else "Together they may allow none: leave one out."
        message += f". This request masks tokens by {' and '.join(masks)}. {remedy}"
    return RequestFailed(message)


def _top(tokens: NDArray[np.int32], logprobs: NDArray[np.float32]) -> dict[int, float]:
    pairs = zip(tokens.tolist(), logprobs.tolist(), strict=True)
    return {token: logprob for token, logprob in pairs if logprob > -math.inf}
