"""Checks a whole call that a model wrote of its own accord, and that may therefore be anything."""

import json
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from .choice import Tool, Tools

_OTHER_KEYS = {"arguments", "parameters", "type", "id"}
_PYTHON_WORDS = {"True": True, "False": False, "None": None}  # Qwen's template prints them so.


class Call(NamedTuple):
    name: str
    arguments: str  # This is an object in strict JSON.


def calls_in(text: str, tools: Tools) -> list[Call]:
    """Reads a JSON object with a name and arguments, or a list of them. One fault spoils them all."""
    written = _loaded(text)
    calls = []
    for entry in written if isinstance(written, list) else [written]:
        match entry:
            case {"name": str(name), **rest} if rest.keys() <= _OTHER_KEYS:
                calls += call_of(name, rest.get("arguments", rest.get("parameters", {})), tools)
    return calls if not isinstance(written, list) or len(calls) == len(written) else []


def call_of(name: str, arguments: object, tools: Tools) -> list[Call]:
    """Returns the call, or none unless it names a tool and its arguments are an object or the JSON of one."""
    arguments = _loaded(arguments) if isinstance(arguments, str) else arguments
    if name not in tools or not isinstance(arguments, dict):
        return []
    try:
        written = json.dumps(arguments, ensure_ascii=False, allow_nan=False)
        return [Call(name, written.encode().decode())]  # Refuses half a surrogate pair.
    except (ValueError, RecursionError):
        return []


def call_of_texts(name: str, texts: Mapping[str, str], tools: Tools) -> list[Call]:
    """Arguments between tags have no quotes, so only the schema tells "1" from 1."""
    if name not in tools:
        return []
    return call_of(name, {key: _typed(text, tools[name], key) for key, text in texts.items()}, tools)


def _loaded(text: str, fallback: object = None) -> object:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return fallback


def _typed(text: str, tool: Tool, parameter: str) -> object:
    value = _PYTHON_WORDS[text] if text in _PYTHON_WORDS else _loaded(text, text)
    for option in _options(tool.parameters, parameter):
        types = option.get("type")
        types = types if isinstance(types, list) else [types]
        listed = [option["const"]] if "const" in option else option.get("enum")
        if value is None and "null" in types:
            return None
        if text in listed if isinstance(listed, list) else "string" in types:
            return text
    return value


def _options(root: Mapping[str, Any], parameter: str) -> list[Mapping[str, Any]]:
    """Returns the schemas that a parameter's references and unions lead to, those of null first."""
    properties = root.get("properties")
    pending, found = [properties.get(parameter) if isinstance(properties, Mapping) else None], {}
    while pending:
        if isinstance(schema := pending.pop(), Mapping) and id(schema) not in found:
            found[id(schema)] = schema
            pending += _branches(schema, root)
    return sorted(found.values(), key=lambda option: option.get("type") != "null")


def _branches(schema: Mapping[str, Any], root: Mapping[str, Any]) -> Iterator[object]:
    for keyword in ("anyOf", "oneOf", "allOf"):
        if isinstance(branches := schema.get(keyword), list):
            yield from branches
    yield referenced(schema, root)


def referenced(schema: Mapping[str, Any], root: Mapping[str, Any]) -> Mapping[str, Any] | None:
    """Returns the part of the root that the schema's `$ref` points to, if it has one."""
    if not (isinstance(reference := schema.get("$ref"), str) and reference.startswith("#")):
        return None
    target: object = root
    for key in reference.split("/")[1:]:
        target = target.get(key) if isinstance(target, Mapping) else None
    return target if isinstance(target, Mapping) else None
