"""A prompt on the wire."""

import base64
import sys
from collections.abc import Mapping, Sequence
from io import BytesIO
from typing import Any

from ...pipeline import InvalidRequest
from ...pipeline.prompts.content import ImagePart
from ...pipeline.prompts.reader import Prompt
from .v1 import generation_pb2 as pb
from .values import converted, decode_json, each, encode_json

_TYPED = ("role", "content")


def encode_prompt(prompt: Prompt) -> pb.GenerateRequest:
    """A request with nothing else set."""
    return converted("prompt", _encode, prompt)


def decode_prompt(request: pb.GenerateRequest) -> Prompt:
    match request.WhichOneof("prompt"):
        case "text":
            return request.text
        case "token_ids":
            return request.token_ids.ids[:]
        case "messages":
            return converted("prompt", each(_decode_message), request.messages.messages)
    raise InvalidRequest("the request has no prompt; set text, token_ids or messages", "prompt")


def _encode(prompt: Any) -> pb.GenerateRequest:
    if isinstance(prompt, str):
        return pb.GenerateRequest(text=prompt)
    if hasattr(prompt, "tolist"):  # An array or a tensor of ids.
        prompt = prompt.tolist()
    if not isinstance(prompt, Sequence) or isinstance(prompt, bytes | bytearray):
        raise TypeError(f"it is a {type(prompt).__name__}; give text, token ids or a list of messages")
    if prompt and isinstance(prompt[0], Mapping):
        return pb.GenerateRequest(messages=pb.Messages(messages=each(_encode_message)(prompt)))
    return pb.GenerateRequest(token_ids=pb.TokenIds(ids=prompt))


def _encode_message(message: object) -> pb.Message:
    if not isinstance(message, Mapping):
        raise TypeError("there is no message with a role")
    typed = {key: message[key] for key in _TYPED if isinstance(message.get(key), str)}
    more = {key: value for key, value in message.items() if key not in typed}
    return pb.Message(**typed, more=encode_json(more, _data_url) if more else None)


def _decode_message(message: pb.Message) -> dict[str, Any]:
    typed = {field.name: value for field, value in message.ListFields()}
    more = decode_json(typed.pop("more", "{}"))
    if twice := typed.keys() & more.keys():
        raise ValueError(f"{min(twice)} is set, and is in `more` too")
    return typed | more


def _data_url(value: object) -> str | None:
    """Of a PIL image: the pixels that the engine would read, without loss."""
    pillow = sys.modules.get("PIL.Image")
    if not (pillow and isinstance(value, pillow.Image)):
        return None
    from ...pipeline.prompts.image_files import decode, own_copy

    part, file = ImagePart("an image", value, tiled=True), BytesIO()
    decode(part.name, own_copy(part)).save(file, "PNG", compress_level=1)
    return f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
