"""gRPC calls as a client in another language makes them: with the messages alone."""

import grpc

from headrace.ops.grpc.v1 import generation_pb2 as pb


async def responses(address, request, *, key="sesame", metadata=(), **options):
    """`request` is a message or its bytes."""
    data = request if isinstance(request, bytes) else request.SerializeToString()
    async with grpc.aio.insecure_channel(address) as channel:
        generate = channel.unary_stream(
            "/headrace.v1.Generation/Generate", None, pb.GenerateResponse.FromString
        )
        metadata = [*metadata, *([("authorization", f"Bearer {key}")] if key else [])]
        return [response async for response in generate(data, metadata=metadata, **options)]


async def refusal(address, request, **options):
    try:
        await responses(address, request, **options)
    except grpc.aio.AioRpcError as error:
        return error
    raise AssertionError("the call succeeded")
