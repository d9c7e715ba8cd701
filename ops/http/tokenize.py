"""`/tokenize`."""

from typing import Any

from fastapi import HTTPException
from pydantic import StrictBool

from ...pipeline import Engine, InvalidRequest
from ...stages.validated import Validated


class Fields(Validated):
    model: str | None = None
    prompt: str | None = None
    messages: list[dict[str, Any]] | None = None
    add_special_tokens: StrictBool | None = None
    continue_final_message: StrictBool | None = None

    @classmethod
    def refusal(cls, message: str, field: str | None) -> Exception:
        return InvalidRequest(message, field)


async def tokenized(engine: Engine, body: dict[str, Any]) -> dict[str, Any]:
    fields = Fields(**body)
    if fields.model not in (None, engine.info.model):
        raise HTTPException(404, f"this server's model is {engine.info.model!r}")
    prompts = [prompt for prompt in (fields.prompt, fields.messages) if prompt is not None]
    if len(prompts) != 1:
        raise InvalidRequest("give either prompt or messages")
    tokens = await engine.tokenize(
        prompts[0],
        add_special_tokens=fields.add_special_tokens,
        continue_final_message=fields.continue_final_message,
    )
    return {"tokens": tokens, "count": len(tokens), "max_model_len": engine.info.max_model_len}
