"""`headrace serve --replicas`, up to where Ray is needed."""

from typing import Any

import typer

from ...pipeline import LoadError
from .roles import is_address


def refuse(reason: str, **flags: object) -> None:
    """The first of these flags that is given."""
    for name, value in flags.items():
        if value is not None:
            raise typer.BadParameter(f"it {reason}", param_hint=f"--{name.replace('_', '-')}")


def run_replicas(given: dict[str, Any], address: str | None, host: str, port: int) -> Exception | None:
    """Gives the error that ended the service, if any."""
    # Ray would take "local" for a new Ray with its own defaults, and cannot stream through "ray://".
    if address is not None and not is_address(address):
        message = f"{address!r} is not the head node's HOST:PORT"
        raise typer.BadParameter(message, param_hint="--ray-address")
    try:
        from ..ray.arguments import Arguments
        from ..ray.command import serve_replicas

        arguments = Arguments.read(given)
    except ModuleNotFoundError as error:
        raise typer.BadParameter(str(error), param_hint="--replicas") from None
    except LoadError as error:
        raise typer.BadParameter(str(error)) from None
    return serve_replicas(arguments, address, host, port)
