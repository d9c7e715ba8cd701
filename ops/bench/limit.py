"""The time that a load would take an engine that wasted nothing."""

from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from .costs import Costs
from .driver import Reply
from .load import Load
from .machine import Machine


@dataclass(frozen=True, slots=True)
class Step:
    operations: int
    bytes: int


@dataclass(slots=True)
class _Running:
    prompt: int
    output: int  # Each of its sequences generates so many tokens.
    made: int = 0


def seconds(steps: Iterable[Step], machine: Machine) -> float:
    """Adds up the steps' times, each that of its arithmetic or of its reads, whichever is longer."""
    rate, bandwidth = machine.operations_per_second, machine.bytes_per_second
    return sum(max(step.operations / rate, step.bytes / bandwidth) for step in steps)


def ideal_steps(load: Load, replies: Iterable[Reply], costs: Costs) -> Iterator[Step]:
    """A step serves every request in progress, and takes a whole prompt at once.

    What sequences share is computed once, and read once a step. Nobody waits for an arrival.
    """
    shared, width = load.shared_tokens, load.sequences
    waiting = deque(_Running(each.prompt_tokens, each.output_tokens // width) for each in replies)
    running: list[_Running] = []
    known = 0  # So many of the shared tokens are computed.
    while running or waiting:
        while waiting and len(running) < load.concurrency:
            running.append(waiting.popleft())
        shortest = min(each.prompt + each.made for each in running)
        operations, read = 0, costs.weight_bytes + costs.cache_bytes(0, shared, shortest)
        for each in running:
            length = each.prompt + each.made
            if each.made:
                operations += width * costs.operations(length - 1, length)
            else:
                operations += costs.operations(known, length)
                known = shared
            read += costs.cache_bytes(shared, each.prompt, length)
            read += width * costs.cache_bytes(each.prompt, length, length)
            each.made += 1
        yield Step(operations, read)
        running = [each for each in running if each.made < each.output]
