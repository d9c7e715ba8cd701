"""The routes."""

import time
from collections.abc import Sequence
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException

from ...pipeline import Engine, HeadraceError
from .body import read_json
from .catalogs import catalog_routes
from .completions import Completion
from .errors import error_response
from .tokenize import tokenized


def create_app(
    engine: Engine, *, served_model_names: Sequence[str] = (), admin_key: str | None = None
) -> FastAPI:
    app = FastAPI(title="Headrace", openapi_url=None)
    app.add_exception_handler(HeadraceError, error_response)
    app.add_exception_handler(HTTPException, error_response)
    created = int(time.time())
    name = served_model_names[0] if served_model_names else engine.info.model

    @app.get("/health")
    async def health() -> dict[str, str]:
        engine.stats()  # Raises once the engine has stopped.
        return {"status": "ok"}

    @app.get("/v1/models")
    async def models() -> dict[str, Any]:
        model = {"id": name, "object": "model", "created": created, "owned_by": "headrace"}
        return {"object": "list", "data": [model | {"max_model_len": engine.info.max_model_len}]}

    @app.post("/tokenize")
    async def tokenize(request: Request) -> Response:
        return JSONResponse(await tokenized(engine, await read_json(request)))

    @app.post("/v1/completions")
    async def completions(request: Request) -> Response:
        return Completion(engine, await read_json(request))

    app.include_router(catalog_routes(engine, admin_key))
    return app
