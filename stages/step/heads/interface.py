"""The seam for what follows the model's last layer."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol, TypeVar

from ...requests.errors import RequestFailed, request_failed
from ...requests.request import Request
from ..output import StepOutput

if TYPE_CHECKING:
    from ..device_step import DeviceStep

T = TypeVar("T")


@dataclass(frozen=True, slots=True)
class Outcome:
    """What a step has meant for a request. Its decoding adds what its planner has to know."""

    request: Request
    output_tokens: int = 0  # How many tokens the caller was given.
    accepted_tokens: int = 0  # How many of those came from looking ahead.


class Head(Protocol):
    """Fills a section of one step's output, and hands it to the callers. The scheduler plans it."""

    def compute(self, step: "DeviceStep") -> None:
        """Runs on the compute stream, behind the forward."""

    def deliver(self, output: StepOutput) -> Iterable[Outcome]:
        """Runs in the dispatcher, and does each request's part through `run_isolated`."""


def run_isolated(request: Request, work: Callable[..., T], *arguments: object) -> T | None:
    """Does the work if the caller still listens. What goes wrong fails this request alone."""
    try:
        return work(*arguments) if request.recipient.listening else None
    except RequestFailed as error:
        request.recipient.fail(error.with_traceback(None))
    except Exception as cause:  # A tokenizer may refuse to decode what the model has drawn.
        request.recipient.fail(request_failed("its output could not be delivered:", cause))
    return None
