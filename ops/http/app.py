"""Builds the application that has the API's routes."""

from collections.abc import Sequence
from importlib.metadata import version

from fastapi import Request, Response
from starlette.exceptions import HTTPException

from ...pipeline import Engine, HeadraceError
from ..openai import tokenizing
from ..openai.chat import ChatHandler
from ..openai.completions import CompletionHandler
from ..openai.models import ServedModel
from ..openai.protocol.replies import (
    ChatChunk,
    ChatCompletion,
    Completion,
    Error,
    Listing,
    Model,
    Text,
    Tokens,
)
from ..openai.protocol.requests import ChatRequest, CompletionRequest, DetokenizeRequest, TokenizeRequest
from .body import read_json
from .catalogs import add_catalog_routes
from .errors import handle_error
from .openapi import DocumentedApp
from .response import GenerationResponse

_CHAT = {"messages": [{"role": "user", "content": "Why is the sky blue?"}], "max_tokens": 32}
_PROMPT = {"prompt": "Once upon a time"}


def create_app(
    engine: Engine, *, served_model_names: Sequence[str] = (), admin_key: str | None = None
) -> DocumentedApp:
    """Returns an ASGI application that needs no lifespan. It has to run on the engine's event loop."""
    served = ServedModel(engine, served_model_names)
    app = DocumentedApp(
        title="Headrace",
        version=version("headrace"),
        redoc_url=None,
        responses={"default": {"model": Error, "description": "An error"}},
        exception_handlers=dict.fromkeys((HeadraceError, HTTPException, Exception), handle_error),
    )

    @app.operation(
        "post", "/v1/chat/completions", ChatCompletion, chunk=ChatChunk, body=ChatRequest, example=_CHAT
    )
    async def chat(request: Request) -> Response:
        return GenerationResponse(ChatHandler(served, await read_json(request)))

    @app.operation(
        "post", "/v1/completions", Completion, chunk=Completion, body=CompletionRequest, example=_PROMPT
    )
    async def completions(request: Request) -> Response:
        return GenerationResponse(CompletionHandler(served, await read_json(request)))

    @app.operation("get", "/v1/models", Listing[Model])
    async def models() -> Listing[Model]:
        return served.cards()

    @app.operation("get", "/v1/models/{name:path}", Model)
    async def model(name: str) -> Model:
        return served.card(name)

    @app.operation("post", "/tokenize", Tokens, body=TokenizeRequest, example=_PROMPT)
    async def tokenize(request: Request) -> Tokens:
        return await tokenizing.tokenize(served, await read_json(request))

    @app.operation("post", "/detokenize", Text, body=DetokenizeRequest, example={"tokens": [72, 105]})
    async def detokenize(request: Request) -> Text:
        return await tokenizing.detokenize(served, await read_json(request))

    add_catalog_routes(app, engine, admin_key)
    return app
