"""The bodies on the OpenAPI page. Those of requests are made from the classes that check them."""

from typing import Any

from pydantic import BaseModel, create_model
from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue, models_json_schema

from ...pipeline import GenerationConfig
from ..openai.fields import ChatFields, CompletionFields, DetokenizeFields, GenerationFields, TokenizeFields
from ..openai.options import PYTHON_NAMES
from ..openai.vectors import WireSpan
from ..openai.wire import Json
from . import shapes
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
_JSON, _EVENTS = "application/json", "text/event-stream"
REPLIES: dict[tuple[str, str], dict[str, type[BaseModel]]] = {
    ("post", "/v1/chat/completions"): {_JSON: shapes.ChatCompletion, _EVENTS: shapes.ChatChunk},
    ("post", "/v1/completions"): {_JSON: shapes.Completion, _EVENTS: shapes.Completion},
    ("get", "/v1/models"): {_JSON: shapes.Listing[shapes.Model]},
    ("get", "/v1/models/{name}"): {_JSON: shapes.Model},
    ("post", "/tokenize"): {_JSON: shapes.Tokens},
    ("post", "/detokenize"): {_JSON: shapes.Text},
    ("get", "/v1/catalogs"): {_JSON: shapes.Listing[shapes.Catalog]},
    ("put", "/v1/catalogs/{name}"): {_JSON: shapes.Catalog},
    ("delete", "/v1/catalogs/{name}"): {_JSON: shapes.DeletedCatalog},
}
_STREAMED = "The reply or, with stream, events that each hold a chunk, and then [DONE] or an error"
_REFERENCE = "#/components/schemas/{model}"


class _NullForAbsent(GenerateJsonSchema):
    """An optional field may be null. It shows no default, which depends on the checkpoint and the route."""

    def default_schema(self, schema: Any) -> JsonSchemaValue:
        return self.get_union_of_schemas([self.generate_inner(schema["schema"]), {"type": "null"}])


def add_bodies(spec: Json) -> Json:
    """The routes read their bodies themselves, to bound them and word their errors, so FastAPI knows none."""
    bodies = {route: _body(name, fields) for route, (name, fields, _) in _BODIES.items()}
    references, schemas = models_json_schema(
        [(body, "validation") for body in bodies.values()],
        ref_template=_REFERENCE,
        schema_generator=_NullForAbsent,
    )
    spec["components"]["schemas"] |= schemas["$defs"]
    for (method, path), body in bodies.items():
        if operation := spec["paths"].get(path, {}).get(method):
            content = {"schema": references[body, "validation"], "example": _BODIES[method, path][2]}
            operation["requestBody"] = {"required": True, "content": {_JSON: content}}
    return spec


def add_replies(spec: Json) -> Json:
    references, schemas = models_json_schema(
        [(shape, "validation") for forms in REPLIES.values() for shape in forms.values()],
        ref_template=_REFERENCE,
    )
    spec["components"]["schemas"] = schemas["$defs"] | spec["components"]["schemas"]
    for (method, path), forms in REPLIES.items():
        if operation := spec["paths"].get(path, {}).get(method):
            operation["responses"]["200"] = {
                "description": _STREAMED if _EVENTS in forms else "The reply",
                "content": {
                    kind: {"schema": references[shape, "validation"]} for kind, shape in forms.items()
                },
            }
    return spec


def _body(name: str, fields: type[BaseModel]) -> type[BaseModel]:
    options: dict[str, Any] = {}
    if issubclass(fields, GenerationFields):
        for wire, option in PYTHON_NAMES.items():
            field = GenerationConfig.model_fields[option]
            options[wire] = (_WIRE_TYPES[wire], None) if wire in _WIRE_TYPES else (field.annotation, field)
    return create_model(name, __base__=fields, **options)
