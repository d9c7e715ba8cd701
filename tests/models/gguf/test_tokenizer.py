"""A GGUF file's tokenizer against the tokenizer that the file was made from."""

import io
import json
import random
from pathlib import Path

import pytest
import sentencepiece
import tokenizers
from gguf import TokenType
from huggingface_hub import hf_hub_download
from llguidance import LLMatcher, LLTokenizer
from transformers import LlamaTokenizer, Qwen2Tokenizer, Qwen3_5Tokenizer

from headrace.models.loading.gguf.pre_tokenizers import PRE_TOKENIZERS
from headrace.models.loading.gguf.tokenizer import build_tokenizer, end_token_ids
from headrace.pipeline import LoadError
from headrace.pipeline.text.token_bytes import TokenBytes
from headrace.stages.requests.detokenizer import IncrementalDetokenizer
from support.checkpoints import DISTILGPT2, SMOL

PROSE = Path(__file__).parents[1].joinpath("prose.txt").read_text()
CODE = "def fooBar(x):\n\tif x >= 10_000:  # TODO\r\n        return {'a/b': x[0]}\n\n\n"
FRAGMENTS = [
    *(" ", " ", "  ", "   ", " " * 19, "\t", "\n", "\n\n", "\r\n", "\u00a0", "\u3000"),
    *("the", "Hello", "WORLD", "camelCase", "'s", "'LL", "->", "();", "...", "//", "_", "\\", "$A"),
    *("7", "123", "4567890", "3.14", "²", "٣", "é", "e\u0301", "Привет", "नमस्ते"),
    *("你好", "世界。", "こんにちは", "한국어", "😀", "👨‍👩‍👧"),
]
SMALL = {"model": "gpt2", "pre": "gpt-2", "tokens": ["a", "b", "ab", "<e>"], "merges": ["a b"]}


def texts(*more):
    generator = random.Random(0)
    mixes = (generator.choices([*FRAGMENTS, *more], k=generator.randint(1, 12)) for _ in range(300))
    return ["", PROSE, CODE, *map("".join, mixes)]


def metadata(**keys):
    return {f"tokenizer.ggml.{key}": value for key, value in keys.items() if value is not None}


def byte_level_metadata(backend, pre, **keys):
    """What llama.cpp's converter keeps of a tokenizer.json."""
    added, count = backend.get_added_tokens_decoder(), backend.get_vocab_size()
    types = [TokenType.NORMAL] * count
    for index, token in added.items():
        types[index] = TokenType.CONTROL if token.special else TokenType.USER_DEFINED
    return metadata(
        model="gpt2",
        pre=pre,
        tokens=[*map(backend.id_to_token, range(count)), f"[PAD{count}]"],
        token_type=[*types, TokenType.UNUSED],
        merges=[" ".join(pair) for pair in json.loads(backend.to_str())["model"]["merges"]],
        **keys,
    )


def train_sentencepiece(prefix, user_defined=()):
    """Returns a model with Llama 2's options, and what the converter keeps of it."""
    file = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=(line for text in texts() for line in text.split("\n") if "😀" not in line),
        model_writer=file,
        model_type="bpe",
        vocab_size=900,
        byte_fallback=True,
        split_digits=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        allow_whitespace_only_pieces=True,
        add_dummy_prefix=prefix,
        user_defined_symbols=list(user_defined),
        num_threads=1,
        minloglevel=2,
    )
    model = sentencepiece.SentencePieceProcessor(model_proto=file.getvalue())
    tests = {
        TokenType.UNKNOWN: model.is_unknown,
        TokenType.CONTROL: model.is_control,
        TokenType.BYTE: model.is_byte,
        TokenType.USER_DEFINED: lambda index: model.id_to_piece(index) in user_defined,
    }
    ids = range(len(model))
    pieces = map(model.id_to_piece, ids)
    return model, metadata(
        model="llama",
        tokens=[piece.replace("▁", " ") if piece in user_defined else piece for piece in pieces],
        scores=[model.get_score(index) for index in ids],
        token_type=[next((kind for kind in tests if tests[kind](index)), TokenType.NORMAL) for index in ids],
        add_space_prefix=prefix,
    )


@pytest.fixture(scope="module")
def unsplit():
    """Its merges cross every boundary between words, so the ids show where a text was cut."""
    backend = tokenizers.Tokenizer(tokenizers.models.BPE())
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    alphabet = tokenizers.pre_tokenizers.ByteLevel.alphabet()
    trainer = tokenizers.trainers.BpeTrainer(vocab_size=1500, initial_alphabet=alphabet, show_progress=False)
    backend.train_from_iterator(texts()[2:], trainer)
    return backend


