"""A plan's samplings and scorings as records for the sampling kernel."""

import hashlib
import struct

from ...models.runner import SCORING_ROWS
from ..plan import Plan

_LARGEST_INT32 = 2**31 - 1
_STREAM = struct.Struct("<QII")

Record = tuple[int, int, bool, bool, int, int, float, float, float, float]


def uniform(seed: int, sequence: int, position: int) -> float:
    """A number in [0, 1) that depends on nothing else, with the 24 bits that float32 holds."""
    digest = hashlib.blake2s(_STREAM.pack(seed % 2**64, sequence, position), digest_size=3).digest()
    return int.from_bytes(digest) / 2**24


def draw_records(plan: Plan) -> list[Record]:
    """In the order of the plan's samples, with the fields of DRAW."""
    records: list[Record] = []
    for sampling in plan.samplings:
        request, config = sampling.request, sampling.request.config
        options = (
            bool(request.processors),
            config.logprobs_mode == "processed",
            config.top_logprobs,
            min(max(config.top_k, 0), _LARGEST_INT32),
            config.temperature,
            config.top_p,
            config.min_p,
        )
        for draw in sampling.draws:
            records.append(
                (draw.logit_row, -1, *options, uniform(request.seed, draw.sequence, draw.position))
            )
    for scoring in plan.scorings:
        top_logprobs = scoring.request.config.top_logprobs
        for row, target in enumerate(scoring.targets):
            records.append((row % SCORING_ROWS, target, False, False, top_logprobs, 0, 0, 1, 0, 0))
    return records
