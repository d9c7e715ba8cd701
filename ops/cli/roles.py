"""Checks the flags that split prefill from decode, and turns them into the server's role."""

from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, Literal

import typer

from ...pipeline import Engine
from ...pipeline.handover.decode import DecodeSide
from .flags import blaming, check_address

if TYPE_CHECKING:
    from ..grpc.server import ServiceFactory

RoleName = Literal["both", "prefill", "decode"]

_PEER_SECONDS = 10


@dataclass(frozen=True, slots=True)
class Role:
    # It takes the model, the server's metrics and the keywords of `Engine.open`.
    open_engine: Callable[..., AbstractAsyncContextManager[tuple[Engine, DecodeSide | None]]]
    grpc_services: Sequence["ServiceFactory"] = ()


def role_of(
    name: RoleName, peers: Sequence[str], timeout: int | None, grpc_port: int | None, api_key: str | None
) -> Role:
    for wrong, flag, problem in (
        (name == "prefill" and not peers, "--role", "prefill needs a --decode-peer"),
        (name == "decode" and grpc_port is None, "--role", "decode needs --grpc-port"),
        (name != "prefill" and peers, "--decode-peer", "it needs --role prefill"),
        (name == "both" and timeout, "--peer-timeout", "it needs --role prefill or decode"),
        (len(set(peers)) < len(peers), "--decode-peer", "a peer is given twice"),
    ):
        if wrong:
            raise typer.BadParameter(problem, param_hint=flag)
    for peer in peers:
        check_address("--decode-peer", peer, "HOST:PORT")
    if name == "both":
        return Role(_open_whole)
    with blaming("--role", ModuleNotFoundError):
        from ..split.roles import open_decode, open_prefill
        from ..split.service import HandoverService
    timeout = timeout or _PEER_SECONDS
    if name == "decode":
        return Role(open_decode, [partial(HandoverService, timeout=timeout)])
    return Role(partial(open_prefill, peers, api_key, timeout))


@asynccontextmanager
async def _open_whole(model: str, metrics: object, **settings: Any) -> AsyncIterator[tuple[Engine, None]]:
    async with Engine.open(model, **settings) as engine:
        yield engine, None
