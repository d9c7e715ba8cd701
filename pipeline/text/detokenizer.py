"""Text out: whole characters only, and never a part of a stop string."""

from collections.abc import Sequence
from copy import copy
from typing import Any

from tokenizers.decoders import DecodeStream

_UNFINISHED = "\N{REPLACEMENT CHARACTER}"  # What the bytes of half a character decode to.
# A character has up to four bytes, so one of these cuts falls between two characters.
_CONTEXT_TOKENS = (8, 9, 10, 11)


class NoText:
    """The reader for a checkpoint without a tokenizer."""

    def add(self, token: int, *, may_stop: bool) -> tuple[str, str | None]:
        return "", None

    def flush(self, *, may_stop: bool) -> tuple[str, str | None]:
        return "", None

    def fork(self) -> "NoText":
        return self


class IncrementalDetokenizer:
    def __init__(self, backend: Any, prompt: Sequence[int], stops: Sequence[str], skip_special: bool) -> None:
        self._backend = backend
        self._stops = stops
        self._skip_special = skip_special
        self._held = ""  # Text that may turn out to start a stop string.
        self._undecoded: list[int] = []  # Tokens that have given no text yet.
        # Some tokenizers drop the leading space of a text's first token, so the prompt's end goes first.
        self._restart(prompt)

    def add(self, token: int, *, may_stop: bool) -> tuple[str, str | None]:
        self._undecoded.append(token)
        try:
            text = self._stream.step(self._backend, token)
        except Exception:  # Invalid bytes changed how earlier ones decode. What was sent stands.
            text = self._decode(self._undecoded)
            self._restart(self._undecoded)
        if text is None:
            return "", None
        self._context, self._undecoded = self._undecoded, []
        return self._release(text, may_stop)

    def flush(self, *, may_stop: bool) -> tuple[str, str | None]:
        known, whole = self._decode(self._context), self._decode(self._context + self._undecoded)
        rest = whole[len(known) :] if whole.startswith(known) else self._decode(self._undecoded)
        text, stop = self._release(rest.rstrip(_UNFINISHED), may_stop)
        return text + self._held, stop

    def fork(self) -> "IncrementalDetokenizer":
        twin = copy(self)
        twin._stream, twin._undecoded = copy(self._stream), self._undecoded.copy()
        return twin

    def _restart(self, before: Sequence[int]) -> None:
        # With byte fallback, a run of bytes that starts inside a character is invalid up to its end.
        ends = (list(before[-count:]) for count in _CONTEXT_TOKENS)
        self._context = next((end for end in ends if not self._decode(end).endswith(_UNFINISHED)), [])
        self._stream: Any = DecodeStream(self._context, skip_special_tokens=self._skip_special)

    def _decode(self, tokens: list[int]) -> str:
        return str(self._backend.decode(tokens, skip_special_tokens=self._skip_special))

    def _release(self, new: str, may_stop: bool) -> tuple[str, str | None]:
        if not self._stops:
            return new, None
        text, old = self._held + new, len(self._held)
        places = [(text.find(stop, max(0, old + 1 - len(stop))), stop) for stop in self._stops]
        if may_stop and (found := [(place, stop) for place, stop in places if place >= 0]):
            place, stop = min(found)
            self._held = ""
            return text[:place], stop
        cut = next((at for at in range(len(text)) if self._starts_a_stop(text[at:])), len(text))
        self._held = text[cut:]
        return text[:cut], None

    def _starts_a_stop(self, text: str) -> bool:
        return any(len(stop) > len(text) and stop.startswith(text) for stop in self._stops)
