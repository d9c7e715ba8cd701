"""`/tokenize` and `/detokenize`."""

from ...pipeline import InvalidRequest
from .errors import renaming
from .fields import DetokenizeFields, TokenizeFields
from .models import Served
from .wire import Json


async def tokenized(served: Served, body: Json) -> Json:
    fields = TokenizeFields.read(body)
    served.name(fields.model)
    prompts = [prompt for prompt in (fields.prompt, fields.messages) if prompt is not None]
    if len(prompts) != 1:
        raise InvalidRequest("give either prompt or messages")
    with renaming("prompt", "messages" if fields.messages else "prompt"):
        tokens = await served.engine.tokenize(
            prompts[0],
            add_special_tokens=fields.add_special_tokens,
            continue_final_message=fields.continue_final_message,
            chat_template_kwargs=fields.chat_template_kwargs,
            tools=fields.tools,
        )
    return {"tokens": tokens, "count": len(tokens), "max_model_len": served.engine.info.max_model_len}


async def detokenized(served: Served, body: Json) -> Json:
    fields = DetokenizeFields.read(body)
    served.name(fields.model)
    with renaming("token_ids", "tokens"):
        text = await served.engine.detokenize(fields.tokens, skip_special_tokens=fields.skip_special_tokens)
    return {"prompt": text}
