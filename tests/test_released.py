"""Everything that has been released still works.

Each line of `released.txt` is one fact about a released interface, such as a parameter's default or a
reply's field. The functions below read the same kinds of fact from this build, and none may be missing.
Additions pass. At a release, this adds the new facts to the file, and never removes one:

    .venv/bin/python tests/test_released.py
"""

import ast
import dataclasses
import functools
import importlib
import inspect
import json
import re
import subprocess
import sys
import tempfile
import typing
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path

import grpc
import httpx
import pytest
from google.protobuf.descriptor_pb2 import FieldDescriptorProto, FileDescriptorProto
from prometheus_client.parser import text_string_to_metric_families

import headrace.ops.grpc
import headrace.pipeline
from headrace.pipeline import GenerationConfig, GenerationOptions, LoadError
from headrace.pipeline.settings import Settings
from support.checkpoints import random_model, save
from support.commands import HEADRACE, PATIENCE, launched

RELEASED = Path(__file__).with_name("released.txt")
OPS, PIPELINE = (Path(package.__file__).parent for package in (headrace.ops, headrace.pipeline))


# Python

# Callers get these from the engine or the client, and never construct them.
HANDED_OUT = ("Engine", "Stream", "SyncEngine", "SyncStream", "RemoteStream")
PROTOCOL_METHODS = ("__aiter__", "__anext__")


def python_facts():
    for module in (headrace.pipeline, headrace.ops.grpc):
        for name in module.__all__:
            yield from class_facts(f"{module.__name__}.{name}", getattr(module, name))


def class_facts(name, cls):
    yield name
    own_classes = [base for base in cls.__mro__ if base.__module__.startswith("headrace.")]
    if issubclass(cls, Exception):
        public_bases = (base for base in cls.__mro__[1:] if base.__name__ not in ("BaseException", "object"))
        yield from (f"{name} derives from {base.__name__}" for base in public_bases)
    if cls is GenerationOptions:
        return  # Its keys are the keywords of `generate`.
    for member in {member for base in own_classes for member in members_of(base)}:
        if member in PROTOCOL_METHODS or not member.startswith(("_", "model_")):
            yield f"{name}.{member}"
            if inspect.isroutine(method := getattr(cls, member, None)):
                yield from function_facts(f"{name}.{member}", method)
    if dataclasses.is_dataclass(cls):
        yield from parameter_facts(name, inspect.signature(cls).parameters.values())
    elif "__init__" in vars(cls) and cls.__name__ not in HANDED_OUT and not cls.__dict__.get("_is_protocol"):
        yield from function_facts(name, cls.__init__)


def members_of(cls):
    """Returns the names that the class defines, annotates, or assigns to `self`."""
    source = ast.parse(inspect.getsource(cls))
    assigned = (
        node.attr
        for node in ast.walk(source)
        if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)
        if ast.unparse(node.value) == "self"
    )
    return {*vars(cls), *inspect.get_annotations(cls), *assigned}


def function_facts(name, function):
    if inspect.iscoroutinefunction(function):
        yield f"{name} is awaited"
    elif inspect.isasyncgenfunction(inspect.unwrap(function)):
        yield f"{name} is an async context manager"
    else:
        yield f"{name} is called plainly"
    parameters = [each for each in inspect.signature(function).parameters.values() if each.name != "self"]
    required = (each for each in parameters if each.default is each.empty and each.kind != each.VAR_KEYWORD)
    yield f"{name} requires ({', '.join(each.name for each in required)})"
    yield from parameter_facts(name, parameters)


def parameter_facts(name, parameters):
    for position, parameter in enumerate(parameters):
        if parameter.kind == parameter.VAR_KEYWORD:
            (keywords,) = typing.get_args(parameter.annotation)  # Unpack[a TypedDict]
            yield from (f"{name}({key}) is keyword-only" for key in keywords.__annotations__)
            continue
        place = "" if parameter.kind == parameter.KEYWORD_ONLY else f", at {position}"
        yield f"{name}({parameter.name}) is {parameter.kind.description}{place}"
        if parameter.default is not parameter.empty:
            yield f"{name}({parameter.name}) defaults to {parameter.default!r}"


