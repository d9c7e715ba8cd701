"""Answers `/v1/chat/completions`."""

from dataclasses import dataclass
from functools import cached_property

from ...pipeline import Engine, GenerationConfig, InvalidRequest, Sequence, Update
from ..server.wire import Json
from .generation import GenerationHandler
from .logprobs import chat_logprobs
from .models import ServedModel
from .protocol.options import engine_options
from .protocol.replies import ChatChoice, ChatChunkChoice, ChatLogprobs, Choice, Message, ToolCall
from .protocol.requests import ChatRequest
from .tools.parser import CallDelta, Delta, ReplyParser
from .tools.plan import ToolPlan


class ChatHandler(GenerationHandler):
    id_prefix = "chatcmpl"
    reply_object = "chat.completion"
    chunk_object = "chat.completion.chunk"
    prompt_field = "messages"

    def __init__(self, served: ServedModel, body: Json) -> None:
        request, rest = ChatRequest.split(body)
        options = engine_options(rest, request.use_beam_search, served.engine.info)
        options |= {"top_logprobs": request.top_logprobs, "tools": request.tools}
        self._tools = ToolPlan(served.engine, request, options)
        config = GenerationConfig(**options | self._tools.overrides)
        _check(request, config)
        super().__init__(served, request, [request.messages], config)
        self._with_logprobs = request.logprobs

    @cached_property
    def _prompt_token_ids(self) -> list[int]:
        return self._streams[0].prompt_token_ids

    def _writer(self, number: int) -> "_ChatWriter":
        return _ChatWriter(self._engine, self._tools.parser(self._prompt_token_ids), self._with_logprobs)


@dataclass(frozen=True, slots=True)
class _ChatWriter:
    engine: Engine
    parser: ReplyParser
    with_logprobs: bool

    def whole(self, choice: Choice, sequence: Sequence) -> ChatChoice:
        parsed = self.parser.finish(sequence.text)
        message: Message = {"role": "assistant", "content": None if parsed.calls else "", "refusal": None}
        message |= _texts(parsed)
        if parsed.calls:
            message["tool_calls"] = [_tool_call(call) for call in parsed.calls]
        self._report_calls(choice)
        return {**choice, "message": message, "logprobs": self._logprobs(sequence)}

    def opening(self, index: int) -> ChatChunkChoice:
        delta: Message = {"role": "assistant", "content": ""}
        return {"index": index, "delta": delta, "logprobs": None, "finish_reason": None}

    def chunk(self, choice: Choice, update: Update) -> ChatChunkChoice:
        parsed = self.parser.finish(update.text) if update.finish_reason else self.parser.add(update.text)
        delta = _texts(parsed)
        if parsed.calls:
            delta["tool_calls"] = [{"index": call.index, **_tool_call(call)} for call in parsed.calls]
        self._report_calls(choice)
        return {**choice, "delta": delta, "logprobs": self._logprobs(update)}

    def _report_calls(self, choice: Choice) -> None:
        if choice["finish_reason"] == "stop" and self.parser.has_calls:
            choice["finish_reason"] = "tool_calls"

    def _logprobs(self, output: Sequence | Update) -> ChatLogprobs | None:
        if not self.with_logprobs:
            return None
        entries = chat_logprobs(self.engine, output.token_ids, output.logprobs, output.top_logprobs)
        if entries and output.token_ids[-1] == output.stop_reason:
            entries[-1]["bytes"] = []  # Clients join the bytes to get the text, which has no stop token.
        return {"content": entries, "refusal": None}


def _texts(parsed: Delta) -> Message:
    texts: Message = {"content": parsed.content} if parsed.content else {}
    if parsed.reasoning:
        texts["reasoning"] = parsed.reasoning
    return texts


def _tool_call(call: CallDelta) -> ToolCall:
    """Clients join what the deltas of a call repeat, so its id and its name are sent once."""
    if call.id is None:
        return {"function": {"arguments": call.arguments}}
    return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}


def _check(request: ChatRequest, config: GenerationConfig) -> None:
    if request.top_logprobs and not request.logprobs:
        raise InvalidRequest("top_logprobs needs logprobs to be true", "top_logprobs")
    if request.add_generation_prompt == config.continue_final_message:
        message = "add_generation_prompt has to be the opposite of continue_final_message. Leave it out."
        raise InvalidRequest(message, "add_generation_prompt")
