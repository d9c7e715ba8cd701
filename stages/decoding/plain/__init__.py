"""In plain decoding, greedy or sampled, each sequence draws one token a step."""

from ..interface import Decoding
from .output import PlainOutput
from .planner import PlainPlanner
from .sampler import PlainSampler

PLAIN = Decoding(PlainPlanner, PlainSampler, PlainOutput)
