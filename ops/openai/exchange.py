"""What completions and chat share: running the prompts, and everything in a reply but a choice's text."""

import asyncio
import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Iterable
from contextlib import AsyncExitStack, asynccontextmanager
from typing import Any, ClassVar, Protocol

from ...pipeline import GenerationConfig, Result, Sequence, Stream, Update
from ...pipeline.admission.prompts.reader import Prompt
from .fields import GenerationFields
from .models import Served
from .vectors import hidden_states_field
from .wire import Json


class ChoiceWriter(Protocol):
    """Writes the fields that are a route's own, for one choice."""

    def whole(self, sequence: Sequence) -> Json: ...

    def opening(self) -> Json | None:
        """A chunk to go before any text."""

    def chunk(self, update: Update) -> Json: ...


class Exchange(ABC):
    """One request and its reply. Inside `running`, call either `whole` or `stream`."""

    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(
        self, served: Served, fields: GenerationFields, prompts: list[Prompt], config: GenerationConfig
    ) -> None:
        self.streamed = fields.stream
        self._engine = served.engine
        self._model = served.name(fields.model)
        self._prompts = prompts
        self._config = config
        self._with_token_ids = fields.return_token_ids
        self._with_usage = bool(fields.stream_options and fields.stream_options.include_usage)
        self._id = f"{self.id_prefix}-{uuid.uuid4().hex}"
        self._created = int(time.time())
        self._streams: list[Stream] = []

    @asynccontextmanager
    async def running(self, request_id: str | None = None, *, wait: bool = False) -> AsyncIterator[None]:
        """Admits every prompt, so a refusal comes before any reply. Leaving the block aborts them."""
        async with AsyncExitStack() as stack:
            for number, prompt in enumerate(self._prompts):
                name = (request_id or self._id) + (f"-{number}" if len(self._prompts) > 1 else "")
                # Once let in, a list waits for places. It could otherwise never be longer than max_requests.
                entry = self._engine.stream(prompt, self._config, request_id=name, wait=wait or number > 0)
                self._streams.append(await stack.enter_async_context(entry))
            yield

    async def whole(self) -> Json:
        results = [await stream.result() for stream in self._streams]
        if self._config.top_logprobs or self._config.prompt_logprobs:  # Up to millions of entries.
            return await asyncio.to_thread(self._whole, results)
        return self._whole(results)

    async def stream(self, emit: Callable[[Json], Awaitable[None]]) -> None:
        """Calls `emit` with one chunk at a time. While it waits, a choice's updates merge."""
        if len(self._streams) == 1:
            await self._relay(0, emit)
        else:
            turn = asyncio.Lock()

            async def in_turn(chunk: Json) -> None:
                async with turn:
                    await emit(chunk)

            await _together(self._relay(number, in_turn) for number in range(len(self._streams)))
        if not (self._with_usage or self._config.return_hidden_states):
            return
        results = [await stream.result() for stream in self._streams]
        empty: Json = self._chunk_head(self._streams[0]) | {"choices": []}
        if self._config.return_hidden_states:
            await emit(empty | hidden_states_field(results[0]))
        if self._with_usage:
            await emit(empty | {"usage": _usage(results)})

    @abstractmethod
    def _writer(self, number: int) -> ChoiceWriter:
        """For a choice of the prompt with this number, which has been computed by now."""

    def _whole(self, results: list[Result]) -> Json:
        head = self._head(self.whole_object, self._streams[0])
        choices = []
        for number, (stream, result) in enumerate(zip(self._streams, results, strict=True)):
            # New weights or a new catalog may have come between two prompts of a list.
            newer = {name: version for name, version in _versions(stream).items() if version != head[name]}
            for sequence in result.sequences:
                choice = self._choice(number, sequence) | self._writer(number).whole(sequence)
                choice |= self._prompt_fields(number) if sequence.index == 0 else {}
                choices.append(choice | {"cum_logprob": sequence.cum_logprob} | newer)
        return head | {"choices": choices, "usage": _usage(results)} | hidden_states_field(results[0])

    async def _relay(self, number: int, emit: Callable[[Json], Awaitable[None]]) -> None:
        head = self._chunk_head(self._streams[number])
        writers: list[ChoiceWriter] = []
        begun = False  # Of the first choice.
        async for update in self._streams[number]:
            while len(writers) <= update.index:  # Clients list the choices in the order of their openings.
                writers.append(self._writer(number))
                if opening := writers[-1].opening():
                    await emit(
                        head | {"choices": [{"index": self._index(number, len(writers) - 1)} | opening]}
                    )
            choice = self._choice(number, update) | writers[update.index].chunk(update)
            if update.index == 0 and not begun:
                begun = True
                choice |= self._prompt_fields(number)
            await emit(head | {"choices": [choice]})

    def _head(self, kind: str, stream: Stream) -> Json:
        return {"id": self._id, "object": kind, "created": self._created, "model": self._model} | _versions(
            stream
        )

    def _chunk_head(self, stream: Stream) -> Json:
        return self._head(self.chunk_object, stream) | ({"usage": None} if self._with_usage else {})

    def _choice(self, number: int, output: Sequence | Update) -> Json:
        choice: Json = {
            "index": self._index(number, output.index),
            "finish_reason": output.finish_reason,
            "stop_reason": output.stop_reason,
            "score": output.score,
            "items": [{"ids": item.ids, "token_ids": item.token_ids} for item in output.items],
        }
        if self._with_token_ids:
            choice["token_ids"] = output.token_ids
        return choice

    def _index(self, number: int, sequence: int) -> int:
        return number * self._config.num_return_sequences + sequence

    def _prompt_fields(self, number: int) -> Json:
        """These go with a prompt's first choice only, however many it has."""
        stream = self._streams[number]
        fields: Json = {"prompt_token_ids": stream.prompt_token_ids} if self._with_token_ids else {}
        return (
            fields | {"prompt_logprobs": stream.prompt_logprobs} if self._config.prompt_logprobs else fields
        )


def _versions(stream: Stream) -> Json:
    return {"weights_version": stream.weights_version, "catalog_version": stream.catalog_version}


def _usage(results: list[Result]) -> Json:
    prompt = sum(result.usage.prompt_tokens for result in results)
    output = sum(result.usage.output_tokens for result in results)
    return {
        "prompt_tokens": prompt,
        "completion_tokens": output,
        "total_tokens": prompt + output,
        "prompt_tokens_details": {"cached_tokens": sum(result.usage.cached_tokens for result in results)},
    }


async def _together(work: Iterable[Coroutine[Any, Any, None]]) -> None:
    try:
        async with asyncio.TaskGroup() as tasks:
            for each in work:
                tasks.create_task(each)
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from errors.exceptions[0].__cause__
