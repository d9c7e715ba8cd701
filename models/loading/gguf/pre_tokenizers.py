"""How byte-level vocabularies split text before they merge it. A GGUF file gives only the method's name."""

from dataclasses import dataclass, replace


@dataclass(frozen=True, slots=True)
class PreTokenizer:
    """The original tokenizer's steps. llama.cpp only approximates some of them, and omits NFC."""

    patterns: tuple[str, ...]  # Each in turn cuts its matches out of the pieces so far.
    nfc: bool = False
    ignore_merges: bool = False  # A piece that is in the vocabulary is one token, whatever the merges say.
    adds_bos: bool = False  # This holds where the file does not say.


_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_DIGIT, _THREE_DIGITS = r"\p{N}", r"\p{N}{1,3}"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"


def _cl100k(number: str, letters: str = r"\p{L}") -> str:
    """Returns GPT-4's pattern, with the parts that its descendants vary."""
    return rf"{_CONTRACTION}|{_LEAD}[{letters}]+|{number}| ?[^\s{letters}\p{{N}}]+[\r\n]*|{_SPACES}"


def _o200k(number: str, suffix: str = "") -> str:
    """Returns GPT-4o's pattern, which also splits words where their case changes."""
    word = rf"{_LEAD}{_UPPER}*{_LOWER}+{suffix}|{_LEAD}{_UPPER}+{_LOWER}*{suffix}"
    return rf"{word}|{number}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"


_DEEPSEEK_CJK = "[\u0800-\u9fa5\uac00-\ud7ff]+"
_DEEPSEEK_CODER = (r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _DEEPSEEK_CJK, _DIGIT)
# The original lists the cased letters range by range, and leaves these out.
_DEEPSEEK_OMITTED = (
    "\u0560\u0588\u10c7-\u10ff\u1c80-\u1c88\u2d00-\u2d2d\ua790-\uab68"
    "\U00010570-\U000105bc\U00016e40-\U0001dfff"
)
_DEEPSEEK_LLM = (
    r"[\r\n]",
    rf"\s?[\p{{Lu}}\p{{Ll}}\p{{Lt}}&&[^{_DEEPSEEK_OMITTED}]]+",
    "\\s?[!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3000-\u3002]+",
    r"\s+$",
    _DEEPSEEK_CJK,
    _DIGIT,
)
_DEEPSEEK_V3 = (
    _THREE_DIGITS,
    "[\u4e00-\u9fa5\u3040-\u30ff]+",
    r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|" + _SPACES,
)
_GPT4 = PreTokenizer((_cl100k(_THREE_DIGITS),))
_QWEN2 = PreTokenizer((_cl100k(_DIGIT),), nfc=True)

_NAMES = {
    PreTokenizer((_GPT2,)): "gpt-2 phi-2 gigachat a.x-4.0 mellum exaone4 trillion granite-docling",
    PreTokenizer((_GPT2,), nfc=True): "mpt olmo",
    PreTokenizer((_DIGIT, _GPT2)): "smollm starcoder refact codeshell minerva-7b mellum2",
    PreTokenizer((_DIGIT, _GPT2), nfc=True): "command-r",
    _GPT4: "dbrx smaug-bpe chatglm-bpe",
    replace(_GPT4, ignore_merges=True): "glm4 glm5",
    replace(_GPT4, ignore_merges=True, adds_bos=True): "llama-bpe llama3 llama-v3 falcon3 midm-2.0 lfm2",
    _QWEN2: "qwen2 deepseek-r1-qwen f2llmv2",
    replace(_QWEN2, nfc=False): "stablelm2 hunyuan kormo megrez",
    PreTokenizer((_cl100k(_DIGIT, r"\p{L}\p{M}"),), nfc=True): "qwen35",
    PreTokenizer((_o200k(_DIGIT),), ignore_merges=True, adds_bos=True): "tekken pixtral",
    PreTokenizer((_o200k(_THREE_DIGITS, f"{_CONTRACTION}?"),), ignore_merges=True): "gpt-4o llama4 kanana2",
    PreTokenizer(_DEEPSEEK_CODER): "deepseek-coder",
    PreTokenizer(_DEEPSEEK_LLM): "deepseek-llm",
    PreTokenizer(_DEEPSEEK_V3): "deepseek-v3 hunyuan-dense joyai-llm",
}
PRE_TOKENIZERS = {name: method for method, names in _NAMES.items() for name in names.split()}

# Files from before May 2024 name no method. These architectures had only one at the time.
IMPLIED_BY_ARCHITECTURE = {"gpt2": "gpt-2", "qwen2": "qwen2", "qwen2moe": "qwen2"}
