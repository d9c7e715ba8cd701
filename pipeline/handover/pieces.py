"""Sends bytes of any length over a link, in pieces. An empty piece ends them."""

from ...stages.requests.errors import InvalidRequest
from .messages import PIECE_BYTES, Downlink, Uplink


async def send_whole(link: Uplink, data: bytes) -> None:
    for start in range(0, len(data), PIECE_BYTES):
        await link.send(data[start : start + PIECE_BYTES])
    await link.send(b"")


async def receive_whole(link: Downlink, what: str, limit: int) -> bytearray:
    data = bytearray()
    while piece := await link.receive():
        if len(data) + len(piece) > limit:
            raise InvalidRequest(f"more than {limit:,} bytes have come for {what}")
        data += piece
    return data
