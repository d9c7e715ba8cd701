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
from .models import ServedModel
from .protocol.errors import renaming
from .protocol.replies import Choice, Envelope, Generation, Usage
from .protocol.requests import GenerationRequest
from .protocol.vectors import encode_hidden_states

SendChunk = Callable[[Generation], Awaitable[None]]


class ChoiceWriter(Protocol):
    """Adds a route's own fields to those that every `choice` has. Each choice has its own writer."""

    def whole(self, choice: Choice, sequence: Sequence, /) -> Choice: ...

    def opening(self, index: int) -> Choice | None:
        """Returns the chunk that goes before any text, if the route has one."""

    def chunk(self, choice: Choice, update: Update, /) -> Choice: ...


class GenerationHandler(ABC):
    """Answers one request. Inside `running`, call either `reply` or `stream`."""

    id_prefix: ClassVar[str]
    reply_object: ClassVar[str]
    chunk_object: ClassVar[str]
    prompt_field: ClassVar[str]

    def __init__(
        self, served: ServedModel, request: GenerationRequest, prompts: list[Prompt], config: GenerationConfig
    ) -> None:
        self.streamed = request.stream
        self._engine = served.engine
        self._model = served.name(request.model)
        self._prompts = prompts
        self._config = config
        self._with_token_ids = request.return_token_ids
        self._with_usage = bool(request.stream_options and request.stream_options.include_usage)
        self._id = f"{self.id_prefix}-{uuid.uuid4().hex}"
        self._created = int(time.time())
        self._streams: list[Stream] = []

    @asynccontextmanager
    async def running(self, request_id: str | None = None, *, wait: bool = False) -> AsyncIterator[None]:
        """Admits every prompt, so a refusal comes before any reply. Leaving the block aborts them."""
        async with AsyncExitStack() as stack:
            stack.enter_context(renaming("prompt", self.prompt_field))
            for number, prompt in enumerate(self._prompts):
                name = (request_id or self._id) + (f"-{number}" if len(self._prompts) > 1 else "")
                # Once let in, a list waits for places. It could otherwise never be longer than max_requests.
                entry = self._engine.stream(prompt, self._config, request_id=name, wait=wait or number > 0)
                self._streams.append(await stack.enter_async_context(entry))
            yield

    async def reply(self) -> Generation:
        results = [await stream.result() for stream in self._streams]
        if self._config.top_logprobs or self._config.prompt_logprobs:  # These may have millions of entries.
            return await asyncio.to_thread(self._reply, results)
        return self._reply(results)

    async def stream(self, send: SendChunk) -> None:
        """Calls `send` with one chunk at a time. While it waits, a choice's updates merge."""
        if len(self._streams) == 1:
            await self._stream_prompt(0, send)
        else:
            lock = asyncio.Lock()

            async def send_locked(chunk: Generation) -> None:
                async with lock:
                    await send(chunk)

            numbers = range(len(self._streams))
            await run_together(self._stream_prompt(number, send_locked) for number in numbers)
        if not (self._with_usage or self._config.return_hidden_states):
            return
        results = [await stream.result() for stream in self._streams]
        envelope = self._envelope(self.chunk_object, self._streams[0])
        states = results[0].hidden_states
        if states is not None:
            await send({**envelope, "choices": [], "hidden_states": encode_hidden_states(states)})
        if self._with_usage:
            await send({**envelope, "choices": [], "usage": _usage(results)})

    @abstractmethod
    def _writer(self, number: int) -> ChoiceWriter:
        """Returns a writer for one choice of the prompt with this number, which has been computed."""

    def _reply(self, results: list[Result]) -> Generation:
        first = self._streams[0]
        choices = []
        for number, (stream, result) in enumerate(zip(self._streams, results, strict=True)):
            for sequence in result.sequences:
                choice = self._writer(number).whole(self._choice(number, sequence), sequence)
                if sequence.index == 0:
                    self._add_prompt_fields(choice, stream)
                choice["cum_logprob"] = sequence.cum_logprob
                # New weights or a new catalog may have come between two prompts of a list.
                if stream.weights_version != first.weights_version:
                    choice["weights_version"] = stream.weights_version
                if stream.system_fingerprint != first.system_fingerprint:
                    choice["system_fingerprint"] = stream.system_fingerprint
                if stream.catalog_version != first.catalog_version:
                    choice["catalog_version"] = stream.catalog_version
                choices.append(choice)
        envelope = self._envelope(self.reply_object, first)
        reply: Generation = {**envelope, "choices": choices, "usage": _usage(results)}
        if results[0].hidden_states is not None:
            reply["hidden_states"] = encode_hidden_states(results[0].hidden_states)
        return reply

    async def _stream_prompt(self, number: int, send: SendChunk) -> None:
        stream = self._streams[number]
        envelope = self._envelope(self.chunk_object, stream)
        writers: list[ChoiceWriter] = []
        sent_prompt_fields = False
        async for update in stream:
            while len(writers) <= update.index:  # Clients list the choices in the order of their openings.
                writers.append(self._writer(number))
                if opening := writers[-1].opening(self._index(number, len(writers) - 1)):
                    await send({**envelope, "choices": [opening]})
            choice = writers[update.index].chunk(self._choice(number, update), update)
            if update.index == 0 and not sent_prompt_fields:
                sent_prompt_fields = True
                self._add_prompt_fields(choice, stream)
            await send({**envelope, "choices": [choice]})

    def _envelope(self, kind: str, stream: Stream) -> Envelope:
        envelope: Envelope = {
            "id": self._id,
            "object": kind,
            "created": self._created,
            "model": self._model,
            "weights_version": stream.weights_version,
            "system_fingerprint": stream.system_fingerprint,
            "catalog_version": stream.catalog_version,
        }
        if self._with_usage:
            envelope["usage"] = None
        return envelope

    def _choice(self, number: int, output: Sequence | Update) -> Choice:
        choice: Choice = {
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

    def _add_prompt_fields(self, choice: Choice, stream: Stream) -> None:
        """These fields go with a prompt's first choice only, however many it has."""
        if self._with_token_ids:
            choice["prompt_token_ids"] = stream.prompt_token_ids
        if self._config.prompt_logprobs:
            choice["prompt_logprobs"] = stream.prompt_logprobs


def _usage(results: list[Result]) -> Usage:
    prompt = sum(result.usage.prompt_tokens for result in results)
    output = sum(result.usage.output_tokens for result in results)
    return {
        "prompt_tokens": prompt,
        "completion_tokens": output,
        "total_tokens": prompt + output,
        "prompt_tokens_details": {"cached_tokens": sum(result.usage.cached_tokens for result in results)},
    }


async def run_together(work: Iterable[Coroutine[Any, Any, None]]) -> None:
    """Runs the coroutines as a task group does, but raises their first error as it is."""
    try:
        async with asyncio.TaskGroup() as tasks:
            for each in work:
                tasks.create_task(each)
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from errors.exceptions[0].__cause__
