"""Sends a load to a target, and times what comes back."""

import asyncio
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from time import perf_counter
from typing import Literal, Protocol

from .load import BenchError, Lengths, Load, Request

Outcome = Literal["complete", "short", "failed"]

_WARM_UP_TOKENS = 4


@dataclass(slots=True)
class Reply:
    """What came back for one request, and when. Its times are those of `perf_counter`."""

    wanted_tokens: int
    sent: float
    ended: float = 0
    # For each sequence, these are the times at which its chunks came.
    chunks: defaultdict[int, list[float]] = field(default_factory=lambda: defaultdict(list))
    prompt_tokens: int = 0
    cached_tokens: int = 0
    output_tokens: int = 0
    error: str | None = None

    def record_chunk(self, sequence: int) -> None:
        self.chunks[sequence].append(perf_counter())

    @property
    def first(self) -> float | None:
        return min((times[0] for times in self.chunks.values()), default=None)

    @property
    def outcome(self) -> Outcome:
        if self.error:
            return "failed"
        return "short" if self.output_tokens < self.wanted_tokens else "complete"


class Target(Protocol):
    vocabulary: int  # Prompts hold token ids below it.

    async def send(self, load: Load, request: Request, reply: Reply) -> None:
        """Fills in the reply's chunks and counts, or raises."""


@dataclass(frozen=True, slots=True)
class Round:
    started: float
    replies: list[Reply]  # They are in the order of the requests.

    @property
    def seconds(self) -> float:
        return max(reply.ended for reply in self.replies) - self.started


@dataclass(frozen=True, slots=True)
class Driver:
    target: Target
    timeout: float
    answered: Callable[[], None] = lambda: None

    async def warm_up(self, load: Load) -> None:
        """Sends one small request of the load's kind. If that fails, so would all the others."""
        few = Lengths(_WARM_UP_TOKENS, _WARM_UP_TOKENS)
        small = replace(load, requests=1, prompt_tokens=few, output_tokens=few, shared_tokens=0)
        (request,) = small.draw(self.target.vocabulary)
        reply = await self._send(small, request, perf_counter())
        if reply.error:
            raise BenchError(f"the warm-up request failed: {reply.error}")

    async def run(self, load: Load) -> Round:
        requests = load.draw(self.target.vocabulary)
        replies: dict[int, Reply] = {}
        started = perf_counter()

        async def client(unsent: Iterator[tuple[int, Request]]) -> None:
            for number, request in unsent:
                # A request is timed from when it was due, so that a late sender does not flatter the target.
                sent = perf_counter() if request.due is None else started + request.due
                await asyncio.sleep(sent - perf_counter())
                replies[number] = await self._send(load, request, sent)
                self.answered()

        unsent = enumerate(requests)
        await asyncio.gather(*(client(unsent) for _ in range(load.concurrency)))
        return Round(started, [replies[number] for number in range(len(requests))])

    async def _send(self, load: Load, request: Request, sent: float) -> Reply:
        reply = Reply(request.output_tokens * load.sequences, sent)
        try:
            async with asyncio.timeout(self.timeout):
                await self.target.send(load, request, reply)
        except TimeoutError:
            reply.error = f"no whole reply within {self.timeout:g} s (--timeout)"
        except Exception as error:
            reply.error = str(error) or type(error).__name__
        reply.ended = perf_counter()
        return reply
