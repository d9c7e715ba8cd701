"""The list of commands."""

import typer

from .batch import batch
from .serve import serve
from .talk import chat, generate

app = typer.Typer(
    help="Headrace, an LLM inference engine.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for command in (generate, chat, batch, serve):
    app.command()(command)
