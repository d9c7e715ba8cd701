"""The admitter runs admission off the event loop, on the thread that the tokenizer belongs to."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, TypeVar

import anyio

from ...stages.requests.config import GenerationConfig
from ...stages.requests.request import AdmittedRequest
from ..admission.admission import Admission
from ..admission.prompts.reader import Prompt
from .mailbox import check_loop

if TYPE_CHECKING:
    from ..admission.prompts.image_features import ImageFeatures

T = TypeVar("T")


class Admitter:
    def __init__(
        self, admission: Admission, images: "ImageFeatures | None", check_running: Callable[[], None]
    ) -> None:
        self._admission = admission
        self._images = images
        self._check_running = check_running
        self._loop = asyncio.get_running_loop()
        # With one thread, requests reach the scheduler in the order in which they were made.
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="headrace-admission")
        self._encoding: set[anyio.CancelScope] = set()  # Admissions with images, which may take seconds.

    async def run(self, work: Callable[[Admission], T]) -> T:
        def checked() -> T:
            self._check_running()  # Or closing would wait for every queued prompt to be tokenized.
            return work(self._admission)

        self._check_running()
        check_loop(self._loop)
        return await self._loop.run_in_executor(self._thread, checked)

    async def admit(self, prompt: Prompt, config: GenerationConfig) -> AdmittedRequest:
        if not self._images:
            return await self.run(lambda admission: admission.admit(prompt, config))
        with anyio.CancelScope() as scope:
            self._encoding.add(scope)
            try:
                images = await self._images.open(prompt)
                request = await self.run(lambda admission: admission.admit(prompt, config, images))
                if not images:
                    return request
                self._check_running()
                await self._images.encode(images, config.cache_salt)
                return await self.run(lambda admission: admission.with_hashes(request))
            finally:
                self._encoding.remove(scope)
        self._check_running()
        raise AssertionError("only an engine that has stopped cancels an admission")

    def cancel(self) -> None:
        for scope in self._encoding:
            scope.cancel()

    async def close(self) -> None:
        """Waits for the thread, and lets go of the tokenizer and the image encoder."""
        await asyncio.to_thread(self._thread.shutdown)
        del self._admission, self._images