def field_facts(model):
    for name, field in model.model_fields.items():
        yield f"{name} defaults to {field.get_default(call_default_factory=True)!r}"
        yield from (f"{name} takes {choice!r}" for choice in choices_in(field.annotation))


def choices_in(annotation):
    if typing.get_origin(annotation) is typing.Literal:
        return typing.get_args(annotation)
    return [choice for part in typing.get_args(annotation) for choice in choices_in(part)]


# Commands

# Runs the installed script with --help, which here prints what the parser knows, as a line of JSON.
DESCRIBE_COMMANDS = """
import contextlib, json, runpy, sys
from typer.core import TyperCommand, TyperGroup

def ask_for_help(*command):
    sys.argv = [script, *command, "--help"]
    with contextlib.suppress(SystemExit):
        runpy.run_path(script, run_name="__main__")

def describe(command, context, formatter):
    for each in command.params:
        facts = {key: getattr(each, key, None) for key in ("default", "envvar", "multiple", "required")}
        facts |= {"command": context.info_name, "names": [*each.opts, *each.secondary_opts]}
        print(json.dumps(facts | {"usage": each.get_help_record(context)[0]}, default=str))

script, commands = sys.argv[1], []
TyperGroup.format_help = lambda group, context, formatter: commands.extend(group.list_commands(context))
TyperCommand.format_help = describe
ask_for_help()
for command in commands:
    ask_for_help(command)
"""


@functools.cache
def command_parameters():
    program = [sys.executable, "-c", DESCRIBE_COMMANDS, HEADRACE]
    output = subprocess.run(program, stdout=subprocess.PIPE, timeout=PATIENCE, check=True).stdout
    return [json.loads(line) for line in output.splitlines() if line]


def command_facts():
    arguments_so_far = {}
    for parameter in command_parameters():
        command, (first, *others) = parameter["command"], parameter["names"]
        if not first.startswith("-"):  # An argument is known by its place.
            arguments_so_far[command] = arguments_so_far.get(command, 0) + 1
            first = f"argument {arguments_so_far[command]}"
        name = f"{command} {first}"
        yield f"{name} is required" if parameter["required"] else f"{name} defaults to {parameter['default']}"
        yield from (f"{name} goes with {other}" for other in others)
        for values in re.findall("<(.*?)(?: range)?>", parameter["usage"]):  # <int range> or <json|text>
            yield from (f"{name} takes {value}" for value in values.split("|"))
        if parameter["envvar"]:
            yield f"{name} reads {parameter['envvar']}"
        if parameter["multiple"]:
            yield f"{name} may be repeated"


# Ray


def ray_facts():
    """Builds the application, which starts no Ray."""
    from headrace.ops.ray.app import build

    yield from function_facts("headrace.ops.ray.app:build", build)
    yield from (f"deployment {name}" for name in deployments_of(build({"model": "any", "device": "cpu"})))
    flags = (each["names"][0] for each in command_parameters() if each["command"] == "serve")
    for name in (flag.removeprefix("--").replace("-", "_") for flag in flags):
        with pytest.raises(LoadError) as refusal:
            build({"model": "any", name: object()})
        if str(refusal.value).startswith(f"{name} is <object"):  # The value is refused, and not the name.
            yield f"argument {name}"


def deployments_of(application):
    deployment = application._bound_deployment
    yield deployment.name
    for argument in (*deployment.init_args, *deployment.init_kwargs.values()):
        if isinstance(argument, type(application)):
            yield from deployments_of(argument)


# Protocol buffers


