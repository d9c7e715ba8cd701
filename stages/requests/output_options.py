"""The options that give an output a format: their shapes and their limits."""

import json
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

from pydantic import BaseModel, PydanticUserError
from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue

from .errors import InvalidRequest

MAX_GRAMMAR_CHARACTERS = 2**18

_SCHEMA_FIELDS = {"schema", "name", "description", "strict"}


class OutputFormat(NamedTuple):
    """What a grammar is compiled from, and cached under."""

    field: str
    kind: Literal["json", "regex", "choice", "grammar"]
    text: str  # A schema and a list of choices are in JSON.


def output_format(
    response_format: Mapping[str, Any] | None, structured_outputs: Mapping[str, Any] | None
) -> OutputFormat | None:
    """Reads the two options, in a time that is in proportion to the schema."""
    if not has_format(response_format, structured_outputs):
        return None
    if structured_outputs is not None:
        return _structured(_given(structured_outputs, "structured_outputs"))
    return _response(_given(response_format, "response_format"))


def has_format(response_format: object, structured_outputs: object) -> bool:
    if response_format is None or _given(response_format, "response_format") == {"type": "text"}:
        return structured_outputs is not None
    if structured_outputs is not None:
        raise InvalidRequest("give response_format or structured_outputs, not both", "structured_outputs")
    return True


def format_of_model(model: type[BaseModel]) -> dict[str, Any]:
    """Returns the `response_format` whose outputs the model validates."""
    try:
        schema = model.model_json_schema(schema_generator=_OutputSchema)
    except PydanticUserError as error:
        raise InvalidRequest(
            f"response_format has no JSON schema: {error.message}", "response_format"
        ) from None
    return {"type": "json_schema", "json_schema": {"name": model.__name__, "schema": schema}}


class _OutputSchema(GenerateJsonSchema):
    def model_schema(self, schema: Any) -> JsonSchemaValue:
        """Keys that pydantic would ignore are not worth their tokens."""
        described = super().model_schema(schema)
        return {"additionalProperties": False} | described if "properties" in described else described

    def set_schema(self, schema: Any) -> JsonSchemaValue:
        """No grammar can keep items unique, and pydantic drops those that repeat."""
        return self.list_schema(schema)

    frozenset_schema = set_schema


def _response(given: dict[str, Any]) -> OutputFormat:
    field = "response_format"
    match given:
        case {"type": "json_object", **rest} if rest.keys() <= {"schema"}:
            schema = rest.get("schema", {})
            return _schema(field, {"type": "object"} if schema == {} else schema)
        case {"type": "json_schema", "json_schema": Mapping() as inner, **rest} if not rest:
            if not _given(inner, field).keys() <= _SCHEMA_FIELDS:
                message = f"{field}.json_schema takes only schema, name, description and strict"
                raise InvalidRequest(message, field)
            return _schema(field, inner.get("schema"))
    shapes = '{"type": "text"}, {"type": "json_object"} or {"type": "json_schema", "json_schema": {…}}'
    raise InvalidRequest(f"{field} has to be {shapes}", field)


def _structured(given: dict[str, Any]) -> OutputFormat:
    field = "structured_outputs"
    match list(given.items()):
        case [("json", schema)]:
            return _schema(field, schema)
        case [("json_object", True)]:
            return _schema(field, {"type": "object"})
        case [("regex" | "grammar" as kind, str(text))] if text:
            return _limited(OutputFormat(field, "regex" if kind == "regex" else "grammar", text))
        case [("grammar", OutputFormat() as derived)]:  # Its refusals name the field that it came from.
            return _limited(derived)
        case [("choice", [*choices])] if choices and all(isinstance(each, str) and each for each in choices):
            return _limited(OutputFormat(field, "choice", json.dumps(choices, ensure_ascii=False)))
    shapes = "json (a schema), regex (a string), choice (a list of strings) or grammar (a string)"
    raise InvalidRequest(f"{field} takes exactly one of {shapes}, and it may not be empty", field)


def _schema(field: str, schema: object) -> OutputFormat:
    try:
        if isinstance(schema, str):
            schema = json.loads(_limited(OutputFormat(field, "json", schema)).text)
        text = json.dumps(schema, ensure_ascii=False, allow_nan=False)
    except InvalidRequest:
        raise
    except (TypeError, ValueError, RecursionError) as error:
        raise InvalidRequest(f"the schema of {field} is not JSON: {error}", field) from None
    if not (schema and isinstance(schema, dict)):
        remedy = 'For any object, give {"type": "object"}.'
        message = f"the schema of {field} is empty or not an object. {remedy}"
        raise InvalidRequest(message, field)
    return _limited(OutputFormat(field, "json", text))


def _limited(output: OutputFormat) -> OutputFormat:
    if (size := len(output.text)) > MAX_GRAMMAR_CHARACTERS:
        message = f"{output.field} has {size:,} characters; the limit is {MAX_GRAMMAR_CHARACTERS:,}"
        raise InvalidRequest(message, output.field)
    return output


def _given(option: object, field: str) -> dict[str, Any]:
    if not isinstance(option, Mapping):
        raise InvalidRequest(f"{field} has to be an object", field)
    return {name: value for name, value in option.items() if value is not None}
