"""Fill-in-the-middle: a prompt that asks for the text between a prefix and a suffix."""

import re
from dataclasses import dataclass

from ....stages.requests.errors import InvalidRequest
from ...text.tokenizer import Tokenizer

# A model's layout is the first whose markers are all tokens of its own.
_LAYOUTS = (
    "<|fim_prefix|>{prefix}<|fim_suffix|>{suffix}<|fim_middle|>",  # Qwen and CodeGemma
    "<fim_prefix>{prefix}<fim_suffix>{suffix}<fim_middle>",  # StarCoder and Granite
    "<fim-prefix>{prefix}<fim-suffix>{suffix}<fim-middle>",  # SantaCoder
    "<|code_prefix|>{prefix}<|code_suffix|>{suffix}<|code_middle|>",  # GLM
    "<｜fim▁begin｜>{prefix}<｜fim▁hole｜>{suffix}<｜fim▁end｜>",  # DeepSeek  # noqa: RUF001
    "[SUFFIX]{suffix}[PREFIX]{prefix}",  # Codestral
)
# In training, one of these follows the middle. A chat model's configuration seldom names them as end tokens.
_ENDS = (
    "<|endoftext|>",
    "<|fim_pad|>",
    "<fim_pad>",
    "<|file_sep|>",
    "<file_sep>",
    "<|file_separator|>",
    "<|repo_name|>",
)


@dataclass(frozen=True, slots=True)
class Infill:
    layout: str | None = None
    end_ids: tuple[int, ...] = ()  # These end the middle, as an end-of-sequence token does.

    @classmethod
    def of(cls, tokenizer: Tokenizer | None) -> "Infill":
        tokens = tokenizer.backend.get_added_tokens_decoder() if tokenizer else {}
        added = {token.content: token_id for token_id, token in tokens.items()}
        for layout in _LAYOUTS:
            markers = [marker for marker in re.split("{prefix}|{suffix}", layout) if marker]
            if all(marker in added for marker in markers):
                return cls(layout, tuple(added[end] for end in (*markers, *_ENDS) if end in added))
        return cls()

    def prompt(self, prefix: object, suffix: str) -> str:
        if not isinstance(prefix, str):
            raise InvalidRequest("suffix needs a prompt of text", "suffix")
        if not self.layout:
            problem = "suffix needs tokens for filling in, such as <|fim_prefix|>, and this model has none"
            raise InvalidRequest(f"{problem}. Leave it out, or use a model for code.", "suffix")
        return self.layout.format(prefix=prefix, suffix=suffix)
