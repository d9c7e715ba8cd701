"""`headrace batch`."""

from pathlib import Path
from typing import Annotated, Any

import typer
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from ..batch import Batch
from ..logs.render import printable
from ..openai.models import Served
from .engine import console, flag, open_engine, run, with_engine_flags
from .talk import DEFAULT_MODEL, Model


@with_engine_flags
def batch(
    source: Annotated[Path, typer.Argument(metavar="IN.jsonl", help="One request a line.")],
    output: Annotated[
        Path, typer.Option("--output", "-o", metavar="OUT.jsonl", help="If it exists, it is continued.")
    ],
    model: Model = DEFAULT_MODEL,
    served_model_name: Annotated[
        list[str] | None, flag("served_model_name", "What the requests call the model. May be repeated.")
    ] = None,
    concurrency: Annotated[int, typer.Option(min=1, max=65536, help="Lines in progress at once.")] = 256,
    **settings: Any,
) -> None:
    """Answer a file of requests in OpenAI's batch format."""

    async def command() -> None:
        with Batch.open(source, output) as work:
            async with open_engine(model, settings) as engine:
                await _run_with_bar(work, Served(engine, served_model_name or ()), concurrency)
        tally = work.tally
        earlier = f", {tally.earlier:,} answered by an earlier run" if tally.earlier else ""
        console.print(f"Requests: {tally.succeeded:,} succeeded, {tally.failed:,} failed{earlier}")
        if tally.first_failure:
            console.print(f"The first to fail was {printable(tally.first_failure)}", style="yellow")

    run(command())


async def _run_with_bar(work: Batch, served: Served, concurrency: int) -> None:
    failures = TextColumn("{task.fields[failed]:,} failed")
    columns = BarColumn(), MofNCompleteColumn(), failures, TimeRemainingColumn()
    with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as bar:
        tally = work.tally
        task = bar.add_task("", total=tally.total, failed=0)
        await work.run(
            served, concurrency, lambda: bar.update(task, completed=tally.done, failed=tally.failed)
        )
