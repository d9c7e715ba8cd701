"""What passes between the stages, one type for each arrow. The scheduler sends a `Plan`."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from .decoding.beam.beam import Beam
from .requests.request import Request
from .requests.transfer import KVTransfer
from .step.plan import Plan

if TYPE_CHECKING:
    import anyio
    import numpy as np
    from numpy.typing import NDArray

    from ..models.devices.interface import Fence
    from ..models.kernels.interface import ForwardOutputs
    from ..models.step.batch import Batch

Faults = dict[int, BaseException]  # What processors raised, by sample.


@dataclass(frozen=True, slots=True)
class Submit:
    request: Request
    transfer: KVTransfer | None = (
        None  # With its prompt's blocks, which are written. The scheduler takes it back.
    )


@dataclass(frozen=True, slots=True)
class Prefill:
    """Compute the parcel's prompt, and hold its blocks."""

    transfer: KVTransfer


@dataclass(frozen=True, slots=True)
class Reserve:
    """Hold blocks for the parcel's prompt: those that are cached, and blank ones for the rest."""

    transfer: KVTransfer


@dataclass(frozen=True, slots=True)
class Discard:
    transfer: KVTransfer


@dataclass(frozen=True, slots=True)
class Abort:
    request: Request


@dataclass(frozen=True, slots=True)
class Drain:
    """Once no request and no step is left, the scheduler empties the prefix cache and sets the event."""

    done: anyio.Event


@dataclass(frozen=True, slots=True)
class Staged:
    plan: Plan
    batch: Batch
    uploaded: Fence[object]


@dataclass(frozen=True, slots=True)
class Forwarded:
    plan: Plan
    outputs: Fence[ForwardOutputs]
    sample_queued: anyio.Event  # The next forward waits for it.


@dataclass(frozen=True, slots=True)
class Sampled:
    plan: Plan
    samples: NDArray[np.void]  # SAMPLE records on the host, valid once `returned` has passed.
    returned: Fence[Faults]


@dataclass(frozen=True, slots=True)
class Drawn:
    request: Request
    sequence: int
    token: int
    finished: bool
    output_tokens: int  # That the caller was given.
    after_draft: bool  # It follows an accepted draft, in the same step as the sequence's last token.


@dataclass(frozen=True, slots=True)
class Proposed:
    """A draft model's token."""

    request: Request
    sequence: int
    token: int


@dataclass(frozen=True, slots=True)
class Regrouped:
    request: Request
    beams: tuple[Beam, ...]  # Of the next round. None are left when the search has ended.
    output_tokens: int


Outcome = Drawn | Regrouped


@dataclass(frozen=True, slots=True)
class Settled:
    number: int
    outcomes: tuple[Outcome | Proposed, ...]


Command = Submit | Abort | Drain | Prefill | Reserve | Discard
ToScheduler = Command | Settled
