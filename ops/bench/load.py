"""What a benchmark asks for: its requests, and when they are sent."""

import math
import random
from dataclasses import dataclass
from itertools import accumulate
from typing import Literal

from ...pipeline import HeadraceError

Form = Literal["tokens", "text", "chat"]

# Each is one token, with its space, in the usual vocabularies.
_PROSE = (
    "the old mill by a river has one wheel that can turn all day and night when water from high ground "
    "runs down to it so people who live near this place bring their food home in good time for work"
)
_WORDS = _PROSE.split()


class BenchError(HeadraceError):
    """The benchmark cannot be run as it was asked for."""


@dataclass(frozen=True, slots=True)
class Lengths:
    least: int
    most: int

    def draw(self, rng: random.Random) -> int:
        return rng.randint(self.least, self.most)


@dataclass(frozen=True, slots=True)
class Request:
    prompt: list[int] | str
    output_tokens: int  # Each sequence has so many.
    due: float | None  # It is sent so many seconds after the start or, with None, when a client is free.


@dataclass(frozen=True, slots=True, kw_only=True)
class Load:
    requests: int
    prompt_tokens: Lengths  # These come after the shared ones.
    output_tokens: Lengths
    shared_tokens: int = 0
    form: Form = "tokens"
    n: int = 1
    beams: int = 1
    temperature: float = 0
    top_k: int | None = None
    top_p: float | None = None
    ignore_eos: bool = True
    stream: bool = True
    clients: int | None = None
    rate: float | None = None
    seed: int = 0

    def __post_init__(self) -> None:
        if self.clients and self.rate:
            raise BenchError("give --clients or --rate, not both")
        if self.rate is not None and not 0 < self.rate < math.inf:
            raise BenchError(f"--rate is {self.rate}; it has to be finite and above 0")
        if self.beams > 1 and (self.n > 1 or self.temperature or self.top_k or self.top_p is not None):
            raise BenchError("beams are not sampled, and all are returned. Leave out -n and sampling flags.")
        if not self.temperature and (self.top_k is not None or self.top_p is not None):
            raise BenchError("--top-k and --top-p need a --temperature above 0, or the load is greedy")

    @property
    def sequences(self) -> int:
        return max(self.n, self.beams)

    @property
    def streamed(self) -> bool:
        """A beam is known only at the end of its search."""
        return self.stream and self.beams == 1

    @property
    def concurrency(self) -> int:
        return self.requests if self.rate else min(self.clients or 1, self.requests)

    @property
    def sampling(self) -> dict[str, float]:
        given = {"temperature": self.temperature, "top_k": self.top_k, "top_p": self.top_p}
        return {name: value for name, value in given.items() if value is not None}

    def draw(self, vocabulary: int) -> list[Request]:
        """Lengths and times follow from the seed. Prompts are new each time, so no cache has seen them."""
        rng = random.Random(self.seed)
        lengths = [(self.prompt_tokens.draw(rng), self.output_tokens.draw(rng)) for _ in range(self.requests)]
        gaps = (rng.expovariate(self.rate or 1) for _ in lengths[1:])
        ids = range(vocabulary // 10, vocabulary)  # The lowest tend to be special tokens.
        shared = random.choices(ids, k=self.shared_tokens)
        return [
            Request(self._written(shared + random.choices(ids, k=own)), output, due if self.rate else None)
            for (own, output), due in zip(lengths, accumulate(gaps, initial=0.0), strict=True)
        ]

    def _written(self, ids: list[int]) -> list[int] | str:
        return ids if self.form == "tokens" else " ".join(_WORDS[each % len(_WORDS)] for each in ids)
