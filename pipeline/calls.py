"""The calls that generate, which an engine and a client of a remote one both have."""

from abc import ABC, abstractmethod
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from dataclasses import dataclass
from typing import Generic, Protocol, TypeVar, Unpack

from ..stages.requests.config import GenerationConfig, GenerationOptions
from .admission.prompts.reader import Prompt
from .misuse import on_misuse
from .results import Result


@dataclass(frozen=True, slots=True)
class GenerationCall:
    prompt: Prompt
    config: GenerationConfig | None
    options: GenerationOptions
    request_id: str | None
    wait: bool


class _Running(Protocol):
    async def result(self) -> Result: ...


StreamT = TypeVar("StreamT", bound=_Running)


class GenerationAPI(ABC, Generic[StreamT]):
    async def generate(
        self,
        prompt: Prompt,
        config: GenerationConfig | None = None,
        *,
        request_id: str | None = None,
        wait: bool = True,
        **options: Unpack[GenerationOptions],
    ) -> Result:
        """Continues text, token ids or chat messages. Cancelling the call aborts the request.

        When the engine is full the call waits its turn or, with `wait=False`, raises `Overloaded`.
        """
        call = GenerationCall(prompt, config, options, request_id, wait)
        async with self._submit(call, streamed=False) as stream:
            return await stream.result()

    @on_misuse(
        "write `async with engine.stream(…) as updates:`, and in that block `async for update in updates:`"
    )
    @asynccontextmanager
    async def stream(
        self,
        prompt: Prompt,
        config: GenerationConfig | None = None,
        *,
        request_id: str | None = None,
        wait: bool = True,
        **options: Unpack[GenerationOptions],
    ) -> AsyncIterator[StreamT]:
        """Generates as `generate` does, with updates as tokens come. Leaving the block aborts it."""
        call = GenerationCall(prompt, config, options, request_id, wait)
        async with self._submit(call, streamed=True) as stream:
            yield stream

    @abstractmethod
    def _submit(self, call: GenerationCall, *, streamed: bool) -> AbstractAsyncContextManager[StreamT]:
        """Runs the request for the time of the block. Unless it is `streamed`, only its result is read."""
