"""Sampling for a request whose sequences draw in turn. Used on the compute thread only."""

from torch import Tensor

from ....models.kernels.interface import Kernels
from ...messages import Faults
from ...processors.processed import ProcessedLogits
from ...sampler_gatherer.states import ProcessorStates
from ...step.buffers import BufferSet
from ...step.plan import Sampling


def sample_in_turn(
    sampling: Sampling,
    states: ProcessorStates,
    kernels: Kernels,
    logits: Tensor,
    processed: ProcessedLogits,
    buffers: BufferSet,
) -> Faults:
    """Replaces the step's draws with ones made one at a time. Reading each token synchronises the device."""
    faults: Faults = {}
    for sample, draw in enumerate(sampling.draws, sampling.first_sample):
        turn = Sampling(sampling.request, (draw,), sample, processed=True)
        faults |= states.apply(turn, logits, processed)
        if sample not in faults:
            result = buffers.device_samples[turn.samples]
            kernels.sample(logits, processed.all, buffers.device_draws[turn.samples], result)
            states.advance(turn, result[:, 0].tolist())
    return faults
