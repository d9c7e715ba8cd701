"""The bodies of requests, apart from the engine's options."""

import difflib
import reprlib
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, SkipValidation, StrictBool

from ....models.step.limits import MAX_TOP_LOGPROBS
from ....pipeline import InvalidRequest
from ....stages.requests.validated import Integer, Validated
from ...server.wire import Json
from .options import PYTHON_NAMES

TopCount = Annotated[Integer, Field(ge=0, le=MAX_TOP_LOGPROBS)]
Messages = Annotated[list[Json], Field(min_length=1, fail_fast=True)]
Ignored = Annotated[Any, Field(description="Accepted, and has no effect.")]


class RequestBody(Validated):
    @classmethod
    def refusal(cls, message: str, field: str | None) -> Exception:
        return InvalidRequest(message, field)

    @classmethod
    def read(cls, body: Json) -> Self:
        for name, field in cls.model_fields.items():
            if field.is_required() and body.get(name) is None:
                raise InvalidRequest(f"the request has no {name}", name)
        return cls(**body)


class StreamOptions(RequestBody):
    include_usage: StrictBool = False
    include_obfuscation: Ignored = None


class GenerationRequest(RequestBody):
    # These fields of OpenAI's cannot be honoured. Each has its remedy.
    refused: ClassVar[dict[str, str]] = {}

    model: str | None = Field(default=None, description="If given, one of the served names.")
    stream: StrictBool = False
    stream_options: StreamOptions | None = None
    max_completion_tokens: Annotated[Integer, Field(ge=0)] | None = None
    use_beam_search: StrictBool | None = Field(default=None, description="A beam search of width n.")
    return_token_ids: StrictBool = False
    user: Ignored = None

    @classmethod
    def split(cls, body: Json) -> tuple[Self, Json]:
        """Returns this class's fields, and the rest: the engine's options under their HTTP names."""
        known = cls.model_fields.keys() | PYTHON_NAMES.keys()
        for name, value in body.items():
            if name in cls.refused:
                if value is not None:
                    raise InvalidRequest(f"{name} is not supported. {cls.refused[name]}", name)
            elif name not in known:
                close = difflib.get_close_matches(name[:100], sorted(known), 1)
                hint = f" Did you mean {close[0]}?" if close else ""
                message = f"{reprlib.repr(name)} is not a field of this request.{hint}"
                raise InvalidRequest(message, name[:100])
        rest = {name: value for name, value in body.items() if value is not None}
        fields = cls.read({name: rest.pop(name) for name in cls.model_fields if name in rest})
        if fields.stream_options and not fields.stream:
            raise InvalidRequest("stream_options needs stream to be true", "stream_options")
        most = fields.max_completion_tokens
        if most is not None and rest.setdefault("max_tokens", most) != most:
            raise InvalidRequest("max_tokens and max_completion_tokens differ. Give one.", "max_tokens")
        return fields, rest


class CompletionRequest(GenerationRequest):
    prompt: SkipValidation[str | list[int] | list[str] | list[list[int]]]
    echo: StrictBool = False
    logprobs: TopCount | None = None
    best_of: Integer | None = Field(default=None, description="Only if it equals n.")
    suffix: Literal[""] | None = None


class ChatRequest(GenerationRequest):
    refused: ClassVar[dict[str, str]] = {
        "audio": "The model writes only text.",
        "function_call": "Use tool_choice.",
        "functions": "Use tools.",
        "moderation": "Moderate the text in the application.",
        "reasoning_effort": "Use thinking_token_budget, or a switch in chat_template_kwargs.",
        "web_search_options": "Offer a search function in tools.",
    }

    messages: Messages
    logprobs: StrictBool = False
    top_logprobs: TopCount = 0
    tools: list[Json] | None = Field(default=None, fail_fast=True)
    tool_choice: SkipValidation[Literal["none", "auto", "required"] | Json | None] = None
    parallel_tool_calls: StrictBool = True
    add_generation_prompt: StrictBool | None = Field(
        default=None, description="Only as the opposite of continue_final_message."
    )
    modalities: list[Literal["text"]] | None = Field(default=None, fail_fast=True)
    verbosity: Literal["medium"] | None = None

    metadata: Ignored = None
    prediction: Ignored = None
    prompt_cache_key: Ignored = None
    prompt_cache_options: Ignored = None
    prompt_cache_retention: Ignored = None
    safety_identifier: Ignored = None
    service_tier: Ignored = None
    store: Ignored = None


class TokenizeRequest(RequestBody):
    model: str | None = None
    prompt: str | None = None
    messages: Messages | None = None
    add_special_tokens: StrictBool | None = None
    continue_final_message: StrictBool | None = None
    chat_template_kwargs: Json | None = None
    tools: list[Json] | None = Field(default=None, fail_fast=True)


class DetokenizeRequest(RequestBody):
    model: str | None = None
    tokens: SkipValidation[list[int]]
    skip_special_tokens: StrictBool = False
