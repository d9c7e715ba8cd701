"""The bytes that a token stands for. Decoding one token would replace those of half a character."""

import re
from typing import Any

# A byte-level vocabulary spells a printable byte as itself, and the others as U+0100 and up, in order.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_UNPRINTABLE = [byte for byte in range(0x100) if byte not in _PRINTABLE]
_BYTE_OF_CHARACTER = {chr(byte): byte for byte in _PRINTABLE}
_BYTE_OF_CHARACTER |= {chr(0x100 + rank): byte for rank, byte in enumerate(_UNPRINTABLE)}
_FALLBACK = re.compile("<0x([0-9A-Fa-f]{2})>")


class TokenBytes:
    """Maps token ids to bytes. It only reads the tokenizer, so any thread may use it."""

    def __init__(self, backend: Any) -> None:
        self._backend = backend
        decoder = repr(backend.decoder)
        self._byte_level, self._byte_fallback = "ByteLevel" in decoder, "ByteFallback" in decoder
        added = backend.get_added_tokens_decoder()
        self.special = frozenset(token for token, entry in added.items() if entry.special)
        self._cache: dict[int, bytes] = {token: added[token].content.encode() for token in self.special}

    def __getitem__(self, token: int) -> bytes:
        if token not in self._cache:
            self._cache[token] = self._look_up(token)
        return self._cache[token]

    def _look_up(self, token: int) -> bytes:
        if (piece := self._backend.id_to_token(token)) is None:  # The model's vocabulary is padded.
            return b""
        if self._byte_level and all(character in _BYTE_OF_CHARACTER for character in piece):
            return bytes(_BYTE_OF_CHARACTER[character] for character in piece)
        if self._byte_fallback and (byte := _FALLBACK.fullmatch(piece)):
            return bytes.fromhex(byte[1])
        # A text's first token may lose its leading space, so this is the second of two.
        once, twice = (str(self._backend.decode([token] * count)) for count in (1, 2))
        return twice[len(once) :].encode()
