"""An open engine's moving parts: the stages' task, and the requests that callers have in them."""

import asyncio
import logging
from collections.abc import AsyncIterator, Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, suppress
from dataclasses import asdict, replace
from functools import partial
from typing import Protocol, TypeVar

import anyio

from ...models.errors import LoadError
from ...models.loading.update import NewWeights
from ...stages.messages import Abort, Command, Drain, Submit
from ...stages.requests.config import GenerationConfig
from ...stages.requests.errors import EngineClosed, InvalidRequest, Overloaded, RequestTimeout
from ...stages.requests.request import Detokenizer, Request
from ...stages.requests.transfer import KVTransfer
from ..admission.prompts.reader import Prompt
from ..settings import Settings
from ..startup.loading import Loaded
from ..telemetry.events import emit, failure
from ..telemetry.logs import StatsLog, log_ending
from ..telemetry.reports import Stats
from .mailbox import Aborted, Mailbox, check_loop
from .weights import WeightUpdater
from .wiring import Pipeline

T = TypeVar("T")


class Arrival(Protocol):
    """A request that another engine has admitted, and hands over."""

    def admit(self, mailbox: Mailbox) -> Request:
        """Called on the admission thread."""

    def route(self, request: Request, mailbox: Mailbox) -> None: ...


class EngineCore:
    def __init__(self, loaded: Loaded, settings: Settings) -> None:
        self.loaded = loaded
        self.admission = loaded.admission
        self._pipeline = Pipeline(loaded.device, loaded.runner, settings, loaded.speculation)
        self._loop = asyncio.get_running_loop()
        self._max_requests = settings.max_requests
        self._places = asyncio.Semaphore(settings.max_requests)
        self._admitted: set[Mailbox] = set()  # Each holds one of the places.
        # One thread, so that requests reach the scheduler in the order in which they were made.
        self._admitter = ThreadPoolExecutor(1, thread_name_prefix="headrace-admission")
        self._weights = WeightUpdater(loaded, self._drain)
        self._drained = anyio.Event()
        self._images = loaded.images
        # Where an admitted request goes. It sets the mailbox's `abort`, and sees to its release.
        self.route: Callable[[Request, Mailbox], None] = self.submit
        self.fixed_weights = "a model with an image encoder" if loaded.images else None
        # Of admissions that may take seconds. Stopping ends them.
        self._encoding: set[anyio.CancelScope] = set()
        self._stopped = False
        self._fault: BaseException | None = None
        self._timings = self._pipeline.timings
        self._log_content = settings.log_content
        emit(logging.INFO, "engine.ready", **asdict(loaded.info))
        self._stats_log = StatsLog(self.stats, settings.stats_seconds)
        # A task of its own: a fault reaches callers as an error, and any task may close the engine.
        self._task = self._loop.create_task(self._run(), name="headrace")

    async def close(self) -> None:
        self._stop()
        self._pipeline.close()
        with anyio.CancelScope(shield=True):
            await asyncio.wait([self._task])
            await self._weights.close()
            await asyncio.to_thread(self._admitter.shutdown)
        # Streams, and the tracebacks of errors, refer to the service for as long as callers keep them.
        del self._pipeline, self._task, self._images, self.admission, self.loaded, self.route

    def stats(self) -> Stats:
        self._check_running()
        return replace(self._pipeline.stats(), weights_intact=self._weights.intact)

    async def update_weights(self, source: NewWeights, version: str | int | None) -> str | int:
        check_loop(self._loop)
        self._check_running()
        if self.fixed_weights:
            raise LoadError(f"update_weights cannot replace {self.fixed_weights}. Open a new engine.")
        return await self._weights.update(source, version)

    async def off_loop(self, work: Callable[[], T]) -> T:
        """Runs work on the admission thread, which the tokenizer belongs to."""

        def run() -> T:
            self._check_running()  # Or closing would wait for every queued prompt to be tokenized.
            return work()

        check_loop(self._loop)
        self._check_running()
        return await self._loop.run_in_executor(self._admitter, run)

    @asynccontextmanager
    async def request(
        self,
        prompt: Prompt,
        config: GenerationConfig,
        request_id: str,
        wait: bool,
        arrival: Arrival | None = None,
    ) -> AsyncIterator[Mailbox]:
        check_loop(self._loop)
        self._check_running()
        if not wait and self._places.locked():
            raise Overloaded(f"the engine has its {self._max_requests:,} requests (max_requests). Try again.")
        mailbox = Mailbox(request_id, config, self._timings, self._release)
        late = RequestTimeout(f"the request did not finish within its timeout of {config.timeout} s")
        deadline = None if config.timeout is None else self._loop.time() + config.timeout
        timer = None
        try:
            await self._enter_by(deadline, late, mailbox, self._enter(prompt, config, mailbox, arrival))
            timer = None if deadline is None else self._loop.call_at(deadline, mailbox.fail, late)
            yield mailbox
        finally:
            if timer:
                timer.cancel()
            mailbox.fail(Aborted("the request was aborted when its stream was left"))
            # A refusal is for the caller to log, who knows what else of its own request it spoils.
            if not isinstance(mailbox.error, InvalidRequest | Overloaded):
                content = {"prompt": prompt, "outputs": mailbox.texts()} if self._log_content else {}
                log_ending(mailbox, self._timings, content)

    def submit(self, request: Request, mailbox: Mailbox, transfer: KVTransfer | None = None) -> None:
        """Runs the request in this engine."""
        mailbox.abort = partial(self.send, Abort(request))
        self.send(Submit(request, transfer))

    def send(self, order: Command) -> None:
        # After a fault the queues close a moment before `_stop`, which then answers this caller too.
        with suppress(anyio.BrokenResourceError, anyio.ClosedResourceError):
            if not self._stopped:
                self._pipeline.send(order)

    async def _enter_by(
        self, deadline: float | None, late: Exception, mailbox: Mailbox, entering: Awaitable[None]
    ) -> None:
        try:
            async with asyncio.timeout_at(deadline):
                await entering
        except TimeoutError:
            mailbox.fail(late)
            raise late from None
        except Exception as error:
            mailbox.fail(error)
            raise

    async def _enter(
        self, prompt: Prompt, config: GenerationConfig, mailbox: Mailbox, arrival: Arrival | None
    ) -> None:
        await self._places.acquire()
        self._admitted.add(mailbox)
        try:
            request = await (
                self.off_loop(partial(arrival.admit, mailbox))
                if arrival
                else self._admit(prompt, config, mailbox)
            )
            mailbox.weights_version = await self._weights.enter()
            self._check_running()
        except BaseException:
            mailbox.released()
            raise
        mailbox.prompt = request.prompt
        mailbox.catalog_version = request.catalog_version
        mailbox.new_detokenizer = partial(self._new_detokenizer, request.prompt, config)
        (arrival or self).route(request, mailbox)

    async def _admit(self, prompt: Prompt, config: GenerationConfig, mailbox: Mailbox) -> Request:
        self._check_running()
        if not (images := self._images):
            return await self.off_loop(lambda: self.admission.admit(prompt, config, mailbox))
        with anyio.CancelScope() as scope:
            self._encoding.add(scope)
            try:
                pictures = await images.open(prompt)
                request = await self.off_loop(lambda: self.admission.admit(prompt, config, mailbox, pictures))
                if not pictures:
                    return request
                await images.encode(pictures, config.cache_salt)
                return await self.off_loop(lambda: self.admission.with_keys(request))
            finally:
                self._encoding.remove(scope)
        raise self._closed_error()

    def _new_detokenizer(self, prompt: tuple[int, ...], config: GenerationConfig) -> Detokenizer:
        """Mailboxes reach the tokenizer through the service, so that it goes when the engine closes."""
        return self.admission.new_detokenizer(prompt, config)

    async def _drain(self) -> None:
        self._check_running()
        self._drained = anyio.Event()
        self.send(Drain(self._drained))
        await self._drained.wait()
        self._check_running()

    def _release(self, mailbox: Mailbox) -> None:
        if mailbox in self._admitted:
            self._admitted.remove(mailbox)
            self._places.release()

    async def _run(self) -> None:
        try:
            await self._pipeline.run()
        except ExceptionGroup as faults:
            self._fault = faults.exceptions[0]
            emit(logging.ERROR, "engine.failed", **failure(self._fault))
        finally:
            self._stop()

    def _stop(self) -> None:
        """Answers every caller. Those that wait for a place get one, and find the engine stopped."""
        self._stopped = True
        self._stats_log.stop()
        for scope in self._encoding:
            scope.cancel()
        self._drained.set()
        for mailbox in list(self._admitted):
            mailbox.fail(self._closed_error())
            mailbox.released()

    def _check_running(self) -> None:
        if self._stopped:
            raise self._closed_error()

    def _closed_error(self) -> EngineClosed:
        error = EngineClosed(
            f"the engine stopped on a fault: {self._fault!r}" if self._fault else "the engine is closed"
        )
        error.__cause__ = self._fault
        return error