@pytest.fixture(scope="module", params=["byte-level", "like Llama 2", "like Gemma"])
def backend(request, unsplit):
    if request.param == "byte-level":
        given = byte_level_metadata(unsplit, "llama-bpe")
        given["tokenizer.ggml.token_type"][-1] = TokenType.CONTROL
    else:
        _, given = train_sentencepiece(*((True, []) if "Llama" in request.param else (False, ["▁▁", "\n"])))
    return build_tokenizer(given).backend_tokenizer


@pytest.mark.parametrize(("model", "pre"), [(SMOL, "smollm"), (DISTILGPT2, "gpt-2")])
def test_real_vocabularies_give_the_original_ids(model, pre):
    original = tokenizers.Tokenizer.from_file(hf_hub_download(model, "tokenizer.json"))
    rebuilt = build_tokenizer(byte_level_metadata(original, pre)).backend_tokenizer
    assert rebuilt.get_vocab() == original.get_vocab()
    for text in texts("<|endoftext|>", "<|im_end|>", "[PAD50257]"):
        ids = rebuilt.encode(text).ids
        assert ids == original.encode(text).ids, text
        assert rebuilt.decode(ids) == original.decode(ids)


@pytest.mark.parametrize(("kind", "pre"), [(Qwen2Tokenizer, "qwen2"), (Qwen3_5Tokenizer, "qwen35")])
def test_qwen_splits_and_normalises_as_in_transformers(unsplit, kind, pre):
    model = json.loads(unsplit.to_str())["model"]
    original = kind(vocab=model["vocab"], merges=list(map(tuple, model["merges"])))
    original.add_tokens(["<think>"])
    rebuilt = build_tokenizer(byte_level_metadata(original.backend_tokenizer, pre))
    for text in texts("<think>", "<|endoftext|>"):
        assert rebuilt.encode(text) == original.encode(text), text
    assert rebuilt.decode(rebuilt.encode("<think><|endoftext|>"), skip_special_tokens=True) == "<think>"


@pytest.mark.parametrize(
    ("pre", "pieces"),
    [
        ("llama-bpe", "I|'LL| getURL|(|123|45|)\n|/| | x中文|。"),
        ("tekken", "I|'LL| get|URL|(|1|2|3|4|5|)\n/| | x中文|。"),
        ("gpt-4o", "I'LL| get|URL|(|123|45|)\n/| | x中文|。"),
        ("deepseek-coder", "I|'|LL| getURL|(|1|2|3|4|5|)|\n|/| | x|中文|。"),
        ("deepseek-llm", "I|'|LL| getURL|(|1|2|3|4|5|)|\n|/| | x|中文|。"),
        ("deepseek-v3", "I|'LL| getURL|(|123|45|)\n|/| | x|中文|。"),
    ],
)
def test_a_pre_tokenizer_cuts_where_its_pattern_says(pre, pieces):
    text, backend = (
        pieces.replace("|", ""),
        build_tokenizer(metadata(**SMALL | {"pre": pre})).backend_tokenizer,
    )
    cuts = backend.pre_tokenizer.pre_tokenize_str(text)
    assert "|".join(text[start:end] for _, (start, end) in cuts) == pieces


@pytest.mark.parametrize("pre", {method: name for name, method in PRE_TOKENIZERS.items()}.values())
def test_no_pre_tokenizer_loses_text(unsplit, pre):
    tokenizer, text = build_tokenizer(byte_level_metadata(unsplit, pre)), "".join(texts()[2:50])
    text = text.replace("\u0301", "")
    assert tokenizer.decode(tokenizer.encode(text)) == text


def test_llama_3_takes_a_whole_word_that_no_merge_makes():
    unmerged = SMALL | {"merges": []}
    assert build_tokenizer(metadata(**unmerged | {"pre": "llama-bpe"})).encode("ab") == [2]
    assert build_tokenizer(metadata(**unmerged)).encode("ab") == [0, 1]


