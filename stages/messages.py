"""What passes between the stages, one type for each arrow. The scheduler sends a `Plan`."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

from .plan import Plan
from .request import Request

if TYPE_CHECKING:
    import anyio
    import numpy as np
    from numpy.typing import NDArray

    from ..models.batch import Batch
    from ..models.devices.interface import Fence
    from ..models.kernels.interface import Outputs


@dataclass(frozen=True, slots=True)
class Submit:
    request: Request


@dataclass(frozen=True, slots=True)
class Abort:
    request: Request


@dataclass(frozen=True, slots=True)
class Staged:
    plan: Plan
    batch: Batch
    uploaded: Fence[object]


@dataclass(frozen=True, slots=True)
class Forwarded:
    plan: Plan
    outputs: Fence[Outputs]
    sample_queued: anyio.Event  # The next forward waits for it.


@dataclass(frozen=True, slots=True)
class Sampled:
    plan: Plan
    samples: NDArray[np.void]  # SAMPLE records on the host, valid once `returned` has passed.
    returned: Fence[Mapping[int, BaseException]]  # Gives what processors raised, by sample.


@dataclass(frozen=True, slots=True)
class Outcome:
    request: Request
    sequence: int
    token: int
    finished: bool


@dataclass(frozen=True, slots=True)
class Settled:
    number: int
    outcomes: tuple[Outcome, ...]


ToScheduler = Submit | Abort | Settled
