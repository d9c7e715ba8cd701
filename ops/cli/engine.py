"""What the commands that open an engine share: a flag for each setting, load progress, and errors."""

import asyncio
import inspect
import signal
import warnings
from collections.abc import AsyncIterator, Callable, Coroutine
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Annotated, Any, TypeVar

import typer
from rich.console import Console
from rich.progress import BarColumn, Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

from ...pipeline import Engine, HeadraceError
from ...pipeline.settings import Settings, SettingsKeywords
from ..collector import resume_collector

Command = TypeVar("Command", bound=Callable[..., None])

# Standard output is kept for the model's text.
console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)

_PATH_FLAGS = {"trace": Path | None, "speculate": str | None}
# A command has no host to promise that it starts no process, and its requests may be anybody's.
_OWN_DEFAULTS = {"isolate_grammars": True}
_PHASES = {"files": "Fetching the model", "weights": "Loading weights", "warm-up": "Warming up"}


def flag(variable: str, meaning: str | None, **more: Any) -> Any:
    """An option that the environment can give too."""
    return typer.Option(envvar=f"HEADRACE_{variable.upper()}", help=meaning, **more)


def with_engine_flags(command: Command) -> Command:
    """Replaces the command's `**settings` with a flag and a variable for each engine setting."""
    signature = inspect.signature(command)
    parameters = [each for each in signature.parameters.values() if each.kind is not each.VAR_KEYWORD]
    for name, field in Settings.model_fields.items():
        # The keywords' types, since Typer cannot read the bounds that pydantic nests in the fields'.
        kind = _PATH_FLAGS.get(name, SettingsKeywords.__annotations__[name])
        option = flag(name, field.description, rich_help_panel="Engine")
        parameters.append(
            inspect.Parameter(
                name,
                inspect.Parameter.KEYWORD_ONLY,
                default=_OWN_DEFAULTS.get(name, field.default),
                annotation=Annotated[kind, option],
            )
        )
    command.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
    command.__annotations__ = {each.name: each.annotation for each in parameters}
    return command


@asynccontextmanager
async def open_engine(model: str, settings: dict[str, Any]) -> AsyncIterator[Engine]:
    columns = SpinnerColumn(), TextColumn("{task.description}"), BarColumn(), TimeElapsedColumn()
    with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as bar:
        task = bar.add_task("", total=None)  # Pulses until there is a share to show.

        def progress(phase: str, share: float) -> None:
            # Never full, or the spinner and the clock would stop at the end of the first phase.
            bar.update(task, description=_PHASES[phase], completed=share, total=1.001 if share else None)

        async with Engine.open(model, progress=progress, **settings) as engine:
            bar.stop()
            resume_collector()
            info = engine.info
            kernels = f"{info.kernels} kernels" + (
                f" ({info.instruction_level})" if info.instruction_level else ""
            )
            numbers = info.dtype + (f" with {info.quantize} weights" if info.quantize else "")
            console.print(
                f"{info.model}: {numbers} on {info.device}, {kernels}, {info.threads} threads, "
                f"a cache of {info.kv_cache_tokens:,} tokens",
                style="dim",
            )
            yield engine


def report(error: Exception) -> None:
    console.print(f"error: {error}", style="red")


def _show_warning(message: Warning | str, *origin: object, **more: object) -> None:
    console.print(f"warning: {message}", style="yellow")


def _leave(number: int, frame: object) -> None:
    """Exits at once. Unwinding would wait for a download or a read, whose threads cannot be interrupted."""
    if console.is_terminal:
        console.show_cursor()
        console.line()
    signal.signal(number, signal.SIG_DFL)
    signal.raise_signal(number)


def run(command: Coroutine[Any, Any, None]) -> None:
    signal.signal(signal.SIGINT, _leave)
    warnings.showwarning = _show_warning
    try:
        asyncio.run(command)
    except BrokenPipeError:
        raise  # The reader has had enough, as `head` does. Typer exits without a word.
    except (HeadraceError, OSError) as error:
        report(error)
        raise typer.Exit(1) from None
