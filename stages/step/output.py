"""A step's output travels in one buffer: first its samples, and then a typed section for each other head."""

import math
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from ...models.step.limits import MAX_SEQUENCES, StepLimits
from ...models.step.records import SAMPLE_WORDS
from ..requests.request import Token


@dataclass(frozen=True, slots=True)
class Section:
    """A run of records of one type."""

    dtype: np.dtype[Any]
    count: int
    start: int  # In words, from the end of the samples.

    @property
    def words(self) -> slice:
        return slice(self.start, self.start + self.count * self.dtype.itemsize // 4)


@dataclass(frozen=True)
class StepOutput:
    """The host's side of the buffer. It is valid once the step has been downloaded."""

    samples: NDArray[np.void]  # They come first, since the next forward finds its tokens by their index.
    sections: NDArray[np.int32]
    faults: dict[int, BaseException] = field(default_factory=dict)  # What processors raised, by sample.

    @cached_property
    def token_ids(self) -> list[int]:
        """Each sample's token. One conversion for the step is far quicker than one for each request."""
        return cast(list[int], self.samples["token"].tolist())

    @cached_property
    def logprobs(self) -> list[float]:
        return cast(list[float], self.samples["logprob"].tolist())

    def token(self, sample: int, top: int) -> Token:
        """Reads a sample, with its `top` likeliest tokens."""
        likeliest = _likeliest(self.samples[sample], top) if top else {}
        return Token(self.token_ids[sample], self.logprobs[sample], likeliest)

    def read(self, section: Section) -> NDArray[Any]:
        return self.sections[section.words].view(section.dtype)


def reserved_words(limits: StepLimits, tokens: int, rows: int) -> int:
    """The words set aside: a score for each token, and a sample and a hidden state for each row."""
    return tokens * SAMPLE_WORDS + rows * (SAMPLE_WORDS + limits.hidden)


def output_capacity(limits: StepLimits) -> int:
    """The buffer's size: what a full step has set aside, plus the samples of the widest fan-out."""
    return reserved_words(limits, limits.tokens, limits.rows) + MAX_SEQUENCES * SAMPLE_WORDS


def read_tokens(samples: NDArray[np.void], top: int) -> list[Token]:
    """Reads SAMPLE records, each with its `top` likeliest tokens."""
    records = zip(samples["token"].tolist(), samples["logprob"].tolist(), samples, strict=True)
    return [Token(token, logprob, _likeliest(each, top) if top else {}) for token, logprob, each in records]


def _likeliest(sample: np.void, top: int) -> dict[int, float]:
    pairs = zip(sample["top_tokens"][:top].tolist(), sample["top_logprobs"][:top].tolist(), strict=True)
    return {token: logprob for token, logprob in pairs if logprob > -math.inf}