@pytest.mark.parametrize(
    ("prefix", "user_defined"), [(True, []), (False, []), (False, ["▁▁", "▁▁▁", "\n", "\n\n", "<b>"])]
)
def test_sentencepiece_vocabularies_give_the_original_ids(prefix, user_defined):
    original, given = train_sentencepiece(prefix, user_defined)
    rebuilt = build_tokenizer(given)
    for text in texts("<b>", "<0x41>", "▁", "\U0001d400"):
        ids = rebuilt.encode(text)
        assert ids == original.encode(text, add_bos=True), text
        assert rebuilt.decode(ids, skip_special_tokens=True) == original.decode(ids)
    turns = [original.encode(turn, add_bos=True, add_eos=True) for turn in ("Hello", "the end")]
    assert rebuilt.encode("<s>Hello</s><s>the end</s>", add_special_tokens=False) == turns[0] + turns[1]


def test_pieces_of_equal_score_merge_from_the_left():
    """Llama 2's runs of spaces are such pieces."""
    runs = ["▁" * length for length in range(1, 6)]
    given = metadata(model="llama", tokens=["<unk>", "<s>", "</s>", *runs, "a"], add_space_prefix=False)
    given |= metadata(scores=[0.0] * 8 + [1.0])
    assert build_tokenizer(given).tokenize(" " * 13) == [runs[4], runs[4], runs[2]]


