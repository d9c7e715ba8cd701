"""The service `headrace.v1.Generation`."""

import grpc
from google.protobuf.message import DecodeError

from ...pipeline import InvalidRequest, Stream
from .door import Context, Door
from .options import decode_options
from .prompts import decode_prompt
from .results import encode_result, encode_scores, encode_started, encode_update
from .v1 import generation_pb2 as pb
from .values import refuse_unknown_fields


class Generation:
    name = "headrace.v1.Generation"

    def __init__(self, door: Door) -> None:
        self._door = door

    def add_to(self, server: grpc.aio.Server) -> None:
        # Without a deserializer, so that a request is parsed after its key is checked, and refused by name.
        generate: grpc.RpcMethodHandler[bytes, pb.GenerateResponse] = grpc.unary_stream_rpc_method_handler(
            self._generate, response_serializer=pb.GenerateResponse.SerializeToString
        )
        server.add_generic_rpc_handlers(
            [grpc.method_handlers_generic_handler(self.name, {"Generate": generate})]
        )

    async def _generate(self, data: bytes, context: Context) -> None:
        async with self._door.call(context, f"gRPC /{self.name}/Generate") as request_id:
            request = _parse(data)
            prompt, config = decode_prompt(request), decode_options(request.options)
            running = self._door.engine.stream(prompt, config, request_id=request_id, wait=request.wait)
            async with running as stream:
                if not request.result_only:
                    await _send_updates(stream, context)
                result = await stream.result()
            await context.write(pb.GenerateResponse(result=encode_result(result)))


def _parse(data: bytes) -> pb.GenerateRequest:
    try:
        request = pb.GenerateRequest.FromString(data)
    except DecodeError as error:
        raise InvalidRequest(f"the request is not a GenerateRequest: {error}") from None
    refuse_unknown_fields(request)
    return request


async def _send_updates(stream: Stream, context: Context) -> None:
    """A write waits for a slow client, whose updates merge meanwhile."""
    await context.write(pb.GenerateResponse(started=encode_started(stream)))
    first = True
    async for update in stream:
        if first and (scores := encode_scores(stream)) is not None:
            await context.write(pb.GenerateResponse(prompt_scores=scores))
        first = False
        await context.write(pb.GenerateResponse(update=encode_update(update)))
