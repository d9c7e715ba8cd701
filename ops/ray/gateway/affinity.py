"""Derives session ids, which send prompts with a common prefix to the replica that has cached it."""

import hashlib
from collections.abc import Iterator
from itertools import chain, islice
from typing import Any

from ....models.step.limits import BLOCK_TOKENS
from ....pipeline import InvalidRequest
from ...server.wire import Json, decode

# This is about a block of English. A tokenizer in the gateway would do a replica's work a second time.
_BLOCK_CHARACTERS = 4 * BLOCK_TOKENS


def session_id(body: bytes) -> str:
    """Returns a hash of the first block, or "" if none can be reused. Ray then picks at random."""
    try:
        fields = decode(body)
    except InvalidRequest:
        return ""  # A replica refuses it, as it does all else that is wrong.
    block = _first_block(fields)
    if fields.get("reuse_cache") is False or not block:
        return ""
    return hashlib.sha256(repr((fields.get("cache_salt") or "", block)).encode()).hexdigest()


def _first_block(fields: Json) -> list[Any] | None:
    prompt = fields.get("prompt")
    if isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list):
        prompt = prompt[0]
    if isinstance(prompt, list):
        return prompt[:BLOCK_TOKENS] if len(prompt) >= BLOCK_TOKENS else None
    # The chat template is left out, since its own opening is the same in every request.
    text = prompt if isinstance(prompt, str) else chain.from_iterable(_texts(fields.get("messages")))
    block = list(islice(text, _BLOCK_CHARACTERS))
    return block if len(block) == _BLOCK_CHARACTERS else None


def _texts(value: object) -> Iterator[str]:
    """Yields the texts in a list of messages, or in one message's content."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, list):
        for each in islice(value, _BLOCK_CHARACTERS):
            if isinstance(each, dict):
                yield from _texts(each.get("content") or each.get("text"))
