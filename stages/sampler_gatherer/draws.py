"""A plan's draws and scorings as records for the sampling kernel."""

import hashlib
import struct

import numpy as np
from numpy.typing import NDArray

from ...models.execution.runner import SCORING_ROWS
from ..requests.request import Request
from ..step.plan import Plan

_LARGEST_INT32 = 2**31 - 1
_STREAM = struct.Struct("<QII")

Record = tuple[float, ...]  # With the fields of DRAW.


def uniform(seed: int, sequence: int, position: int) -> float:
    """A number in [0, 1) that depends on nothing else, with the 24 bits that float32 holds."""
    digest = hashlib.blake2s(_STREAM.pack(seed % 2**64, sequence, position), digest_size=3).digest()
    return int.from_bytes(digest) / 2**24


def write_draws(plan: Plan, records: NDArray[np.void]) -> None:
    """Fills the DRAW record of each sample."""
    drawn: list[Record] = [()] * plan.draw_count  # Converted in one go, which is far quicker.
    for sampling in plan.samplings:
        request, config = sampling.request, sampling.request.config
        options = (
            sampling.processed,
            config.logprobs_mode == "processed",
            config.top_logprobs,
            min(max(config.top_k, 0), _LARGEST_INT32),
            config.temperature,
            config.top_p,
            config.min_p,
        )
        drawn[sampling.samples] = [
            (draw.logit_row, -1, *options, uniform(request.seed, draw.sequence, draw.position))
            for draw in sampling.draws
        ]
    for selection in plan.selections:
        drawn[selection.samples] = [_plain(selection.request, draw.logit_row, -1) for draw in selection.draws]
    records[: plan.draw_count] = drawn
    for scoring in plan.scorings:
        records[scoring.samples] = [
            _plain(scoring.request, row % SCORING_ROWS, target) for row, target in enumerate(scoring.targets)
        ]


def _plain(request: Request, row: int, token: int) -> Record:
    """Scores a token or, for -1, the likeliest, by the model's own logits."""
    return row, token, False, False, request.config.top_logprobs, 0, 0, 1, 0, 0
