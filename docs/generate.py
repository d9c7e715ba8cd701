"""Writes the reference pages that come from the code: .venv/bin/python docs/generate.py"""

import ast
import dataclasses
import inspect
import re
import textwrap
from pathlib import Path

import typer

import headrace.ops.grpc
import headrace.pipeline
from headrace.ops.cli.app import app
from headrace.pipeline.settings import Settings

REFERENCE = Path(__file__).parent / "reference"
NOTICE = "<!-- docs/generate.py writes this page from the code. Do not edit it. -->"

# The page's order. A public name that is not here comes last, so none is left out.
SECTIONS = {
    "The engine": ["Engine", "Stream", "SyncEngine", "SyncStream"],
    "Requests": ["GenerationConfig", "GenerationOptions", "InputEmbedding", "LogitsProcessor"],
    "Results": ["Result", "Sequence", "Update", "ToolCall", "Usage", "Item"],
    "Reports": ["EngineInfo", "CatalogInfo", "Stats", "StageStats", "Histogram"],
    "Errors": ["HeadraceError", "LoadError", "InvalidRequest"],
}
# The options have a page of their own.
SEE_OPTIONS = "[Options](requests/options.md) explains each field."
OPTIONS = ("GenerationConfig", "GenerationOptions")
# Callers get these from a method, and never construct them.
HANDED_OUT = ("Engine", "Stream", "SyncEngine", "SyncStream", "RemoteStream")
STREAM_TYPES = {"Engine": "Stream", "Client": "RemoteStream"}

PYTHON_INTRODUCTION = """\
# Python API

Import these names from `headrace.pipeline`, and those of [the gRPC client](#the-grpc-client) from
`headrace.ops.grpc`. [In your application](../guide/application.md) teaches their use, and
[The engine](engine.md) has the rules behind them."""
SETTINGS_INTRODUCTION = """\
## Settings

These are the keywords of `Engine.open`. Each is a [flag](commands.md#engine-flags) too.
[The engine](engine.md#settings) says how the automatic values are chosen."""
COMMANDS_INTRODUCTION = """\
# Commands

`headrace COMMAND --help` prints the same flags. A flag goes over its variable. In a variable, the values
of a repeated flag are separated by spaces.

An error is printed on standard error, and the exit status is 1, or 2 for a malformed command line."""
ENGINE_FLAGS_INTRODUCTION = """\
## Engine flags

Every command that opens an engine has a flag for each [setting](python.md#settings)."""


def pages():
    return {REFERENCE / "python.md": page(python_blocks()), REFERENCE / "commands.md": page(command_blocks())}


def page(blocks):
    return "\n\n".join([NOTICE, *filter(None, blocks)]) + "\n"


def table(header, rows):
    """Leaves out the columns that are empty in every row."""
    columns = [column for column in zip(header, *rows, strict=True) if any(column[1:])]
    lines = [
        "| " + " | ".join(cell.replace("|", r"\|") for cell in row) + " |"
        for row in zip(*columns, strict=True)
    ]
    return "\n".join([lines[0], "|" + "---|" * len(columns), *lines[1:]]) if rows else ""


def code(value):
    return "" if value is None else f"`{value}`"


# The Python API


def python_blocks():
    yield PYTHON_INTRODUCTION
    classes = {name: getattr(headrace.pipeline, name) for name in headrace.pipeline.__all__}
    for title, names in SECTIONS.items():
        if title == "Errors":
            names = [*names, *(name for name, cls in classes.items() if issubclass(cls, Exception))]
        yield f"## {title}"
        for name in dict.fromkeys(names):
            yield from class_blocks(classes.pop(name))
        if title == "The engine":
            yield SETTINGS_INTRODUCTION
            yield table(["Setting", "Values", "Default", "Meaning"], list(setting_rows()))
    if classes:
        yield "## Other names"
        for cls in classes.values():
            yield from class_blocks(cls)
    yield "## The gRPC client"
    for name in headrace.ops.grpc.__all__:
        yield from class_blocks(getattr(headrace.ops.grpc, name))


def class_blocks(cls):
    name = cls.__name__
    yield f"### `{name}`"
    yield ast.get_docstring(parsed(cls)[0])
    if name in OPTIONS:
        yield SEE_OPTIONS
    elif issubclass(cls, Exception):
        yield f"It derives from {' and '.join(code(base.__name__) for base in cls.__bases__)}."
    else:
        members = [
            (node, lines)
            for base in reversed(cls.__mro__)
            if base.__module__.startswith("headrace.")
            for definition, lines in [parsed(base)]
            for node in definition.body
        ]
        attributes = {row[0]: row for node, lines in members if (row := attribute_row(node, lines))}
        yield table(["Attribute", "Type", "Meaning"], list(attributes.values()))
        methods = {node.name: node for node, _ in members if is_method(node)}
        if name in HANDED_OUT or dataclasses.is_dataclass(cls):
            methods.pop("__init__", None)
        # What makes an object comes before what it can do.
        for method in sorted(methods.values(), key=lambda each: "classmethod" not in decorators(each)):
            yield from method_blocks(name, method)


