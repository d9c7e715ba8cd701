"""Reads a whole call that a model wrote of its own accord, and that may therefore be anything."""

import json
import re
from collections.abc import Mapping
from typing import Any

from .choice import Tool

_FUNCTION = re.compile(r"<function=([^>]+)>(.*)</function>\s*", re.DOTALL)
_PARAMETER = re.compile(r"\s*<parameter=([^>]+)>\n?(.*?)\n?</parameter>", re.DOTALL)
_OTHER_KEYS = {"arguments", "parameters", "type"}
_PYTHON_WORDS = {"True": True, "False": False, "None": None}  # Qwen's template prints them so.


def parse_call(text: str, tools: Mapping[str, Tool]) -> tuple[str, str] | None:
    """Returns the tool's name and its arguments in strict JSON, or None if the text calls no such tool."""
    try:
        match _from_xml(text, tools) if text.startswith("<") else json.loads(text):
            case {"name": str(name), **rest} if name in tools and rest.keys() <= _OTHER_KEYS:
                arguments = rest.get("arguments", rest.get("parameters", {}))
                if isinstance(arguments, str):
                    arguments = json.loads(arguments)
                if isinstance(arguments, dict):
                    written = json.dumps(arguments, ensure_ascii=False, allow_nan=False)
                    return name, written.encode().decode()  # Refuses half a surrogate pair.
    except (ValueError, RecursionError):
        pass
    return None


def _from_xml(text: str, tools: Mapping[str, Tool]) -> dict[str, Any] | None:
    function = _FUNCTION.fullmatch(text)
    if not function or function[1] not in tools:
        return None
    name, body = function.groups()
    arguments, end = {}, 0
    while parameter := _PARAMETER.match(body, end):
        arguments[parameter[1]] = _typed(parameter[2], _types(tools[name], parameter[1]))
        end = parameter.end()
    return None if body[end:].strip() else {"name": name, "arguments": arguments}


def _typed(text: str, types: list[object]) -> object:
    """The XML form does not quote strings, so only the schema tells "1" from 1."""
    if "string" in types and not ("null" in types and text in ("null", "None")):
        return text
    try:
        return _PYTHON_WORDS[text] if text in _PYTHON_WORDS else json.loads(text)
    except ValueError:
        return text


def _types(tool: Tool, parameter: str) -> list[object]:
    properties = tool.parameters.get("properties")
    match properties.get(parameter) if isinstance(properties, Mapping) else None:
        case {"type": [*types]}:
            return types
        case {"type": only}:
            return [only]
        case {"anyOf": [*options]} | {"oneOf": [*options]}:
            return [option.get("type") for option in options if isinstance(option, Mapping)]
    return []
