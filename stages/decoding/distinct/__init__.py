"""With `distinct_items` the sequences draw in turn, because each draw depends on those before it."""

from ..interface import Decoding
from ..plain.output import PlainOutput
from .planner import DistinctPlanner
from .sampler import DistinctSampler

DISTINCT = Decoding(DistinctPlanner, DistinctSampler, PlainOutput)
