"""`/v1/catalogs`."""

import secrets
from dataclasses import asdict
from typing import Any

from fastapi import APIRouter, HTTPException, Request
from pydantic import SkipValidation

from ...pipeline import CatalogInfo, Engine, InvalidRequest
from ..openai.fields import Fields
from .body import read_json


class CatalogFields(Fields):
    items: SkipValidation[list[str | list[int]]]
    ids: SkipValidation[list[str | int] | None] = None


def catalog_routes(engine: Engine, admin_key: str | None) -> APIRouter:
    """Without a key, the routes that change a catalog do not exist."""
    router = APIRouter(prefix="/v1/catalogs")

    @router.get("")
    async def catalogs() -> dict[str, Any]:
        return {"object": "list", "data": [_describe(info) for info in engine.catalogs()]}

    if not admin_key:
        return router

    @router.put("/{name:path}")
    async def put(name: str, request: Request) -> dict[str, Any]:
        _check_key(request, admin_key)
        fields = CatalogFields.read(await read_json(request))
        # The engine would take a string for the path of a file on this server.
        if not isinstance(fields.items, list):
            raise InvalidRequest("items has to be a list of strings or of token-id lists", "items")
        if not isinstance(fields.ids, list | None):
            raise InvalidRequest("ids has to be a list, with a string or an integer for each item", "ids")
        return _describe(await engine.set_catalog(name, fields.items, ids=fields.ids))

    @router.delete("/{name:path}")
    async def delete(name: str, request: Request) -> dict[str, Any]:
        _check_key(request, admin_key)
        if all(info.name != name for info in engine.catalogs()):
            raise HTTPException(404, f"there is no catalog {name[:100]!r}")
        engine.remove_catalog(name)
        return {"object": "catalog", "name": name, "deleted": True}

    return router


def _describe(info: CatalogInfo) -> dict[str, Any]:
    return {"object": "catalog"} | asdict(info)


def _check_key(request: Request, key: str) -> None:
    scheme, _, given = request.headers.get("authorization", "").partition(" ")
    if scheme.lower() != "bearer" or not secrets.compare_digest(given.strip().encode(), key.encode()):
        message = "this route needs the header 'Authorization: Bearer KEY', with the server's --admin-key"
        raise HTTPException(401, message, {"WWW-Authenticate": "Bearer"})
