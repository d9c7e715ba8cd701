"""Answers `/tokenize` and `/detokenize`."""

from ...pipeline import InvalidRequest
from ..server.wire import Json
from .models import ServedModel
from .protocol.errors import renaming
from .protocol.replies import Text, Tokens
from .protocol.requests import DetokenizeRequest, TokenizeRequest


async def tokenize(served: ServedModel, body: Json) -> Tokens:
    request = TokenizeRequest.read(body)
    served.name(request.model)
    prompts = [prompt for prompt in (request.prompt, request.messages) if prompt is not None]
    if len(prompts) != 1:
        raise InvalidRequest("give either prompt or messages")
    with renaming("prompt", "messages" if request.messages else "prompt"):
        tokens = await served.engine.tokenize(
            prompts[0],
            add_special_tokens=request.add_special_tokens,
            continue_final_message=request.continue_final_message,
            chat_template_kwargs=request.chat_template_kwargs,
            tools=request.tools,
        )
    return {"tokens": tokens, "count": len(tokens), "max_model_len": served.engine.info.max_model_len}


async def detokenize(served: ServedModel, body: Json) -> Text:
    request = DetokenizeRequest.read(body)
    served.name(request.model)
    with renaming("token_ids", "tokens"):
        text = await served.engine.detokenize(request.tokens, skip_special_tokens=request.skip_special_tokens)
    return {"prompt": text}
