"""The tokens that a GGUF file lists, checked, and the roles that it gives them."""

from collections import Counter
from collections.abc import Mapping
from typing import Any, TypeVar

from gguf import TokenType

from ...errors import LoadError

T = TypeVar("T")

_PREFIX = "tokenizer.ggml."
# A file has room for fewer end tokens than a checkpoint may list, so the others are known by their text.
_ENDS = {
    *("<|eot_id|>", "<|eom_id|>", "<|im_end|>", "<|end|>", "<|return|>", "<|call|>", "<end_of_turn>"),
    *("<|endoftext|>", "<|end_of_text|>", "<end_of_utterance>", "<\uff5cend▁of▁sentence\uff5c>"),
}
# These are plain text in some vocabularies: to Gemma, </s> is HTML.
_ENDS_IF_CONTROL = {"</s>", "<eos>", "<EOT>", "_<EOT>", "[EOT]", "[EOS]"}
_STARTS = {"<start_of_turn>", "<|im_start|>", "<|start_header_id|>", "<|end_header_id|>"}
_SENTENCEPIECE_IDS = {"unknown": 0, "bos": 1, "eos": 2}


def damaged(key: str, problem: str) -> LoadError:
    return LoadError(f"the GGUF file's {_PREFIX}{key} {problem}. Download or convert the file again.")


class Vocabulary:
    """Reads the `tokenizer.ggml.*` keys. Whatever it returns has the type and the range that it should."""

    def __init__(self, metadata: Mapping[str, Any]) -> None:
        self._metadata = metadata
        self.model = self.value("model", "none")
        if self.model not in ("gpt2", "llama"):
            known = "'gpt2' (byte-level BPE) and 'llama' (SentencePiece)"
            raise LoadError(
                f"the GGUF file's tokenizer is of the kind {self.model!r}; Headrace reads {known}."
            )
        listed = self.array("tokens", str)
        types = self.per_token("token_type", len(listed), TokenType.NORMAL, int)
        self.tokens = [token or f"[EMPTY_{index}]" for index, token in enumerate(listed)]
        self.types = [kind if token else TokenType.UNUSED for token, kind in zip(listed, types, strict=True)]
        self.ids = {token: index for index, token in enumerate(self.tokens)}
        if len(self.ids) < len(self.tokens):
            raise damaged("tokens", f"has {Counter(self.tokens).most_common(1)[0][0]!r} more than once")
        # Converters have often marked these as text.
        for token in {self.token_for("bos"), self.token_for("eos"), *_STARTS, *_ENDS}:
            if token in self.ids:
                self.types[self.ids[token]] = TokenType.CONTROL

    def __contains__(self, key: str) -> bool:
        return _PREFIX + key in self._metadata

    def value(self, key: str, default: T) -> T:
        value = self._metadata.get(_PREFIX + key, default)
        if not isinstance(value, type(default)):
            raise damaged(key, f"is of type {type(value).__name__}, not {type(default).__name__}")
        return value

    def array(self, key: str, *kinds: type[T]) -> list[T]:
        values = self._metadata.get(_PREFIX + key)
        if values is None:
            raise damaged(key, "is missing")
        if not isinstance(values, list | tuple) or not all(isinstance(each, kinds) for each in values):
            raise damaged(key, f"is not an array of {kinds[0].__name__}")
        return list(values)

    def per_token(self, key: str, count: int, default: T, *kinds: type[T]) -> list[T]:
        values = self.array(key, *kinds) if key in self else [default] * count
        if len(values) != count:
            raise damaged(key, f"has {len(values):,} entries for {count:,} tokens")
        return values

    def token_for(self, role: str) -> str | None:
        """Returns the token that has a role such as "bos" or "padding", if one has."""
        key = f"{role}_token_id"
        default = _SENTENCEPIECE_IDS.get(role, -1) if self.model == "llama" else -1
        index = self.value(key, default)
        if index in (-1, 0xFFFFFFFF):  # Converters have written "none" in both ways.
            return None
        if not 0 <= index < len(self.tokens):
            raise damaged(key, f"is {index:,}, but there are {len(self.tokens):,} tokens")
        return self.tokens[index]

    def of_type(self, *kinds: TokenType) -> list[str]:
        return [token for token, kind in zip(self.tokens, self.types, strict=True) if kind in kinds]

    def end_tokens(self) -> set[str]:
        ends = (_ENDS | _ENDS_IF_CONTROL).intersection(self.of_type(TokenType.CONTROL))
        if {"<|return|>", "<|call|>"} <= ends:  # In the Harmony format, a reply goes on after <|end|>.
            ends.discard("<|end|>")
        return ends | {token for role in ("eos", "eot", "eom") if (token := self.token_for(role))}
