"""Tokenizers that transformers reads wrongly in some releases, or unless it is told how."""

import json
from itertools import pairwise

import pytest
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast
from transformers.convert_slow_tokenizer import bytes_to_unicode
from transformers.models.auto import tokenization_auto

from headrace.models.loading.checkpoint import read_tokenizer
from headrace.models.loading.gguf.pre_tokenizers import PRE_TOKENIZERS

TEXT = "It's eBay's 12345 naïve NaOH,\n/ 水車  'The' end"


def byte_level(method, control_tokens=3):
    """Every pair of the text's bytes merges, so any other split gives other ids."""
    letters = bytes_to_unicode()
    spelt = [letters[byte] for byte in TEXT.encode()]
    merges = list(dict.fromkeys(pairwise(spelt)))
    control = ["<unk>", "<s>", "</s>", *(f"<SPECIAL_{at}>" for at in range(3, control_tokens))]
    tokens = [*control, *(letters[byte] for byte in range(256)), *map("".join, merges)]
    backend = Tokenizer(models.BPE({token: at for at, token in enumerate(tokens)}, merges))
    splits = [pre_tokenizers.Split(Regex(each), "isolated") for each in PRE_TOKENIZERS[method].patterns]
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.pre_tokenizer = pre_tokenizers.Sequence([*splits, to_bytes])
    backend.decoder = decoders.ByteLevel()
    return backend


def published(folder, backend, model_type):
    """DeepSeek and Mistral both name Llama 2's class, which is for SentencePiece."""
    backend.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "LlamaTokenizerFast"}))
    (folder / "config.json").write_text(json.dumps({"model_type": model_type}))
    return folder


def assert_reads_as(folder, expected):
    found = read_tokenizer(folder).backend_tokenizer
    ids = found.encode(TEXT, add_special_tokens=False).ids
    assert (ids, found.decode(ids)) == (expected.encode(TEXT).ids, TEXT)


@pytest.mark.parametrize(
    ("model_type", "method"),
    [
        ("deepseek_v3", "deepseek-v3"),
        ("llama", "deepseek-coder"),
        ("llama", "llama3"),
        ("qwen2", "qwen2"),
        ("qwen3", "qwen2"),
    ],
)
def test_deepseeks_tokenizers_are_read_as_their_files_say(tmp_path, model_type, method):
    backend = byte_level(method)
    assert_reads_as(published(tmp_path, backend, model_type), backend)


@pytest.mark.parametrize("model_type", ["mistral", "mistral3", "llama"])
@pytest.mark.parametrize("method", ["llama3", "tekken"])
def test_tekken_splits_words_as_transformers_fix_does(tmp_path, model_type, method):
    fixed = byte_level("llama3", 1000)
    wrong = fixed.encode(TEXT).ids
    folder = str(published(tmp_path, fixed, "mistral"))
    PreTrainedTokenizerFast._patch_mistral_regex(fixed, folder, is_local=True, fix_mistral_regex=True)
    assert fixed.encode(TEXT).ids != wrong
    assert_reads_as(published(tmp_path, byte_level(method, 1000), model_type), fixed)


def test_another_vocabulary_under_mistrals_architecture_is_left_alone(tmp_path):
    backend = byte_level("llama3")
    assert_reads_as(published(tmp_path, backend, "mistral"), backend)


def test_mistral_common_is_not_used_where_it_is_installed(tmp_path, monkeypatch):
    monkeypatch.setitem(tokenization_auto.TOKENIZER_MAPPING_NAMES, "mistral", "MistralCommonBackend")
    monkeypatch.setattr(tokenization_auto, "_use_mistral_format", lambda *_, **__: pytest.fail("considered"))
    backend = byte_level("tekken", 1000)
    assert_reads_as(published(tmp_path, backend, "mistral"), backend)
