"""Sampling for a request whose sequences draw in turn. Used on the compute thread only."""

from torch import Tensor

from ...models.runner import Runner
from ..buffers import BufferSet
from ..messages import Faults
from ..plan import Sampling
from .states import ProcessorStates


def sample_in_turn(
    sampling: Sampling, states: ProcessorStates, runner: Runner, logits: Tensor, buffers: BufferSet
) -> Faults:
    """Replaces the step's draws with ones made one at a time. Reading each token synchronises the device."""
    faults: Faults = {}
    for sample, draw in enumerate(sampling.draws, sampling.first_sample):
        turn = Sampling(sampling.request, (draw,), sample, processed=True)
        faults |= states.apply(turn, logits, runner.processed)
        if sample not in faults:
            result = buffers.device_samples[turn.samples]
            runner.kernels.sample(logits, runner.processed, buffers.device_draws[turn.samples], result)
            states.advance(turn, result[:, 0].tolist())
    return faults
