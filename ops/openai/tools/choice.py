"""Checks `tools`, `tool_choice` and `parallel_tool_calls`, and says which calls a reply may make."""

import re
import reprlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ....pipeline import InvalidRequest

MAX_TOOLS = 512

_NAME = re.compile(r"[A-Za-z0-9_.:-]{1,128}")
_NO_PARAMETERS = {"type": "object", "properties": {}, "additionalProperties": False}


@dataclass(frozen=True, slots=True)
class Tool:
    parameters: Mapping[str, Any]  # This is a JSON schema.
    strict: bool


@dataclass(frozen=True, slots=True)
class ToolChoice:
    tools: Mapping[str, Tool]  # These may be called. The keys are their names.
    required: bool = False
    parallel: bool = True
    narrowed: bool = False  # If true, the prompt shows other tools too.

    @classmethod
    def of(cls, tools: list[Any] | None, choice: object, parallel: bool) -> "ToolChoice":
        known = _tools(tools or [])
        match choice:
            case "none":
                return cls({})
            case None | "auto":
                return cls(known, parallel=parallel)
            case "required" if known:
                return cls(known, required=True, parallel=parallel)
            case "required":
                raise InvalidRequest('tool_choice is "required", but there are no tools', "tool_choice")
            case {"type": "function"}:
                return cls(_chosen(known, [choice]), required=True, parallel=False)
            case {
                "type": "allowed_tools",
                "allowed_tools": {"mode": "auto" | "required" as mode, "tools": [_, *_] as allowed},
            }:
                return cls(_chosen(known, allowed), mode == "required", parallel, narrowed=True)
        message = 'tool_choice has to be "none", "auto", "required", a function or a list of allowed tools'
        raise InvalidRequest(message, "tool_choice")

    @property
    def needs_grammar(self) -> bool:
        strict = any(tool.strict for tool in self.tools.values())
        return bool(self.tools) and (self.required or self.narrowed or strict or not self.parallel)


def _tools(tools: list[Any]) -> dict[str, Tool]:
    if len(tools) > MAX_TOOLS:
        raise InvalidRequest(f"tools has to be a list of at most {MAX_TOOLS} tools", "tools")
    known: dict[str, Tool] = {}
    for index, tool in enumerate(tools):
        place, name = f"tools[{index}].function", _name(tool)
        if name is None or not _NAME.fullmatch(name):
            message = f"tools[{index}] has to be a function whose name is 1 to 128 letters, digits or _.:-"
            raise InvalidRequest(message, "tools")
        if name in known:
            raise InvalidRequest(f"{place}.name is {name!r}, like that of an earlier tool", "tools")
        parameters, strict = tool["function"].get("parameters"), tool["function"].get("strict")
        if not isinstance(parameters, Mapping | None) or (parameters or {}).get("type", "object") != "object":
            raise InvalidRequest(f"{place}.parameters has to be the JSON schema of an object", "tools")
        if not isinstance(strict, bool | None):
            raise InvalidRequest(f"{place}.strict has to be true or false", "tools")
        known[name] = Tool({"type": "object", **(parameters or _NO_PARAMETERS)}, bool(strict))
    return known


def _chosen(known: Mapping[str, Tool], references: Any) -> dict[str, Tool]:
    chosen = {}
    for name in map(_name, references):
        if name is None or name not in known:
            message = f"tool_choice names {reprlib.repr(name)}, which is not in tools"
            raise InvalidRequest(message, "tool_choice")
        chosen[name] = known[name]
    return chosen


def _name(tool: object) -> str | None:
    match tool:
        case {"type": "function", "function": {"name": str(name)}}:
            return name
    return None
