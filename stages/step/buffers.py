"""The staging buffers. A step holds its set until it has settled, so two sets allow two steps in flight."""

import math
from dataclasses import dataclass

from ...models.devices.interface import Buffer, Device
from ...models.step.batch import batch_words
from ...models.step.limits import StepLimits
from ...models.step.records import DRAW_WORDS, SAMPLE_WORDS
from .output import output_capacity


@dataclass(frozen=True, slots=True)
class BufferSet:
    batch: Buffer
    draws: Buffer
    output: Buffer


class StagingBuffers:
    def __init__(self, device: Device, *limits: StepLimits) -> None:
        """Makes room for steps within any of these limits."""
        samples = math.ceil(max(map(output_capacity, limits)) / SAMPLE_WORDS)
        sizes = max(map(batch_words, limits)), samples * DRAW_WORDS, samples * SAMPLE_WORDS
        self._sets = [BufferSet(*map(device.buffer, sizes)) for _ in range(2)]

    def of_step(self, number: int) -> BufferSet:
        return self._sets[number % len(self._sets)]