def proto_facts():
    """Covers the hand-over's protocol too, which servers of different releases speak to each other."""
    public = importlib.import_module("headrace.ops.grpc.v1.generation_pb2")
    yield from (f"{public.__name__}.{name}" for name in public.DESCRIPTOR.message_types_by_name)
    yield from (f"file headrace/ops/grpc/v1/{path.name}" for path in OPS.glob("grpc/v1/*.proto"))
    for path in OPS.rglob("*_pb2.py"):
        stubs = importlib.import_module(".".join(["headrace.ops", *path.relative_to(OPS).parts])[:-3])
        file = FileDescriptorProto.FromString(stubs.DESCRIPTOR.serialized_pb)
        yield from message_facts(file.package, file.message_type, file.enum_type)
        for service in file.service:
            for method in service.method:
                request = f"stream {method.input_type}" if method.client_streaming else method.input_type
                response = f"stream {method.output_type}" if method.server_streaming else method.output_type
                yield f"/{file.package}.{service.name}/{method.name} takes {request}, gives {response}"


def message_facts(scope, messages, enums):
    for enum in enums:
        yield from (f"{scope}.{enum.name}.{value.name} = {value.number}" for value in enum.value)
    for message in messages:
        name = f"{scope}.{message.name}"
        yield name
        yield from message_facts(name, message.nested_type, message.enum_type)
        for field in message.field:
            kind = field.type_name or FieldDescriptorProto.Type.Name(field.type).removeprefix("TYPE_").lower()
            if field.label == field.LABEL_REPEATED:
                kind = f"repeated {kind}"
            elif field.proto3_optional:
                kind = f"optional {kind}"
            elif field.HasField("oneof_index"):
                kind = f"{kind}, in oneof {message.oneof_decl[field.oneof_index].name}"
            yield f"{name}.{field.name} = {field.number}: {kind}"


# Routes, metrics and events, from running servers

CHAT = {"messages": [{"role": "user", "content": "Hi"}], "logprobs": True, "top_logprobs": 1}
COMPLETION = {"prompt": "Hello", "logprobs": 1}
EXTRAS = {"max_tokens": 4, "temperature": 0, "return_token_ids": True, "prompt_logprobs": True}
STREAMED = {"stream": True, "stream_options": {"include_usage": True}}
TOOL = {"type": "function", "function": {"name": "f", "parameters": {"type": "object", "properties": {}}}}
CALL = {"tools": [TOOL], "tool_choice": {"type": "function", "function": {"name": "f"}}, "max_tokens": 64}
REQUESTS = [
    *(("GET", route, None) for route in ("/health", "/ready", "/metrics", "/docs", "/openapi.json")),
    ("GET", "/v1/models", None),
    ("GET", "/v1/models/tiny", None),
    ("POST", "/tokenize", {"prompt": "Hello"}),
    ("POST", "/detokenize", {"tokens": [72]}),
    ("PUT", "/v1/catalogs/put", {"items": ["mug"], "ids": [7]}),
    ("GET", "/v1/catalogs", None),
    ("DELETE", "/v1/catalogs/put", None),
    ("POST", "/v1/chat/completions", CHAT | EXTRAS),
    ("POST", "/v1/chat/completions", CHAT | EXTRAS | STREAMED),
    ("POST", "/v1/chat/completions", CHAT | CALL | {"temperature": 0}),
    ("POST", "/v1/completions", COMPLETION | EXTRAS | {"return_hidden_states": True}),
    ("POST", "/v1/completions", COMPLETION | EXTRAS | STREAMED),
    ("POST", "/v1/completions", {"prompt": "Hello", "catalog": "shop", "use_beam_search": True, "n": 2}),
    ("POST", "/v1/completions", {"prompt": "Hello", "temperature": -1}),
    ("POST", "/v1/completions", {"prompt": "Hello", "model": "another"}),
    ("POST", "/v1/completions", {"prompt": "Hello", "timeout": 1e-9}),
]
ENDLESS = {"prompt": "Hello", "ignore_eos": True, "stream": True, "max_tokens": 90_000}
# These take a Ray, a fault or another process. The tests of those emit them, and here the source is read.
COSTLY_EVENTS = (
    "engine.failed",
    "ray.connected",
    "ray.output",
    "replica.ready",
    "server.failed",
    "server.unhealthy",
)