def merges_of(tokenizer):
    return list(map(tuple, json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"]))


@pytest.mark.parametrize("has_merges", [True, False])
def test_a_file_without_real_scores_gives_the_original_ids(has_merges):
    original, given = train_sentencepiece(prefix=True)
    merges = list(map(" ".join, merges_of(build_tokenizer(given)))) if has_merges else None
    rebuilt = build_tokenizer(given | metadata(scores=[-1000.0] * len(original), merges=merges))
    for text in texts():
        assert rebuilt.encode(text) == original.encode(text, add_bos=True), text


def with_tokens(given, tokens, kind):
    added = metadata(tokens=tokens, scores=[0.0] * len(tokens), token_type=[kind] * len(tokens))
    return build_tokenizer(given | {key: given[key] + more for key, more in added.items()})


def test_the_marks_of_a_turn_stay_whole_although_they_are_typed_as_text():
    marks = ["<start_of_turn>", "<end_of_turn>"]
    rebuilt = with_tokens(train_sentencepiece(prefix=False)[1], marks, TokenType.NORMAL)
    assert rebuilt.tokenize("".join(marks)) == marks


def test_mistrals_control_tokens_get_no_second_space():
    marks, chat = ["[INST]", "[/INST]"], "<s>[INST] the[/INST] the</s>"
    rebuilt = with_tokens(train_sentencepiece(prefix=True)[1], marks, TokenType.CONTROL)
    original = LlamaTokenizer(vocab=rebuilt.get_vocab(), merges=merges_of(rebuilt), legacy=False)
    original.add_special_tokens({"additional_special_tokens": marks})
    for text in (chat, PROSE):
        assert rebuilt.tokenize(text) == original.tokenize(text)


def test_bytes_and_streamed_text_spell_the_original(backend):
    token_bytes = TokenBytes(backend)
    for text in texts()[2:60]:
        ids = backend.encode(f"a{text}", add_special_tokens=False).ids
        assert b"".join(token_bytes[token] for token in ids).removeprefix(b" ") == f"a{text}".encode()
        stream = IncrementalDetokenizer(backend, [], [], skip_special=True)
        assert "".join(stream.add(token, may_stop=True)[0] for token in ids) == f"a{text}"


def test_grammars_see_the_same_bytes(backend):
    token_bytes, count = TokenBytes(backend), backend.get_vocab_size()
    vocabulary = LLTokenizer(backend.to_str(), n_vocab=count + 3, eos_token=max(token_bytes.special))
    for token in set(range(count)) - token_bytes.special:
        # That byte is in no UTF-8 text, and llguidance marks special tokens with it.
        assert vocabulary.decode_bytes([token]) == token_bytes[token].removeprefix(b"\xff")
    matcher = LLMatcher(vocabulary, LLMatcher.grammar_from_regex(r" ?Hello +[0-9]+\n😀"))
    assert matcher.consume_tokens(backend.encode("Hello    123\n😀", add_special_tokens=False).ids)
    assert matcher.is_accepting()


@pytest.mark.parametrize(
    ("keys", "ids"),
    [
        ({}, [2]),
        ({"pre": "llama-bpe"}, [3, 2]),
        ({"pre": "llama-bpe", "add_bos_token": False}, [2]),
        ({"add_bos_token": True, "add_eos_token": True}, [3, 2, 4]),
    ],
)
def test_bos_and_eos_are_added_as_the_file_says(keys, ids):
    ends = {"tokens": ["a", "b", "ab", "$A: 1", "<e>"], "bos_token_id": 3, "eos_token_id": 4}
    tokenizer = build_tokenizer(metadata(**SMALL | ends | keys))
    assert tokenizer.encode("ab") == ids
    assert tokenizer.encode("ab", add_special_tokens=False) == [2]


def test_named_templates_are_chosen_and_see_the_special_tokens():
    given = metadata(**SMALL, bos_token_id=0, eos_token_id=3)
    assert build_tokenizer(given).chat_template is None
    given["tokenizer.chat_template"] = "{{ bos_token }} plain {{ eos_token }}"
    assert build_tokenizer(given).chat_template == given["tokenizer.chat_template"]
    given["tokenizer.chat_template.tool_use"] = "{{ tools[0].name }}"
    given["tokenizer.chat_templates"] = ["tool_use"]
    render, chat = build_tokenizer(given).apply_chat_template, [{"role": "user", "content": ""}]
    assert render(chat, tokenize=False) == "a plain <e>"
    assert render(chat, tools=[{"name": "search"}], tokenize=False) == "search"


@pytest.mark.parametrize(
    ("control", "text", "ends"),
    [
        (["<|eot_id|>", "<|eom_id|>", "<|python_tag|>"], [], {"<|eot_id|>", "<|eom_id|>"}),
        (["<eos>"], ["<end_of_turn>", "</s>"], {"<eos>", "<end_of_turn>"}),
        (["<|end|>"], [], {"<|end|>"}),
        (["<|end|>", "<|return|>", "<|call|>"], [], {"<|return|>", "<|call|>"}),
    ],
)
def test_end_tokens_are_the_declared_and_the_known(control, text, ends):
    tokens = ["a", "eos", "eot", *control, *text]
    types = [TokenType.CONTROL if token in control else TokenType.USER_DEFINED for token in tokens]
    given = metadata(model="gpt2", tokens=tokens, token_type=types, eos_token_id=1, eot_token_id=2)
    assert {tokens[index] for index in end_token_ids(given)} == {"eos", "eot", *ends}


def test_an_old_file_has_its_architectures_pre_tokenizer():
    old = build_tokenizer(metadata(**SMALL | {"pre": None}) | {"general.architecture": "qwen2"})
    new = build_tokenizer(metadata(**SMALL | {"pre": "qwen2"}))
    assert old.backend_tokenizer.to_str() == new.backend_tokenizer.to_str()


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"model": None}, "of the kind 'none'"),
        ({"model": "bert"}, "of the kind 'bert'"),
        ({"model": ["gpt2"]}, "model is of type list"),
        ({"pre": "viking"}, "pre-tokenizer 'viking'"),
        ({"pre": None}, "newer conversion"),
        ({"pre": "default"}, "newer conversion"),
        ({"tokens": None}, "tokens is missing"),
        ({"tokens": []}, "no token that is in use"),
        ({"tokens": "ab"}, "tokens is not an array of str"),
        ({"tokens": ["a", 1]}, "tokens is not an array of str"),
        ({"tokens": ["a", "b", "ab", "b"]}, "'b' more than once"),
        ({"token_type": [1, 1]}, "2 entries for 4 tokens"),
        ({"token_type": [1, 1, 5, 5]}, "merges has 'a b'"),
        ({"merges": None}, "merges is missing"),
        ({"merges": ["a c"]}, "merges has 'a c'"),
        ({"merges": ["<e> <e>"]}, "merges has '<e> <e>'"),
        ({"merges": ["ab"]}, "merges has 'ab'"),
        ({"eos_token_id": 4}, "eos_token_id is 4, but there are 4 tokens"),
        ({"bos_token_id": -2}, "bos_token_id is -2"),
        ({"bos_token_id": 1.0}, "bos_token_id is of type float"),
        ({"add_bos_token": "no"}, "add_bos_token is of type str"),
        ({"model": "llama", "scores": [0.0]}, "1 entries for 4 tokens"),
        ({"model": "llama", "scores": ["high"] * 4}, "scores is not an array of float"),
        ({"model": "llama", "tokens": ["a", "b", "c", "d" * 10**6]}, "more than 512 characters"),
    ],
)
def test_inconsistent_metadata_is_refused(keys, message):
    with pytest.raises(LoadError, match=message):
        build_tokenizer(metadata(**SMALL | keys))


def test_a_template_that_is_no_text_is_refused():
    with pytest.raises(LoadError, match="chat_template is not text"):
        build_tokenizer(metadata(**SMALL) | {"tokenizer.chat_template": 7})
