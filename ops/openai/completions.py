"""`/v1/completions`."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

from ...pipeline import Engine, GenerationConfig, InvalidRequest, Sequence, Stream, Update
from ...pipeline.admission.prompts.reader import Prompt
from .exchange import Exchange
from .fields import CompletionFields
from .logprobs import Offsets, completion_logprobs
from .models import Served
from .options import engine_options
from .wire import Json

DEFAULT_MAX_TOKENS = 16
MAX_PROMPTS = 2048
MAX_CHOICES = 1 << 16  # Of all prompts together.
MAX_ECHOED = 1 << 22  # Tokens and their listed alternatives, of all choices together.

# Their output has an end of its own, which the default would cut short.
_ITEM_OPTIONS = {"catalog", "combo_token_size"}


class Completion(Exchange):
    id_prefix = "cmpl"
    whole_object = chunk_object = "text_completion"

    def __init__(self, served: Served, body: Json) -> None:
        self._fields, rest = CompletionFields.split(body)
        options = engine_options(rest, self._fields.use_beam_search, served.engine.info)
        options["top_logprobs"] = self._fields.logprobs
        if self._fields.echo and self._fields.logprobs is not None:
            options["prompt_logprobs"] = True
        if options.keys().isdisjoint(_ITEM_OPTIONS):
            options.setdefault("max_new_tokens", DEFAULT_MAX_TOKENS)
        prompts, config = _prompts(self._fields.prompt), GenerationConfig(**options)
        _check(self._fields, len(prompts), config)
        super().__init__(served, self._fields, prompts, config)
        self._echoes: list[str] = []

    @asynccontextmanager
    async def running(self, request_id: str | None = None, *, wait: bool = False) -> AsyncIterator[None]:
        async with super().running(request_id, wait=wait):
            if self._fields.echo:
                self._check_echo()
                self._echoes = [await self._echo(number) for number in range(len(self._prompts))]
            yield

    def _writer(self, number: int) -> "_Writer":
        echo = (self._echoes[number], self._streams[number]) if self._echoes else None
        scored = self._fields.logprobs is not None
        return _Writer(
            self._engine, echo, Offsets(self._engine, self._config.skip_special_tokens) if scored else None
        )

    def _check_echo(self) -> None:
        tokens = sum(len(stream.prompt_token_ids) for stream in self._streams)
        entries = tokens * self._config.num_return_sequences * (1 + self._config.top_logprobs)
        if entries > MAX_ECHOED:
            message = f"echo would repeat {entries:,} tokens and alternatives; the limit is {MAX_ECHOED:,}"
            raise InvalidRequest(f"{message}. Send fewer prompts, or lower n or logprobs.", "echo")

    async def _echo(self, number: int) -> str:
        if isinstance(prompt := self._prompts[number], str):
            return prompt
        if not self._engine.info.has_tokenizer:  # Its scores are still of use.
            return ""
        tokens = self._streams[number].prompt_token_ids
        return await self._engine.detokenize(tokens, skip_special_tokens=self._config.skip_special_tokens)


class _Writer:
    """Without `offsets` it writes no log-probabilities."""

    def __init__(self, engine: Engine, echo: tuple[str, Stream] | None, offsets: Offsets | None) -> None:
        self._engine = engine
        self._echo = echo  # Until it has been written.
        self._offsets = offsets

    def opening(self) -> None:
        return None

    def chunk(self, output: Sequence | Update) -> Json:
        echo, self._echo = self._echo, None
        text = echo[0] + output.text if echo else output.text
        if not self._offsets:
            return {"text": text, "logprobs": None}
        before = self._prompt_logprobs(self._offsets, *echo) if echo else {}
        offsets = self._offsets.of_output(output.token_ids)
        own = completion_logprobs(
            self._engine, output.token_ids, output.logprobs, output.top_logprobs, offsets
        )
        return {"text": text, "logprobs": {name: before.get(name, []) + own[name] for name in own}}

    whole = chunk

    def _prompt_logprobs(self, offsets: Offsets, text: str, stream: Stream) -> dict[str, list[object]]:
        tokens, logprobs, tops = stream.prompt_token_ids, stream.prompt_logprobs, stream.prompt_top_logprobs
        assert logprobs is not None
        return completion_logprobs(self._engine, tokens, logprobs, tops, offsets.of_prompt(text, tokens))


def _prompts(prompt: Any) -> list[Prompt]:
    """The engine checks each one further."""
    several = isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list)
    prompts = prompt if several else [prompt]
    if len(prompts) > MAX_PROMPTS:
        raise InvalidRequest(f"prompt is a list of {len(prompts):,}; the limit is {MAX_PROMPTS:,}", "prompt")
    if any(isinstance(each, list) and each and isinstance(each[0], dict) for each in prompts):
        raise InvalidRequest("prompt is text or token ids. Send messages to /v1/chat/completions.", "prompt")
    return list(prompts)


def _check(fields: CompletionFields, prompts: int, config: GenerationConfig) -> None:
    n = config.num_return_sequences
    if prompts * n > MAX_CHOICES:
        raise InvalidRequest(
            f"n is {n:,} for each of {prompts:,} prompts; the limit is {MAX_CHOICES:,} in all", "n"
        )
    if fields.best_of not in (None, n):
        raise InvalidRequest(
            "best_of has to equal n. Rank n choices by cum_logprob, or use beams.", "best_of"
        )
    if config.return_hidden_states and prompts > 1:
        raise InvalidRequest("return_hidden_states takes one prompt a request", "return_hidden_states")