@functools.cache
def service_facts():
    """Takes a prefill server and its peer through their lives, and returns the facts by area."""
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        (catalog := folder / "shop.txt").write_text("mug\nteapot\n")
        prefill, decode = stack.enter_context(split_servers(folder, catalog))
        options = {"headers": {"authorization": "Bearer admin"}, "timeout": PATIENCE, "trust_env": False}
        client = stack.enter_context(httpx.Client(base_url=prefill.url, **options))

        routes = set(openapi_facts(client.get("/openapi.json").json()))
        for method, route, body in REQUESTS:
            routes.update(reply_facts(f"{method} {route}", client.request(method, route, json=body)))
        metrics = set(metric_facts(client.get("/metrics").text))

        catalog.write_text("a\ttable\n")
        prefill.wait_for("catalog.refused")
        with client.stream("POST", "/v1/completions", json=ENDLESS):
            prefill.wait_for("engine.stats")
        prefill.wait_for("request.aborted")
        with client.stream("POST", "/v1/completions", json=ENDLESS, headers={"x-request-id": "endless"}):
            prefill.wait_for("request.handed_over", request_id="endless")
            closings = len(prefill.events("peer.closed"))
            decode.process.terminate()
            prefill.wait_for("peer.closed", after=closings)
            decode.process.kill()
            prefill.wait_for("peer.lost")
            prefill.wait_for("request.failover")
        prefill.process.terminate()
        assert prefill.wait() == 0
        events = {fact for event in prefill.events() for fact in event_facts(event)}
    return {"http": routes, "metric": metrics, "event": events | set(costly_event_facts())}


@contextmanager
def split_servers(folder, catalog):
    """Starts a prefill server with two peers: a decode server on other kernels, and one that is none."""
    model = save(random_model(max_position_embeddings=100_000), folder / "model")
    shared = [model, "--port", 0, "--grpc-port", 0, "--threads", 1, "--kv-cache-tokens", 100_000]
    shared += ["--device", "cpu"]
    stranger = grpc.server(ThreadPoolExecutor(1))
    stranger_port = stranger.add_insecure_port("127.0.0.1:0")
    stranger.start()
    with ExitStack() as stack:
        stack.callback(stranger.stop, None)
        decode = stack.enter_context(launched(*shared, "--role", "decode", "--kernels", "reference"))
        flags = ["--role", "prefill", "--served-model-name", "tiny", "--admin-key", "admin"]
        flags += ["--decode-peer", decode.wait_for("grpc.listening")["address"]]
        flags += ["--decode-peer", f"127.0.0.1:{stranger_port}", "--peer-timeout", PATIENCE]
        flags += ["--catalog", f"shop={catalog}", "--watch-catalogs"]
        flags += ["--log-level", "debug", "--log-content", "--stats-seconds", 0.1]
        prefill = stack.enter_context(launched(*shared, *flags))
        for event in ("server.ready", "peer.differs", "peer.refused"):
            prefill.wait_for(event)
        yield prefill, decode


def openapi_facts(spec):
    def schema_facts(path, schema):
        if "$ref" in schema:
            schema = spec["components"]["schemas"][schema["$ref"].rpartition("/")[2]]
        for alternative in (*schema.get("anyOf", ()), *schema.get("oneOf", ())):
            yield from schema_facts(path, alternative)
        for name, field in schema.get("properties", {}).items():
            yield from schema_facts(f"{path}.{name}", field)
        if "items" in schema:
            yield from schema_facts(f"{path}[]", schema["items"])
        if "enum" in schema or "const" in schema:
            yield from (f"{path}: {json.dumps(value)}" for value in schema.get("enum") or [schema["const"]])
        elif "$ref" not in schema and "anyOf" not in schema and schema.get("type") != "null":
            yield f"{path}: {schema.get('type', 'any')}"

    for path, operations in spec["paths"].items():
        for method, operation in operations.items():
            bodies = {"request": operation.get("requestBody", {}), "reply": operation["responses"]["200"]}
            for role, body in bodies.items():
                for media_type, content in body.get("content", {}).items():
                    name = "chunk" if media_type == "text/event-stream" else role
                    yield from schema_facts(f"{method.upper()} {path} describes {name}", content["schema"])


