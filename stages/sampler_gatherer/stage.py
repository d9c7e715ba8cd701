"""Gathers a step's draws on the event loop, and queues their sampling behind its forward."""

import torch

from ...models.devices.interface import Device
from ...models.runner import Runner
from ...models.sampling import DRAW, DRAW_WORDS, SAMPLE, SAMPLE_WORDS
from ..buffers import StagingBuffers
from ..messages import Forwarded, Sampled
from ..plan import Plan, Sampling
from .draws import draw_records
from .states import ProcessorStates


class SamplerGatherer:
    def __init__(self, device: Device, runner: Runner, buffers: StagingBuffers) -> None:
        self._device = device
        self._runner = runner
        self._buffers = buffers
        self._states = ProcessorStates()
        self._processed = torch.empty(
            runner.limits.rows, runner.model.vocab_size, dtype=torch.float32, device=device.torch_device
        )
        self._unseen: Sampled | None = None  # The last step, if it has tokens that processors need.

    async def __call__(self, forwarded: Forwarded) -> Sampled:
        plan, count = forwarded.plan, forwarded.plan.sample_count
        buffers = self._buffers.of_step(plan.number)
        buffers.draws.host.view(DRAW)[:count] = draw_records(plan)
        uploaded = self._device.upload(buffers.draws, count * DRAW_WORDS)
        draws, samples = buffers.device_draws[: plan.draw_count], buffers.device_samples[: plan.draw_count]

        # Processors advance on the host. This step's forward is queued, so the wait idles nothing.
        if unseen := self._unseen:
            await unseen.returned.wait()

        def sample() -> dict[int, BaseException]:
            hidden, logits = forwarded.outputs.value()
            if unseen:
                self._advance(unseen)
            faults: dict[int, BaseException] = {}
            for sampling in _with_processors(plan):
                faults |= self._states.apply(sampling, logits, self._processed)
            self._runner.kernels.sample(logits, self._processed, draws, samples)
            for scoring in plan.scorings:
                tokens = slice(scoring.first_token, scoring.first_token + len(scoring.targets))
                rows = slice(scoring.first_sample, scoring.first_sample + len(scoring.targets))
                self._runner.score(hidden[tokens], buffers.device_draws[rows], buffers.device_samples[rows])
            return faults

        computed = self._device.compute(sample, uploaded)
        forwarded.sample_queued.set()
        returned = self._device.download(buffers.samples, count * SAMPLE_WORDS, computed)
        sampled = Sampled(plan, buffers.samples.host.view(SAMPLE)[:count], returned)
        self._unseen = sampled if _with_processors(plan) else None
        return sampled

    def _advance(self, sampled: Sampled) -> None:
        tokens = sampled.samples["token"].tolist()
        for sampling in _with_processors(sampled.plan):
            self._states.advance(sampling, tokens)


def _with_processors(plan: Plan) -> list[Sampling]:
    return [sampling for sampling in plan.samplings if sampling.request.processors]
