"""What passes between the stages, one type for each arrow. The scheduler sends a `Plan`."""

from __future__ import annotations

import asyncio
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

import anyio

from .requests.request import Request
from .requests.transfer import KVTransfer
from .step.heads.interface import Outcome
from .step.output import StepOutput
from .step.plan import Plan

if TYPE_CHECKING:
    from ..models.devices.interface import Fence
    from ..models.kernels.interface import ForwardOutputs
    from ..models.step.batch import Batch


@dataclass(frozen=True, slots=True)
class Staged:
    plan: Plan
    batch: Batch
    uploaded: Fence[object]


@dataclass(frozen=True, slots=True)
class Forwarded:
    plan: Plan
    outputs: Fence[ForwardOutputs]
    sample_queued: asyncio.Event  # The next forward waits for it.


@dataclass(frozen=True, slots=True)
class Sampled:
    plan: Plan
    output: StepOutput
    downloaded: Fence[None]


@dataclass(frozen=True, slots=True)
class Settled:
    number: int
    outcomes: tuple[Outcome, ...]


@dataclass(frozen=True, slots=True)
class Submit:
    request: Request
    transfer: KVTransfer | None = None  # It holds the prompt's blocks, which are written.


@dataclass(frozen=True, slots=True)
class Abort:
    request: Request


@dataclass(frozen=True, slots=True)
class Drain:
    """Once no request and no step is left, the scheduler empties the prefix cache and sets the event."""

    done: anyio.Event


@dataclass(frozen=True, slots=True)
class Transfer:
    """The scheduler computes the transfer's prompt, reserves blocks for it, or lets go of its blocks."""

    action: Literal["prefill", "reserve", "discard"]
    transfer: KVTransfer


Command = Submit | Abort | Drain | Transfer
