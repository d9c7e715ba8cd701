"""Mends Mistral's Tekken tokenizer, which many checkpoints have with Llama 3's way to split words."""

from tokenizers import Regex, Tokenizer, pre_tokenizers

_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_WORD = rf"{_LEAD}{_UPPER}*{_LOWER}+|{_LEAD}{_UPPER}+{_LOWER}*"
_PATTERN = _WORD + r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
# Tekken has 1,000 control tokens, which fine-tunes rename, and then the bytes in order. These are 0 and 255.
_BYTE_IDS = {"Ā": 1000, "ÿ": 1255}


def mend_tekken(backend: Tokenizer) -> None:
    """Does what transformers' `fix_mistral_regex` does, but goes by the vocabulary.

    That flag goes by `config.json`, so it spoils other vocabularies under Mistral's architecture, and misses
    checkpoints that transformers 5 has saved again.
    """
    is_tekken = all(backend.token_to_id(token) == index for token, index in _BYTE_IDS.items())
    if not (is_tekken and isinstance(backend.pre_tokenizer, pre_tokenizers.Sequence)):
        return
    if len(backend.pre_tokenizer.pre_tokenize_str("camelCase")) == 1:  # Tekken splits where the case changes.
        backend.pre_tokenizer[0] = pre_tokenizers.Split(Regex(_PATTERN), "isolated")
