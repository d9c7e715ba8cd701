"""Runs a request for each of many prompts."""

from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from numbers import Integral

import anyio

from ..stages.requests.errors import InvalidRequest
from .admission.prompts.reader import Prompt, as_sequence
from .results import Result


async def generate_each(
    generate: Callable[[Prompt], Awaitable[Result]], prompts: Sequence[Prompt], at_once: int, progress: bool
) -> list[Result]:
    """Keeps `at_once` requests going, so that the others cost no task and their timeouts do not run."""
    prompts = _checked(prompts)
    if not isinstance(progress, bool):
        raise InvalidRequest("progress has to be True, for a progress bar, or False", "progress")
    pending = enumerate(prompts)
    results: dict[int, Result] = {}

    async def work(advance: Callable[[], object]) -> None:
        for index, prompt in pending:
            try:
                results[index] = await generate(prompt)
            except Exception as error:
                error.add_note(f"It was raised for prompts[{index}].")
                raise
            advance()

    try:
        with _progress_bar(len(prompts), shown=progress) as advance:
            async with anyio.create_task_group() as workers:
                for _ in range(min(at_once, len(prompts))):
                    workers.start_soon(work, advance)
    except ExceptionGroup as errors:
        first = errors.exceptions[0]
    else:
        return [results[index] for index in range(len(results))]
    raise first


def _checked(prompts: object) -> Sequence[Prompt]:
    listed = as_sequence(prompts, "prompts", "a list of prompts")
    if isinstance(listed, str) or (listed and isinstance(listed[0], Integral | Mapping)):
        remedy = "Write generate(prompt), or generate_many([prompt, …])."
        raise InvalidRequest(f"prompts is a single prompt, and not a list of them. {remedy}", "prompts")
    return listed


@contextmanager
def _progress_bar(total: int, *, shown: bool) -> Iterator[Callable[[], object]]:
    if not shown:
        yield lambda: None
        return
    from tqdm import tqdm  # Unlike rich's, its bar moves in a notebook without widgets too.

    with tqdm(total=total, unit="prompt") as bar:
        yield bar.update
