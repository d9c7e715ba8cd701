"""A reply reads the same however it is cut, and what a model means by it comes out."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from headrace.ops.openai.tools.choice import ToolChoice
from headrace.ops.openai.tools.parser import ReplyParser
from headrace.pipeline.text.markup import Markup

PROPERTIES = {
    "text": {"type": "string"},
    "count": {"type": "integer"},
    "flag": {"type": "boolean"},
    "note": {"anyOf": [{"type": "string"}, {"type": "null"}]},
    "rows": {"type": "array"},
}
TOOLS = [
    {"type": "function", "function": {"name": name, "parameters": {"properties": PROPERTIES}}}
    for name in ("f", "get.it")
]
FORMS = st.sampled_from(["hermes", "qwen_xml", "llama3"])


def read(pieces, form="hermes", choice="auto", thinking=False):
    """Joins the deltas as a client would."""
    markup = Markup(call_form=form, thinking_tags=("<think>", "</think>"))
    reader = ReplyParser(markup, ToolChoice.of(TOOLS, choice, True), thinking=thinking)
    deltas, calls, ids = [*map(reader.add, pieces), reader.finish()], [], set()
    for call in (call for delta in deltas for call in delta.calls):
        if call.id:
            calls.append((call.name, ""))
            ids.add(call.id)
        assert call.index == len(calls) - 1 == len(ids) - 1
        calls[-1] = calls[-1][0], calls[-1][1] + call.arguments
    assert reader.has_calls == bool(calls)
    return "".join(delta.reasoning for delta in deltas), "".join(delta.content for delta in deltas), calls


FRAGMENTS = st.sampled_from(
    [
        *("<think>", "</think>", "<tool_call>", "</tool_call>", "<|python_tag|>", "<tool", "</", "<"),
        *('{"name": "f", "arguments": ', '{"name": "f", "parameters": {"text": "}"}}', '{"name": "'),
        *("<function=f>", "</function>", "<parameter=count>", "</parameter>", "{}"),
        *'{}"\\ \n;:a1é',
    ]
)


@settings(max_examples=200, deadline=None)
@given(st.lists(FRAGMENTS, max_size=14), FORMS, st.sampled_from(["auto", "required", "none"]), st.booleans())
def test_any_text_reads_the_same_however_it_is_cut(fragments, form, choice, thinking):
    text = "".join(fragments)
    whole = read([text], form, choice, thinking)
    assert read(text, form, choice, thinking) == read(fragments, form, choice, thinking) == whole
    if choice == "auto":
        assert all(isinstance(json.loads(arguments), dict) for _, arguments in whole[2])
    if choice != "required" and not (whole[2] or thinking or "<think>" in text or "<|python_tag|>" in text):
        assert whole == ("", text, [])  # Nothing is lost.


TEXT = st.lists(st.sampled_from([*'{}"\\ \n1é😀', "</tool_call>", "</think>", "true"]), max_size=5).map(
    "".join
)
ARGUMENTS = st.fixed_dictionaries(
    {},
    optional={
        "text": TEXT,
        "count": st.integers(),
        "flag": st.booleans(),
        "note": st.none() | TEXT,
        "rows": st.lists(st.dictionaries(TEXT, TEXT, max_size=2), max_size=2),
    },
)


def written(form, name, arguments):
    if form == "llama3":
        return json.dumps({"name": name, "parameters": arguments})
    if form == "hermes":
        return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"
    values = {key: json.dumps(value) if key == "rows" else value for key, value in arguments.items()}
    body = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in values.items())
    return f"<tool_call>\n<function={name}>\n{body}</function>\n</tool_call>"


@settings(max_examples=60, deadline=None)
@given(
    st.lists(st.tuples(st.sampled_from(["f", "get.it"]), ARGUMENTS), min_size=1, max_size=3),
    FORMS,
    st.booleans(),
)
def test_calls_come_back_as_they_were_meant(calls, form, enforced):
    lead = "" if enforced or form == "llama3" else "Let me see."
    spelled = "hermes" if enforced and form == "qwen_xml" else form
    text = f"<think>\nHm, <tool_call>?\n</think>\n\n{lead}\n" + "\n".join(
        written(spelled, *call) for call in calls
    )
    for pieces in ([text], text):
        reasoning, content, found = read(pieces, form, "required" if enforced else "auto")
        assert (reasoning, content) == ("Hm, <tool_call>?", lead)
        assert [(name, json.loads(arguments)) for name, arguments in found] == calls


@pytest.mark.parametrize(
    "body",
    [
        '{"name": "unknown", "arguments": {}}',
        '{"name": "f", "arguments": {"count": NaN}}',
        '{"name": "f", "arguments": {"text": "\\ud800"}}',
        '{"name": "f", "arguments": [1]}',
        '{"name": "f", "arguments": {"text": "cut',
        '{"name": "f", "arguments": {}} and more',
        '{"name": "f", "arguments": ' + '{"a": ' * 5000 + "1" + "}" * 5001,
        "<function=f><parameter=text>open</function>",
    ],
    ids=range(8),
)
def test_what_is_no_call_is_content(body):
    text = f"Look: <tool_call>{body}</tool_call>\n"
    assert read([text]) == ("", text, [])


def test_text_and_enforced_arguments_are_not_held_back():
    reader = ReplyParser(Markup(call_form="hermes"), ToolChoice.of(TOOLS, "auto", True), thinking=False)
    assert [reader.add(text).content for text in ("a <to", "p")] == ["a", " <top"]
    reader = ReplyParser(Markup(), ToolChoice.of(TOOLS, "required", True), thinking=False)
    (call,) = reader.add('{"name": "f", "arguments": {"text": "a').calls
    assert (call.name, call.arguments) == ("f", '{"text": "a')
