"""The flags that split prefill from decode."""

import re
from collections.abc import Callable, Sequence
from contextlib import AbstractAsyncContextManager
from typing import TYPE_CHECKING, Any, Literal, Protocol

import typer

from ...pipeline import Engine

if TYPE_CHECKING:
    from ..grpc.door import Door
    from ..grpc.server import Service
    from ..server.front import Front

RoleName = Literal["both", "prefill", "decode"]

_PEER_SECONDS = 10
_ADDRESS = re.compile(r"([\w.-]+|\[[0-9a-fA-F:.]+\]):([0-9]{1,5})", re.ASCII)


class Role(Protocol):
    @property
    def services(self) -> Sequence[Callable[["Door"], "Service"]]:
        """What it adds to the gRPC port."""

    def open_engine(self, model: str, front: "Front", **settings: Any) -> AbstractAsyncContextManager[Engine]:
        """Opens the engine that plays this role."""


class _Both:
    services = ()

    def open_engine(self, model: str, front: "Front", **settings: Any) -> AbstractAsyncContextManager[Engine]:
        return Engine.open(model, **settings)


def role_of(
    name: RoleName, peers: Sequence[str], timeout: int | None, grpc_port: int | None, api_key: str | None
) -> Role:
    for wrong, flag, problem in (
        (name == "prefill" and not peers, "--role", "prefill needs a --decode-peer"),
        (name == "decode" and grpc_port is None, "--role", "decode needs --grpc-port"),
        (name != "prefill" and peers, "--decode-peer", "it needs --role prefill"),
        (name == "both" and timeout, "--peer-timeout", "it needs --role prefill or decode"),
        (len(set(peers)) < len(peers), "--decode-peer", "a peer is given twice"),
        *((not is_address(peer), "--decode-peer", f"{peer!r} is not HOST:PORT") for peer in peers),
    ):
        if wrong:
            raise typer.BadParameter(problem, param_hint=flag)
    if name == "both":
        return _Both()
    try:
        from ..split import DecodeRole, PrefillRole
    except ModuleNotFoundError as error:
        raise typer.BadParameter(str(error), param_hint="--role") from None
    timeout = timeout or _PEER_SECONDS
    return DecodeRole(timeout) if name == "decode" else PrefillRole(peers, api_key, timeout)


def is_address(text: str) -> bool:
    return bool((match := _ADDRESS.fullmatch(text)) and 0 < int(match[2]) < 65536)
