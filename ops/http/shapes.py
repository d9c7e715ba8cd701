"""The shapes of replies, for the OpenAPI page. The routes write plain dictionaries, which is faster."""

from typing import Generic, Literal, TypeVar

from pydantic import BaseModel, Field

from ..openai.vectors import WireSpan

T = TypeVar("T")


class Problem(BaseModel):
    message: str
    type: str
    param: str | None
    code: str | None


class Error(BaseModel):
    error: Problem


class PromptDetails(BaseModel):
    cached_tokens: int


class Usage(BaseModel):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    prompt_tokens_details: PromptDetails


class Item(BaseModel):
    ids: list[str | int]
    token_ids: list[int]


class _Choice(BaseModel):
    index: int
    finish_reason: Literal["stop", "length", "tool_calls"] | None
    stop_reason: str | int | None = None
    score: float | None = None
    items: list[Item] = []
    cum_logprob: float | None = Field(default=None, description="Unless streamed.")
    token_ids: list[int] | None = Field(default=None, description="With return_token_ids.")
    prompt_token_ids: list[int] | None = Field(default=None, description="With return_token_ids.")
    prompt_logprobs: list[float | None] | None = None
    weights_version: str | int | None = Field(default=None, description="If it is not the reply's.")
    catalog_version: str | None = Field(default=None, description="If it is not the reply's.")


class _Generation(BaseModel):
    id: str
    created: int
    model: str
    weights_version: str | int
    catalog_version: str | None
    usage: Usage | None = Field(default=None, description="Of a stream, in the last chunk if asked for.")
    hidden_states: WireSpan | None = None


class CompletionLogprobs(BaseModel):
    tokens: list[str]
    token_logprobs: list[float | None]
    top_logprobs: list[dict[str, float] | None]
    text_offset: list[int]


class CompletionChoice(_Choice):
    text: str
    logprobs: CompletionLogprobs | None


class Completion(_Generation):
    object: Literal["text_completion"]
    choices: list[CompletionChoice]


class Alternative(BaseModel):
    token: str
    logprob: float
    bytes: list[int]


class ScoredToken(Alternative):
    top_logprobs: list[Alternative]


class ChatLogprobs(BaseModel):
    content: list[ScoredToken]
    refusal: None


class Function(BaseModel):
    name: str | None = None
    arguments: str


class ToolCall(BaseModel):
    """In a stream it has an index, and only its first piece has the id, the type and the name."""

    index: int | None = None
    id: str | None = None
    type: Literal["function"] | None = None
    function: Function


class Message(BaseModel):
    role: Literal["assistant"] | None = None
    content: str | None = None
    reasoning: str | None = None
    refusal: None = None
    tool_calls: list[ToolCall] = []


class ChatChoice(_Choice):
    message: Message
    logprobs: ChatLogprobs | None


class ChatCompletion(_Generation):
    object: Literal["chat.completion"]
    choices: list[ChatChoice]


class ChatChunkChoice(_Choice):
    delta: Message
    logprobs: ChatLogprobs | None


class ChatChunk(_Generation):
    object: Literal["chat.completion.chunk"]
    choices: list[ChatChunkChoice]


class Listing(BaseModel, Generic[T]):
    object: Literal["list"]
    data: list[T]


class Model(BaseModel):
    id: str
    object: Literal["model"]
    created: int
    owned_by: str
    max_model_len: int


class Tokens(BaseModel):
    tokens: list[int]
    count: int
    max_model_len: int


class Text(BaseModel):
    prompt: str


class Catalog(BaseModel):
    object: Literal["catalog"]
    name: str
    version: str
    items: int
    distinct_items: int
    longest_item: int


class DeletedCatalog(BaseModel):
    object: Literal["catalog"]
    name: str
    deleted: Literal[True]
