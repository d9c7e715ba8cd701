"""Messages as OpenAI's clients send them, put in the form that chat templates are written for."""

import json
import re
import reprlib
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from ...stages.requests.errors import InvalidRequest
from .content import Message

_USUAL_ROLES = ("system", "developer", "user", "assistant", "tool")


def adapt_messages(
    messages: Sequence[Message], tools: Sequence[Mapping[str, Any]], template: str
) -> list[Message]:
    """Writes what the template has no place for into the messages' text, so that the model sees it."""
    template_words = set(re.findall(r"\w+", template))
    conversation = [_adapt_message(index, message, template_words) for index, message in enumerate(messages)]
    if tools and "tools" not in template_words:
        listed = [_json(tool.get("function", tool)) for tool in tools]
        conversation[0] = _append_lines(conversation[0], ["", "You can call these functions:", *listed])
    return conversation


def check_roles(messages: Sequence[Message], template: str, rendered: str) -> None:
    """Refuses a role that the template does not know, since many drop such a message in silence."""
    for index, message in enumerate(messages):
        role = message["role"]
        if not (role in _USUAL_ROLES or role in template or role in rendered):
            problem = f"prompt[{index}] has the role {reprlib.repr(role)}, which the chat template leaves out"
            raise InvalidRequest(f"{problem}. Use one of {', '.join(_USUAL_ROLES)}.", "prompt")


def _adapt_message(index: int, given: Message, template_words: set[str]) -> Message:
    if not isinstance(given, Mapping):
        raise InvalidRequest(f"prompt[{index}] is not a message with a role", "prompt")
    # Templates ask whether a key is there, not whether it is null.
    message = {key: value for key, value in given.items() if value is not None}
    if "function_call" in message:
        raise InvalidRequest(f"prompt[{index}] has a function_call. Use tool_calls.", "prompt")
    if message.get("role") == "developer" and "developer" not in template_words:
        message["role"] = "system"
    if message.get("role") == "assistant":
        message.setdefault("content", message.get("refusal", ""))
    if "reasoning" in message:
        message.setdefault("reasoning_content", message["reasoning"])
    calls = message.pop("tool_calls", [])
    if not isinstance(calls, list | tuple):
        raise InvalidRequest(f"prompt[{index}].tool_calls has to be a list", "prompt")
    calls = [_adapt_call(f"prompt[{index}].tool_calls[{at}]", call) for at, call in enumerate(calls)]
    if not calls:
        return message
    if "tool_calls" in template_words:
        return message | {"tool_calls": calls}
    return _append_lines(message, [_json(call["function"]) for call in calls])


def _adapt_call(place: str, call: object) -> dict[str, Any]:
    match call:
        case {"function": {"name": str() as name, **function}, **rest}:
            arguments = function.get("arguments") or {}
            # A call that was cut short comes back with arguments that are not JSON. They stay text.
            if isinstance(arguments, str):
                with suppress(ValueError, RecursionError):
                    arguments = json.loads(arguments)
            other_fields = {str(key): value for key, value in rest.items()}
            return other_fields | {"function": {"name": name, "arguments": arguments}}
    raise InvalidRequest(f"{place} is {reprlib.repr(call)}; a call has a function with a name", "prompt")


def _append_lines(message: Message, lines: list[str]) -> Message:
    match message.get("content"):
        case str() as text:
            return {**message, "content": "\n".join([text, *lines] if text else lines)}
        case [*parts]:
            return {**message, "content": [*parts, {"type": "text", "text": "\n".join(["", *lines])}]}
    return message  # Its content is refused later.


def _json(value: object) -> str:
    try:
        return json.dumps(value, ensure_ascii=False)
    except (TypeError, ValueError, RecursionError) as error:
        raise InvalidRequest(f"a tool or a tool call is not JSON: {error}", "prompt") from None
