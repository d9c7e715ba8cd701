"""What chat templates are given, and the bytes of tokens."""

import json

import pytest
from tokenizers import Tokenizer as Backend
from tokenizers import decoders, models, normalizers, processors

from headrace.pipeline import GenerationConfig, InvalidRequest
from headrace.pipeline.text.token_bytes import TokenBytes
from headrace.pipeline.text.tokenizer import Tokenizer
from support.checkpoints import BOS, CONTEXT, byte_tokenizer

TOOL = {"type": "function", "function": {"name": "weather", "description": "Gives the forecast"}}
CALL = {"id": "call_1", "type": "function", "function": {"name": "weather", "arguments": '{"city": "Köln"}'}}
RECEIVED = {"role": "assistant", "content": None, "refusal": None, "annotations": [], "tool_calls": [CALL]}
SHOWING = (
    "{{ {'messages': messages, 'tools': tools, 'flag': flag | default(none)} | tojson }}{# tool_calls #}"
)


def rendered(folder, template, messages, **options):
    saved = byte_tokenizer()
    saved.chat_template = template or saved.chat_template
    saved.save_pretrained(folder)
    tokenizer = Tokenizer(folder)
    tokens = tokenizer.encode(messages, GenerationConfig(**options), CONTEXT)
    return tokenizer.backend.decode(tokens, skip_special_tokens=False)


def test_a_template_gets_tools_variables_and_calls_in_the_form_that_it_expects(tmp_path):
    cut = {"function": {"name": "weather", "arguments": '{"ci'}}
    messages = [
        RECEIVED,
        {"role": "assistant", "content": "Hi", "tool_calls": []},
        RECEIVED | {"tool_calls": [cut]},
    ]
    seen = json.loads(rendered(tmp_path, SHOWING, messages, tools=[TOOL], chat_template_kwargs={"flag": 7}))
    assert (seen["tools"], seen["flag"]) == ([TOOL], 7)
    called, plain, broken = seen["messages"]
    assert (called["content"], called["tool_calls"][0]["id"]) == ("", "call_1")
    assert called["tool_calls"][0]["function"]["arguments"] == {"city": "Köln"}
    assert plain == {"role": "assistant", "content": "Hi"}
    assert broken["tool_calls"][0]["function"]["arguments"] == {"raw_arguments": '{"ci'}


def test_a_template_without_tools_loses_neither_them_nor_the_calls(tmp_path):
    text = rendered(tmp_path, None, [{"role": "user", "content": "Hi"}, RECEIVED], tools=[TOOL])
    assert json.dumps(TOOL["function"]) in text
    assert '{"name": "weather", "arguments": {"city": "Köln"}}' in text


@pytest.mark.parametrize(("known", "role"), [("", "system"), ("{# developer #}", "developer")])
def test_the_developer_is_the_system_unless_the_template_knows_the_role(tmp_path, known, role):
    assert (
        rendered(tmp_path, "{{ messages[0].role }}" + known, [{"role": "developer", "content": "x"}]) == role
    )


@pytest.mark.parametrize("name", ["chat_template", "tokenize", "messages", "tools"])
async def test_a_variable_cannot_steer_the_rendering(engine, name):
    with pytest.raises(InvalidRequest, match=name):
        await engine.tokenize([{"role": "user", "content": "Hi"}], chat_template_kwargs={name: "x"})


def test_a_prompt_begins_with_one_bos_whether_the_template_or_the_tokenizer_writes_it(tmp_path):
    saved = byte_tokenizer()
    saved.backend_tokenizer.post_processor = processors.TemplateProcessing(
        "<s> $A", special_tokens=[("<s>", BOS)]
    )
    saved.save_pretrained(tmp_path)
    for prompt in ("Hi", [{"role": "user", "content": "Hi"}]):
        first, second, *_ = Tokenizer(tmp_path).encode(prompt, GenerationConfig(), CONTEXT)
        assert first == BOS != second


def byte_fallback():
    pieces = [*(f"<0x{byte:02X}>" for byte in range(256)), "▁", "a", "▁a"]
    backend = Backend(
        models.BPE({piece: at for at, piece in enumerate(pieces)}, [("▁", "a")], byte_fallback=True)
    )
    backend.normalizer = normalizers.Replace(" ", "▁")
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    backend.decoder = decoders.Sequence(steps)
    backend.add_special_tokens(["<s>"])
    return backend


@pytest.mark.parametrize("backend", [byte_tokenizer().backend_tokenizer, byte_fallback()])
def test_the_bytes_of_a_texts_tokens_join_to_it(backend):
    text = " a  a<s>" + "".join(map(chr, range(0x200))) + "語🌊"
    table = TokenBytes(backend)
    assert b"".join(table[token] for token in backend.encode(text).ids) == text.encode()


def test_a_role_that_the_template_would_drop_is_refused(tmp_path):
    messages = [{"role": "user", "content": "a"}, {"role": "usr", "content": "b"}]
    assert rendered(tmp_path, "{% for m in messages %}{{ m.role }} {% endfor %}", messages) == "user usr "
    with pytest.raises(InvalidRequest, match=r"prompt\[1\] has the role 'usr'"):
        rendered(tmp_path, "{% for m in messages if m.role == 'user' %}{{ m.content }}{% endfor %}", messages)
