"""The sampler makes the step's draws again, one at a time. Reading each token synchronises the device."""

from ...requests.request import Request
from ...step.device_step import DeviceStep
from ...step.heads.sampling import Sampling
from ..plain.sampler import PlainSampler


class DistinctSampler(PlainSampler):
    def __init__(self, request: Request) -> None:
        super().__init__(request)
        self.needs_tokens = False

    def before_draws(self, sampling: Sampling, step: DeviceStep) -> None:
        """Does nothing, since a row's mask depends on the draws before it."""

    def after_draws(self, sampling: Sampling, step: DeviceStep) -> None:
        for draw in sampling.draws:
            turn = Sampling(self.request, [draw])
            super().before_draws(turn, step)
            if draw.sample not in step.faults:
                step.draw(turn.samples)
                # The others have to know of a sequence's last token too.
                token = int(step.samples[draw.sample, 0])
                self._states[draw.sequence] = self._after(self._states_of(draw.sequence), token)
