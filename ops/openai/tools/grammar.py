"""The grammar that holds a reply to the calls that it may make. Under it, every model's calls are JSON."""

from collections.abc import Mapping
from typing import Any

from ....pipeline.admission.grammars.lark import json_rule, literal
from ....pipeline.text.markup import CALL_CLOSES, CALL_OPENS, PYTHON_TAG, Markup
from .choice import Tool, ToolChoice

_ANYTHING = "/(?s:.*)/"


def is_tagged(markup: Markup) -> bool:
    """Says whether calls stand between tags. Otherwise they are bare objects, and the whole reply."""
    return markup.call_form in ("hermes", "qwen_xml")


def call_grammar(choice: ToolChoice, markup: Markup, answer: Mapping[str, Any] | None) -> str:
    """`answer` is the schema of a reply that calls nothing. Without one, such a reply is free text."""
    key = "parameters" if markup.call_form == "llama3" else "arguments"
    tools = enumerate(choice.tools.values())
    rules = {f"arguments_{index}": _arguments(tool, choice) for index, tool in tools}
    rules["named"] = " | ".join(
        _lexemes(f'"{name}"', ", ", f'"{key}"', ": ") + f" arguments_{index}"
        for index, name in enumerate(choice.tools)
    )
    rules["call"] = _lexemes("{", '"name"', ": ") + ' named "}"'
    if is_tagged(markup):
        opens = _tag(CALL_OPENS, markup)
        rules["inside"] = rf'"\n" call "\n" {_tag(CALL_CLOSES, markup)}'
        rules["rest"] = rf'inside ("\n" {opens} inside)*' if choice.parallel else "inside"
    else:
        opens = f"{_tag(PYTHON_TAG, markup)}?" if markup.call_form else ""
        rules["rest"] = r'call ("\n" call)*' if choice.parallel else "call"

    if choice.required:
        rules["start"] = f"{opens} rest"
    elif answer:
        rules |= {"start": f"{opens} rest | answer", "answer": json_rule(answer)}
    elif not is_tagged(markup):
        rules |= {"start": f"{opens} rest | TEXT", "TEXT": r"/[^{\s](?s:.*)/"}
    else:
        rules["TEXT"] = f"{_ANYTHING} & ~/(?s:.*)[<]{CALL_OPENS[1:]}(?s:.*)/"
        if CALL_OPENS in markup.added:
            rules["start"] = f"TEXT | TEXT? {opens} rest"
        else:  # Text would swallow the tag's first characters, unless the two are one lexeme.
            rules |= {"start": "TEXT | lead rest", "lead[lazy]": f"{_ANYTHING} {opens}"}
    return "\n".join(f"{name}: {body}" for name, body in {"start": rules.pop("start"), **rules}.items())


def _arguments(tool: Tool, choice: ToolChoice) -> str:
    if not (tool.strict or choice.required):
        return json_rule({"type": "object"})
    # A schema that lists parameters seldom says that there are no others, and a model would invent some.
    closed = {"additionalProperties": False} if "properties" in tool.parameters else {}
    return json_rule({**closed, **tool.parameters}, lenient=not tool.strict)


def _lexemes(*texts: str) -> str:
    """Makes each text a lexeme, as JSON has them. The lexer never goes back, and would miss a JSON answer."""
    return " ".join(map(literal, texts))


def _tag(tag: str, markup: Markup) -> str:
    """Writes a tag in Lark. To llguidance, one that has a token of its own is not text."""
    return f"<[{markup.added[tag]}]>" if tag in markup.added else literal(tag)
