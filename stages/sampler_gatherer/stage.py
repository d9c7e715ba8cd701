"""Gathers a step's draws on the event loop, and queues their sampling behind its forward."""

import torch

from ...models.devices.interface import Device
from ...models.execution.runner import Runner
from ...models.kernels.interface import ForwardOutputs
from ...models.step.records import DRAW, DRAW_WORDS, SAMPLE, SAMPLE_WORDS
from ..decoding.beam.sampler import BeamSelector
from ..decoding.distinct.sampler import sample_in_turn
from ..messages import Faults, Forwarded, Sampled
from ..processors.processed import ProcessedLogits
from ..step.buffers import BufferSet, StagingBuffers
from ..step.plan import Plan, Sampling
from .draws import write_draws
from .states import ProcessorStates


class SamplerGatherer:
    def __init__(self, device: Device, runner: Runner, buffers: StagingBuffers) -> None:
        self._device = device
        self._runner = runner
        self._buffers = buffers
        self._states = ProcessorStates()
        self._processed = ProcessedLogits(runner.processed)
        self._selector = BeamSelector()
        self._unseen: Sampled | None = None  # The last step, if it has tokens that processors need.

    async def __call__(self, forwarded: Forwarded) -> Sampled:
        plan, count = forwarded.plan, forwarded.plan.sample_count
        buffers = self._buffers.of_step(plan.number)
        write_draws(plan, buffers.draws.host.view(DRAW))
        uploaded = self._device.upload(buffers.draws, count * DRAW_WORDS)

        # Processors advance on the host. This step's forward is queued, so the wait idles nothing.
        if unseen := self._unseen:
            await unseen.returned.wait()

        def sample() -> Faults:
            if unseen:
                for sampling in _processed_together(unseen.plan):
                    self._states.advance(sampling, unseen.samples["token"][sampling.samples].tolist())
            return self._sample(plan, forwarded.outputs.value(), buffers)

        computed = self._device.compute(sample, uploaded)
        forwarded.sample_queued.set()
        returned = self._device.download(buffers.samples, count * SAMPLE_WORDS, computed)
        sampled = Sampled(plan, buffers.samples.host.view(SAMPLE)[:count], returned)
        self._unseen = sampled if _processed_together(plan) else None
        return sampled

    def _sample(self, plan: Plan, outputs: ForwardOutputs, buffers: BufferSet) -> Faults:
        logits, draws, samples = outputs.logits, buffers.device_draws, buffers.device_samples
        kernels, processed = self._runner.kernels, self._processed
        faults: Faults = {}
        drawn = slice(plan.draw_count)
        for sampling in _processed_together(plan):
            faults |= self._states.apply(sampling, logits, processed)
        kernels.sample(logits, processed.all, draws[drawn], samples[drawn])
        for sampling in plan.samplings:
            if sampling.request.config.in_turn:
                faults |= sample_in_turn(sampling, self._states, kernels, logits, processed, buffers)
        for selection in plan.selections:
            try:
                self._selector.select(selection, logits, processed, samples)
            except BaseException as error:
                faults[selection.first_sample] = error
        for scoring in plan.scorings:
            self._runner.score(
                outputs.hidden[scoring.tokens], draws[scoring.samples], samples[scoring.samples]
            )
        for readout in plan.readouts:
            samples.view(-1)[readout.words].view(torch.float32).copy_(outputs.hidden[readout.token])
        return faults


def _processed_together(plan: Plan) -> list[Sampling]:
    return [each for each in plan.samplings if each.processed and not each.request.config.in_turn]
