"""The service `headrace.v1.Generation`."""

import grpc
from google.protobuf.message import DecodeError

from ...pipeline import InvalidRequest, Stream
from .door import Context, Door
from .options import decode_options
from .prompts import decode_prompt
from .results import encode_result, encode_scores, encode_started, encode_update
from .v1 import generation_pb2 as pb
from .values import MAX_REQUEST_BYTES, refuse_unknown_fields


class Generation:
    name = "headrace.v1.Generation"

    def __init__(self, door: Door) -> None:
        self._door = door

    def add_to(self, server: grpc.aio.Server) -> None:
        # On the wire, one request is a stream of one. Taken as such, it is read only once its key has passed.
        generate: grpc.RpcMethodHandler[bytes, pb.GenerateResponse] = grpc.stream_stream_rpc_method_handler(
            self._generate, response_serializer=pb.GenerateResponse.SerializeToString
        )
        server.add_generic_rpc_handlers(
            [grpc.method_handlers_generic_handler(self.name, {"Generate": generate})]
        )

    async def _generate(self, _: object, context: Context) -> None:
        async with self._door.call(context, f"gRPC /{self.name}/Generate") as request_id:
            request = _parse(await context.read())
            prompt, config = decode_prompt(request), decode_options(request.options)
            refuse_unknown_fields(request)
            running = self._door.engine.stream(prompt, config, request_id=request_id, wait=request.wait)
            async with running as stream:
                if not request.result_only:
                    await _send_updates(stream, context)
                result = await stream.result()
            await context.write(pb.GenerateResponse(result=encode_result(result)))


def _parse(data: object) -> pb.GenerateRequest:
    if not isinstance(data, bytes):
        raise InvalidRequest(f"the call has no request, or one of more than {MAX_REQUEST_BYTES:,} bytes")
    try:
        return pb.GenerateRequest.FromString(data)
    except DecodeError as error:
        raise InvalidRequest(f"the request is not a GenerateRequest: {error}") from None


async def _send_updates(stream: Stream, context: Context) -> None:
    """A write waits for a slow client, whose updates merge meanwhile."""
    await context.write(pb.GenerateResponse(started=encode_started(stream)))
    first = True
    async for update in stream:
        if first and (scores := encode_scores(stream)) is not None:
            await context.write(pb.GenerateResponse(prompt_scores=scores))
        first = False
        await context.write(pb.GenerateResponse(update=encode_update(update)))
