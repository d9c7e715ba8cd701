"""The request bodies of the OpenAPI page, made from the classes that check them."""

from typing import Any

from pydantic import BaseModel, create_model
from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue, models_json_schema

from ...pipeline import GenerationConfig
from ..openai.fields import ChatFields, CompletionFields, DetokenizeFields, GenerationFields, TokenizeFields
from ..openai.options import PYTHON_NAMES
from ..openai.vectors import WireSpan
from ..openai.wire import Json
from .catalogs import CatalogFields

# The options that JSON spells otherwise than their annotation does.
_WIRE_TYPES: dict[str, Any] = {
    "catalog": str | list[str | list[int]],
    "exclude_items": list[str | int],
    "input_embeddings": list[WireSpan],
    "logit_bias": dict[str, float],
    "stop": str | list[str],
}
_BODIES: dict[tuple[str, str], tuple[str, type[BaseModel], Json]] = {
    ("post", "/v1/chat/completions"): (
        "ChatRequest",
        ChatFields,
        {"messages": [{"role": "user", "content": "Why is the sky blue?"}], "max_tokens": 32},
    ),
    ("post", "/v1/completions"): ("CompletionRequest", CompletionFields, {"prompt": "Once upon a time"}),
    ("post", "/tokenize"): ("TokenizeRequest", TokenizeFields, {"prompt": "Once upon a time"}),
    ("post", "/detokenize"): ("DetokenizeRequest", DetokenizeFields, {"tokens": [72, 105]}),
    ("put", "/v1/catalogs/{name}"): ("CatalogRequest", CatalogFields, {"items": ["mug", "teapot"]}),
}


class Problem(BaseModel):
    message: str
    type: str
    param: str | None
    code: str | None


class Error(BaseModel):
    error: Problem


class _NullForAbsent(GenerateJsonSchema):
    """An optional field may be null. It shows no default, which depends on the checkpoint and the route."""

    def default_schema(self, schema: Any) -> JsonSchemaValue:
        return self.get_union_of_schemas([self.generate_inner(schema["schema"]), {"type": "null"}])


def add_bodies(spec: Json) -> Json:
    """The routes read their bodies themselves, to bound them and word their errors, so FastAPI knows none."""
    bodies = {route: _body(name, fields) for route, (name, fields, _) in _BODIES.items()}
    references, schemas = models_json_schema(
        [(body, "validation") for body in bodies.values()],
        ref_template="#/components/schemas/{model}",
        schema_generator=_NullForAbsent,
    )
    spec["components"]["schemas"] |= schemas["$defs"]
    for (method, path), body in bodies.items():
        if operation := spec["paths"].get(path, {}).get(method):
            content = {"schema": references[body, "validation"], "example": _BODIES[method, path][2]}
            operation["requestBody"] = {"required": True, "content": {"application/json": content}}
    return spec


def _body(name: str, fields: type[BaseModel]) -> type[BaseModel]:
    options: dict[str, Any] = {}
    if issubclass(fields, GenerationFields):
        for wire, option in PYTHON_NAMES.items():
            field = GenerationConfig.model_fields[option]
            options[wire] = (_WIRE_TYPES[wire], None) if wire in _WIRE_TYPES else (field.annotation, field)
    return create_model(name, __base__=fields, **options)
