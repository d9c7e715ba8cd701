"""The list of commands."""

import typer

from .serve import serve
from .talk import chat, generate

app = typer.Typer(
    help="Headrace, an LLM inference engine.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for command in (generate, chat, serve):
    app.command()(command)
