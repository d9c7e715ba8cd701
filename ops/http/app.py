"""The routes."""

from collections.abc import Sequence
from importlib.metadata import version

from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException

from ...pipeline import Engine, HeadraceError
from ..openai.chat import Chat
from ..openai.completions import Completion
from ..openai.models import Served
from ..openai.tokenize import detokenized, tokenized
from ..openai.wire import Json
from .body import read_json
from .catalogs import catalog_routes
from .errors import error_response
from .openapi import add_bodies, add_replies
from .reply import Reply
from .shapes import Error


class _Described(FastAPI):
    def openapi(self) -> Json:
        return self.openapi_schema or add_replies(add_bodies(super().openapi()))


def create_app(
    engine: Engine, *, served_model_names: Sequence[str] = (), admin_key: str | None = None
) -> FastAPI:
    """An ASGI application that needs no lifespan. It has to run on the engine's event loop."""
    served = Served(engine, served_model_names)
    app = _Described(
        title="Headrace",
        version=version("headrace"),
        redoc_url=None,
        responses={"default": {"model": Error, "description": "An error"}},
        exception_handlers=dict.fromkeys((HeadraceError, HTTPException, Exception), error_response),
    )

    @app.post("/v1/chat/completions")
    async def chat(request: Request) -> Response:
        return Reply(Chat(served, await read_json(request)))

    @app.post("/v1/completions")
    async def completions(request: Request) -> Response:
        return Reply(Completion(served, await read_json(request)))

    @app.get("/v1/models")
    async def models() -> Json:
        return served.cards()

    @app.get("/v1/models/{name:path}")
    async def model(name: str) -> Json:
        return served.card(name)

    @app.post("/tokenize")
    async def tokenize(request: Request) -> Json:
        return await tokenized(served, await read_json(request))

    @app.post("/detokenize")
    async def detokenize(request: Request) -> Json:
        return await detokenized(served, await read_json(request))

    app.include_router(catalog_routes(engine, admin_key))
    return app
