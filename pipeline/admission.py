"""Turns a caller's prompt and options into a request, or refuses them. Nothing later has to check."""

import numbers
import reprlib
import secrets
from collections.abc import Iterable, Mapping, Sequence
from itertools import chain
from typing import Any, cast

from ..models.checkpoint import Checkpoint
from ..models.errors import LoadError
from ..stages.config import GenerationConfig
from ..stages.errors import InvalidRequest, RequestFailed
from ..stages.keys import PromptKeys
from ..stages.processors.builtin import processors_for
from ..stages.request import Recipient, Request, TextReader
from .catalogs.building import Builder
from .catalogs.registry import Registry
from .catalogs.rules import item_constraint, item_output_limit, item_processor
from .detokenizer import Detokenizer, NoText
from .reports import EngineInfo
from .settings import Settings
from .tokenizer import Message, Tokenizer

Prompt = str | Sequence[int] | Sequence[Message]

_INHERITED = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty", "no_repeat_ngram_size")


class Admission:
    def __init__(
        self, checkpoint: Checkpoint, tokenizer: Tokenizer | None, info: EngineInfo, settings: Settings
    ) -> None:
        self._tokenizer = tokenizer
        self._info = info
        self._prefix_cache = settings.prefix_cache
        self._eos_token_ids = {token for token in checkpoint.eos_token_ids if 0 <= token < info.vocab_size}
        self._defaults = _defaults_of(checkpoint) if settings.generation_defaults == "checkpoint" else {}
        eos = min(self._eos_token_ids, default=None)
        self.catalogs = Registry(Builder(tokenizer, info.vocab_size, info.max_model_len, eos))

    def configure(self, config: GenerationConfig | None, options: Mapping[str, Any]) -> GenerationConfig:
        """Keywords go over `config`, and that over the checkpoint's defaults."""
        if not isinstance(config, GenerationConfig | None):
            raise InvalidRequest(f"config is {reprlib.repr(config)}, not a GenerationConfig", "config")
        base = config.given() if config else {}
        keywords = {name: value for name, value in options.items() if value is not None or name not in base}
        own = GenerationConfig(**base | keywords)
        return (
            own if own.beam_search or not self._defaults else GenerationConfig(**self._defaults | own.given())
        )

    def admit(self, prompt: Prompt, config: GenerationConfig, recipient: Recipient) -> Request:
        """Takes time in proportion to the prompt, so it is called off the event loop."""
        token_ids = self._token_ids(prompt, config)
        catalog = None if config.catalog is None else self.catalogs.find(config.catalog)
        max_new_tokens = item_output_limit(self._info, len(token_ids), config, catalog)
        self._check_ids("stop_token_ids", config.stop_token_ids)
        self._check_ids("logit_bias", config.logit_bias)
        self._check_ids("banned_combo_token_ids", list(chain(*config.banned_combo_token_ids)))
        if config.stop and not self._tokenizer:
            raise InvalidRequest("stop strings need a tokenizer, and this checkpoint has none", "stop")
        # A catalog's items may contain end-of-sequence tokens.
        stop_token_ids = frozenset(config.stop_token_ids).union(
            () if config.ignore_eos or catalog else self._eos_token_ids
        )
        processors = tuple(processors_for(config, stop_token_ids))
        if constraint := item_constraint(config, catalog, self._info.vocab_size, stop_token_ids):
            processors += (item_processor(config, constraint),)  # Last, so that nothing undoes its mask.
        try:
            states = tuple(processor.start(token_ids) for processor in processors)
        except BaseException as error:  # On this thread even an exit is the processor's own.
            raise RequestFailed(f"a logits processor raised {error!r}") from error
        cached = self._prefix_cache and config.reuse_cache
        return Request(
            prompt=token_ids,
            config=config,
            max_new_tokens=max_new_tokens,
            seed=secrets.randbits(64) if config.seed is None else config.seed,
            stop_token_ids=stop_token_ids,
            processors=processors,
            processor_states=states,
            constraint=constraint,
            constraint_state=states[-1] if constraint else None,
            in_turn=config.in_turn,
            length_penalty=(0.0 if catalog else 1.0)
            if config.length_penalty is None
            else config.length_penalty,
            catalog_version=catalog.version if catalog else None,
            keys=PromptKeys.of(token_ids, (), config.cache_salt) if cached else None,
            recipient=recipient,
        )

    def new_reader(self, prompt: Sequence[int], config: GenerationConfig) -> TextReader:
        if not self._tokenizer:
            return NoText()
        return Detokenizer(self._tokenizer.backend, prompt, config.stop, config.skip_special_tokens)

    def _token_ids(self, prompt: Prompt, config: GenerationConfig) -> tuple[int, ...]:
        if hasattr(prompt, "tolist"):  # An array or a tensor of ids.
            prompt = prompt.tolist()
        if not isinstance(prompt, Sequence) or isinstance(prompt, bytes | bytearray):
            kind = type(prompt).__name__
            raise InvalidRequest(f"prompt is a {kind}; give text, token ids or a list of messages", "prompt")
        if not prompt:
            raise InvalidRequest("prompt is empty; it needs at least 1 token", "prompt")
        chat = isinstance(prompt[0], Mapping)
        if config.continue_final_message and not chat:
            raise InvalidRequest(
                "continue_final_message needs a prompt of messages", "continue_final_message"
            )
        context = self._info.max_model_len
        if isinstance(prompt, str) or chat:
            if not self._tokenizer:
                raise InvalidRequest(
                    "this checkpoint has no tokenizer. Send the prompt as token ids.", "prompt"
                )
            prompt = self._tokenizer.encode(cast("str | Sequence[Message]", prompt), config, context)
            if not prompt:
                raise InvalidRequest("prompt gives no tokens; it needs at least 1", "prompt")
        if len(prompt) > context:
            message = f"prompt has {len(prompt):,} tokens; this model takes {context:,}. Shorten it."
            raise InvalidRequest(message, "prompt")
        return self._check_ids("prompt", prompt)

    def _check_ids(self, field: str, tokens: Iterable[Any]) -> tuple[int, ...]:
        size = self._info.vocab_size
        for token in tokens:
            whole = type(token) is int or (
                isinstance(token, numbers.Integral) and not isinstance(token, bool)
            )
            if not whole or not 0 <= token < size:
                message = f"{field} has {reprlib.repr(token)}; token ids are integers from 0 to {size - 1:,}"
                raise InvalidRequest(message, field)
        return tuple(map(int, tokens))


def _defaults_of(checkpoint: Checkpoint) -> dict[str, Any]:
    inherited = {name: value for name, value in checkpoint.generation.items() if name in _INHERITED}
    try:
        return GenerationConfig(**inherited).given()
    except InvalidRequest as error:
        remedy = 'Mend it, or set generation_defaults to "neutral".'
        raise LoadError(f"in {checkpoint.folder / 'generation_config.json'}, {error}. {remedy}") from None
