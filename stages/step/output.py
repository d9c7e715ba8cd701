"""A step's output travels in one buffer: first its samples, and then a typed section for each other head."""

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...models.step.limits import MAX_SEQUENCES, StepLimits
from ...models.step.records import SAMPLE, SAMPLE_WORDS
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


@dataclass(frozen=True, slots=True)
class StepOutput:
    """The host's side of the buffer. It is valid once the step has been downloaded."""

    samples: NDArray[np.void]  # They come first, since the next forward finds its tokens by their index.
    sections: NDArray[np.int32]
    faults: dict[int, BaseException] = field(default_factory=dict)  # What processors raised, by sample.

    @classmethod
    def within(cls, words: NDArray[np.int32], samples: int) -> "StepOutput":
        end = samples * SAMPLE_WORDS
        return cls(words[:end].view(SAMPLE), words[end:])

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
    return [
        Token(token, logprob, _likeliest(top_tokens[:top], top_logprobs[:top]) if top else {})
        for token, logprob, top_tokens, top_logprobs in samples.tolist()
    ]


def _likeliest(tokens: NDArray[np.int32], logprobs: NDArray[np.float32]) -> dict[int, float]:
    pairs = zip(tokens.tolist(), logprobs.tolist(), strict=True)
    return {token: logprob for token, logprob in pairs if logprob > -math.inf}
