"""A beam search goes in rounds of one row for each beam. A round that is wider than a step runs in slices."""

from ..interface import Decoding
from .output import BeamOutput
from .planner import BeamPlanner
from .sampler import BeamSampler

BEAM_SEARCH = Decoding(BeamPlanner, BeamSampler, BeamOutput, streams=False)
