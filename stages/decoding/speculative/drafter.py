"""The seam between the scheduler and a source of drafts."""

from collections.abc import Collection, Iterator
from typing import Protocol

from ...messages import Proposed
from ...scheduler.job import Job, Sequence
from ...step.plan import Plan
from .planner import SpeculativeJob


class Drafter(Protocol):
    def waits(self, jobs: Collection[Job]) -> bool:
        """Whether to let the steps in flight settle, since it would draft from their tokens."""

    def prepare(self, jobs: Collection[Job], number: int) -> Plan | None:
        """With no step in flight: gives the jobs their drafts, or else a step that it needs first."""

    def settle(self, proposed: Proposed) -> None:
        """Takes a token from a step of its own."""


def load_of(jobs: Collection[Job]) -> int:
    """About how many tokens the next step has without drafts."""
    return max(1, sum(job.prompt_left or len(job.sequences) for job in jobs))


def draftable(jobs: Collection[Job]) -> Iterator[tuple[SpeculativeJob, Sequence]]:
    for job in jobs:
        if isinstance(job, SpeculativeJob):
            yield from (
                (job, sequence) for sequence in job.sequences.values() if job.room_for_drafts(sequence)
            )


def verdicts(drafts: list[int], drawn: list[int]) -> Iterator[bool]:
    """Whether each draft was right, up to the first that was not."""
    for draft, token in zip(drafts, drawn, strict=False):
        yield draft == token
        if draft != token:
            return
