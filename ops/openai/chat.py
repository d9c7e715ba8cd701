"""`/v1/chat/completions`."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from ...pipeline import Engine, GenerationConfig, InvalidRequest, Sequence, Update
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
        config = GenerationConfig(**options)
        _check(fields, config)
        super().__init__(served, fields, [fields.messages], config)
        self._scored = fields.logprobs

    @asynccontextmanager
    async def running(self, request_id: str | None = None, *, wait: bool = False) -> AsyncIterator[None]:
        with renaming("prompt", "messages"):
            async with super().running(request_id, wait=wait):
                yield

    def _writer(self, number: int) -> "_Writer":
        return _Writer(self._engine, self._scored)


class _Writer:
    def __init__(self, engine: Engine, scored: bool) -> None:
        self._engine = engine
        self._scored = scored
        self._opening = {"role": "assistant"}  # Of the first delta only.

    def whole(self, sequence: Sequence) -> Json:
        message = {"role": "assistant", "content": sequence.text, "refusal": None}
        return {"message": message, "logprobs": self._logprobs(sequence)}

    def chunk(self, update: Update) -> Json:
        opening, self._opening = self._opening, {}
        return {"delta": opening | {"content": update.text}, "logprobs": self._logprobs(update)}

    def _logprobs(self, output: Sequence | Update) -> Json | None:
        if not self._scored:
            return None
        entries = chat_logprobs(self._engine, output.token_ids, output.logprobs, output.top_logprobs)
        if entries and output.token_ids[-1] == output.stop_reason:
            entries[-1]["bytes"] = []  # Clients join the bytes to get the text, which has no stop token.
        return {"content": entries, "refusal": None}


def _check(fields: ChatFields, config: GenerationConfig) -> None:
    if fields.top_logprobs and not fields.logprobs:
        raise InvalidRequest("top_logprobs needs logprobs to be true", "top_logprobs")
    if fields.add_generation_prompt == config.continue_final_message:
        message = "add_generation_prompt has to be the opposite of continue_final_message. Leave it out."
        raise InvalidRequest(message, "add_generation_prompt")