def parsed(cls):
    source = textwrap.dedent(inspect.getsource(cls))
    return ast.parse(source).body[0], source.splitlines()


def decorators(node):
    return [ast.unparse(each) for each in getattr(node, "decorator_list", ())]


def is_method(node):
    if not isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef) or "property" in decorators(node):
        return False
    return node.name == "__init__" or not node.name.startswith("_")


def attribute_row(node, lines):
    if isinstance(node, ast.AnnAssign):
        name, annotation, meaning = node.target.id, node.annotation, comment_of(node, lines)
    elif "property" in decorators(node):
        name, annotation, meaning = node.name, node.returns, ast.get_docstring(node) or ""
    else:
        return None
    if name.startswith("_"):
        return None
    return [code(name), code(unparsed(annotation)), " ".join(meaning.split())]


def comment_of(field, lines):
    """Returns the comment behind a field, or else the one on the lines above it."""
    behind = lines[field.end_lineno - 1].partition("  # ")[2]
    above = re.search(r"(?:^ *# .*\n)*\Z", "".join(f"{line}\n" for line in lines[: field.lineno - 1]), re.M)
    return behind or above[0].replace("# ", "")


def unparsed(annotation):
    is_quoted = isinstance(annotation, ast.Constant) and isinstance(annotation.value, str)
    return annotation.value if is_quoted else ast.unparse(annotation)


def method_blocks(owner, method):
    is_constructor = method.name == "__init__"
    name = owner if is_constructor else f"{owner}.{method.name}"
    arguments = method.args
    for argument in (*arguments.posonlyargs, *arguments.args, *arguments.kwonlyargs, arguments.kwarg):
        if argument:
            argument.annotation = None
    parameters = re.sub(r"^(self|cls)(, |$)", "", ast.unparse(arguments))
    returned = unparsed(method.returns)
    if "asynccontextmanager" in decorators(method):
        entered = re.search(r"\[\W?(\w+)", returned)[1]  # AsyncIterator["Engine"]
        entered = STREAM_TYPES[owner] if entered == "StreamT" else entered
        usage = f"async with {name}({parameters}) -> {entered}"
    else:
        usage = f"{name}({parameters})" if is_constructor else f"{name}({parameters}) -> {returned}"
        if isinstance(method, ast.AsyncFunctionDef):
            usage = f"await {usage}"
    yield f"#### `{name}()`" if is_constructor else f"#### `{name}`"
    yield f"```py\n{usage}\n```"
    yield ast.get_docstring(method)


def setting_rows():
    for name, schema in Settings.model_json_schema()["properties"].items():
        default = Settings.model_fields[name].default
        default = "" if default is None else code(repr(default))
        yield [code(name), values_of(schema.get("anyOf", [schema])[0]), default, schema["description"]]


def values_of(schema):
    if "enum" in schema or "const" in schema:
        return ", ".join(map(code, schema.get("enum") or [schema["const"]]))
    words = {"exclusiveMinimum": "above", "minimum": "from", "ge": "from", "maximum": "to", "le": "to"}
    bounds = [f"{word} {schema[key]:,}" for key, word in words.items() if key in schema]
    return " ".join([schema.get("format", schema["type"]), *bounds])


# The commands


def command_blocks():
    yield COMMANDS_INTRODUCTION
    header = ["Flag", "Default", "Variable", "Meaning"]
    group = typer.main.get_command(app)
    context = typer.Context(group)
    engine_rows = {}
    for name in group.list_commands(context):
        command = group.get_command(context, name)
        rows = {each.name: flag_row(each, context) for each in command.params}
        own_rows = [row for setting, row in rows.items() if setting not in Settings.model_fields]
        yield f"## `headrace {name}`"
        yield command.help
        yield table(header, own_rows)
        if len(own_rows) < len(rows):
            yield "It also takes the [engine flags](#engine-flags)."
            engine_rows = {setting: rows[setting] for setting in Settings.model_fields}
    yield ENGINE_FLAGS_INTRODUCTION
    yield table(header, list(engine_rows.values()))


def flag_row(parameter, context):
    default = parameter.default
    if isinstance(default, bool):
        default = "on" if default else "off"
    else:
        default = "required" if parameter.required else code(default)
    usage = parameter.get_help_record(context)[0].replace(" range>", ">").replace("<list[str]>", "<str>")
    return [code(usage), default, code(parameter.envvar), parameter.help or ""]


if __name__ == "__main__":
    for path, text in pages().items():
        path.write_text(text)