def reply_facts(route, reply):
    name = f"{route} answers {reply.status_code}"
    media_type = reply.headers.get("content-type", "nothing").partition(";")[0]
    yield f"{name} as {media_type}"
    if "x-request-id" in reply.headers:
        yield f"{name} with the header x-request-id"
    if media_type == "text/event-stream":
        *chunks, done = (line.removeprefix("data: ") for line in reply.text.split("\n\n") if line)
        yield f"{name} with a last event {done}"
        for chunk in chunks:
            yield from paths_in(f"{name} with chunk", json.loads(chunk))
    elif media_type == "application/json" and route != "GET /openapi.json":
        yield from paths_in(f"{name} with reply", reply.json())


def paths_in(path, value):
    if isinstance(value, list):
        for each in value:
            yield from paths_in(f"{path}[]", each)
    elif isinstance(value, dict) and not path.endswith("logprobs.top_logprobs[]"):  # Its keys are tokens.
        for key, each in value.items():
            yield f"{path}.{key}"
            yield from paths_in(f"{path}.{key}", each)


def metric_facts(page):
    for family in text_string_to_metric_families(page):
        for sample in family.samples:
            labels = (
                label if label in ("le", "peer") else f"{label}={value}"
                for label, value in sorted(sample.labels.items())
            )
            yield f"{sample.name}{{{','.join(labels)}}} is a {family.type}"


def event_facts(event):
    if "logger" not in event:  # That would be a library's message.
        yield f"{event['event']} at level {event['level']}"
        yield from paths_in(f"{event['event']} has ", event)


def costly_event_facts():
    for path in (*OPS.rglob("*.py"), *PIPELINE.rglob("*.py")):
        calls = (node for node in ast.walk(ast.parse(path.read_text())) if isinstance(node, ast.Call))
        for call in calls:
            for argument in call.args:
                if isinstance(argument, ast.Constant) and argument.value in COSTLY_EVENTS:
                    yield f"{argument.value} is emitted"
                    yield from (f"{argument.value} has .{each.arg}" for each in call.keywords if each.arg)


# The list

AREAS = {
    "python": python_facts,
    "option": lambda: field_facts(GenerationConfig),
    "setting": lambda: field_facts(Settings),
    "command": command_facts,
    "ray": ray_facts,
    "proto": proto_facts,
    "http": lambda: service_facts()["http"],
    "metric": lambda: service_facts()["metric"],
    "event": lambda: service_facts()["event"],
}


def present_facts(area):
    return {f"{area} {fact}" for fact in AREAS[area]()}


def released_facts():
    return set(RELEASED.read_text().splitlines())


@pytest.mark.parametrize("area", AREAS)
def test_what_was_released_still_holds(area):
    released = {fact for fact in released_facts() if fact.startswith(f"{area} ")}
    assert released
    broken = sorted(released - present_facts(area))
    assert not broken, "These were released, and do not hold:\n" + "\n".join(broken)


def test_every_released_fact_is_checked():
    assert {fact.split()[0] for fact in released_facts()} == set(AREAS)


if __name__ == "__main__":
    before = released_facts()
    after = before.union(*map(present_facts, AREAS))
    RELEASED.write_text("".join(f"{fact}\n" for fact in sorted(after)))
    print(f"Added {len(after) - len(before):,} facts to {RELEASED}")
