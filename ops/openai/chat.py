"""`/v1/chat/completions`."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from ...pipeline import Engine, GenerationConfig, InvalidRequest, Sequence, Update
from ..tools import CallDelta, ChatRules, Delta, ReplyReader
from .errors import renaming
from .exchange import Exchange
from .fields import ChatFields
from .logprobs import chat_logprobs
from .models import Served
from .options import engine_options
from .wire import Json


class Chat(Exchange):
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(self, served: Served, body: Json) -> None:
        fields, rest = ChatFields.split(body)
        options = engine_options(rest, fields.use_beam_search, served.engine.info)
        options |= {"top_logprobs": fields.top_logprobs, "tools": fields.tools}
        self._rules = ChatRules.of(
            served.engine, fields.tools, fields.tool_choice, fields.parallel_tool_calls, options
        )
        config = GenerationConfig(**{**options, **self._rules.options})
        _check(fields, config)
        super().__init__(served, fields, [fields.messages], config)
        self._scored = fields.logprobs
        self._prompt_token_ids: list[int] = []  # Once it is admitted.

    @asynccontextmanager
    async def running(self, request_id: str | None = None, *, wait: bool = False) -> AsyncIterator[None]:
        with renaming("prompt", "messages"):
            async with super().running(request_id, wait=wait):
                self._prompt_token_ids = self._streams[0].prompt_token_ids
                yield

    def _writer(self, number: int) -> "_Writer":
        return _Writer(self._engine, self._rules.reader(self._prompt_token_ids), self._scored)


class _Writer:
    def __init__(self, engine: Engine, reader: ReplyReader, scored: bool) -> None:
        self._engine = engine
        self._reader = reader
        self._scored = scored

    def whole(self, sequence: Sequence) -> Json:
        read = self._reader.finish(sequence.text)
        message: Json = {"role": "assistant", "content": None if read.calls else "", "refusal": None}
        message |= _texts(read)
        if read.calls:
            message["tool_calls"] = [_call(call) for call in read.calls]
        return {"message": message} | self._beside(sequence)

    def opening(self) -> Json:
        return {"delta": {"role": "assistant", "content": ""}, "logprobs": None, "finish_reason": None}

    def chunk(self, update: Update) -> Json:
        read = self._reader.finish(update.text) if update.finish_reason else self._reader.add(update.text)
        delta = _texts(read)
        if read.calls:
            delta["tool_calls"] = [{"index": call.index} | _call(call) for call in read.calls]
        return {"delta": delta} | self._beside(update)

    def _beside(self, output: Sequence | Update) -> Json:
        called = output.finish_reason == "stop" and self._reader.called
        return {
            "logprobs": self._logprobs(output) if self._scored else None,
            "finish_reason": "tool_calls" if called else output.finish_reason,
        }

    def _logprobs(self, output: Sequence | Update) -> Json:
        entries = chat_logprobs(self._engine, output.token_ids, output.logprobs, output.top_logprobs)
        if entries and output.token_ids[-1] == output.stop_reason:
            entries[-1]["bytes"] = []  # Clients join the bytes to get the text, which has no stop token.
        return {"content": entries, "refusal": None}


def _texts(read: Delta) -> Json:
    texts = {"content": read.content} if read.content else {}
    return texts | {"reasoning": read.reasoning} if read.reasoning else texts


def _call(call: CallDelta) -> Json:
    """Clients join what the deltas of a call repeat, so its id and its name are sent once."""
    if call.id is None:
        return {"function": {"arguments": call.arguments}}
    return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}


def _check(fields: ChatFields, config: GenerationConfig) -> None:
    if fields.top_logprobs and not fields.logprobs:
        raise InvalidRequest("top_logprobs needs logprobs to be true", "top_logprobs")
    if fields.add_generation_prompt == config.continue_final_message:
        message = "add_generation_prompt has to be the opposite of continue_final_message. Leave it out."
        raise InvalidRequest(message, "add_generation_prompt")
