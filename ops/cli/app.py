"""The list of commands."""

from importlib import import_module
from typing import Any

import typer
from typer.core import TyperGroup

# Each command is the function of its name in the module beside it.
_MODULES = {
    "generate": ".generate",
    "chat": ".generate",
    "batch": ".batch",
    "serve": ".serve",
    "logs": ".logs",
    "bench": ".bench",
}


class _Commands(TyperGroup):
    """Imports a command when it is asked for, so that one without an engine does not wait for torch."""

    def list_commands(self, ctx: Any) -> list[str]:
        return list(_MODULES)

    def get_command(self, ctx: Any, cmd_name: str) -> Any:
        if cmd_name not in _MODULES:
            return None
        alone = typer.Typer(add_completion=False)
        alone.command()(getattr(import_module(_MODULES[cmd_name], __package__), cmd_name))
        return typer.main.get_command(alone)


app = typer.Typer(cls=_Commands, no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)


@app.callback()
def _headrace() -> None:
    """Headrace, an LLM inference engine."""
