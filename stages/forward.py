"""The third stage queues the model on the compute stream."""

import asyncio
from collections.abc import Sequence

from ..models.devices.interface import Device
from ..models.kernels.interface import Forward as ModelForward
from ..models.kernels.interface import ForwardOutputs
from .messages import Forwarded, Staged


class Forward:
    def __init__(self, device: Device, models: Sequence[ModelForward]) -> None:
        self._device = device
        self._models = models
        self._sample_queued: asyncio.Event | None = None

    async def __call__(self, staged: Staged) -> Forwarded:
        # This forward reads the previous step's tokens and overwrites its logits. Only the order of the
        # compute stream puts it behind that step's sample, so the sample has to be in the queue first.
        if self._sample_queued:
            await self._sample_queued.wait()
        self._sample_queued = asyncio.Event()

        def forward() -> ForwardOutputs:
            return self._models[staged.plan.model](staged.batch)

        outputs = self._device.compute(forward, staged.uploaded)
        return Forwarded(staged.plan, outputs, self._sample_queued)
