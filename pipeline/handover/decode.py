"""The side that takes requests over: it fills its prefix cache from the sender, and runs them as its own."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import accumulate

import numpy as np

from ...models.errors import HeadraceError
from ...stages.messages import Discard, Reserve
from ...stages.processors.catalog.catalog import Catalog
from ...stages.requests.config import GenerationConfig
from ...stages.requests.errors import InvalidRequest, Overloaded
from ...stages.requests.input_embedding import InputEmbedding
from ...stages.requests.request import Delta, Finish, Request
from ...stages.requests.transfer import KVTransfer
from ..engine import Engine, service_of
from ..runtime.core import EngineCore
from ..runtime.mailbox import Mailbox
from .blocks import Blocks
from .catalogs import ReceivedCatalogs
from .fingerprint import Fingerprint
from .messages import BlocksWanted, Downlink, Offer, Progress
from .pieces import receive_whole
from .resume import restored


class DecodeSide:
    def __init__(self, engine: Engine, fingerprint: Fingerprint) -> None:
        self.fingerprint = fingerprint
        self._info = engine.info
        self._service = service_of(engine)
        self._blocks = Blocks(self._service.loaded.runner)
        self._catalogs = ReceivedCatalogs(self._service.admission.catalogs)

    async def serve(self, offer: Offer, link: Downlink) -> None:
        """Returns when the request has ended. A full engine raises `Overloaded`. Cancelling aborts it."""
        if mismatch := self.fingerprint.mismatch(offer.sender):
            raise InvalidRequest(mismatch)
        embeddings = tuple(await self._receive_spans(offer, link))
        config = offer.config.model_copy(update={"input_embeddings": embeddings})
        catalog = await self._catalogs.get(offer.catalog_version, link) if offer.catalog_version else None
        arrival = _Arrival(self._service, offer, config, catalog)
        async with self._service.request(offer.prompt, config, offer.request_id, False, arrival) as mailbox:
            try:
                await self._unload(arrival.transfer, mailbox, link, offer.sender.kernels)
            except HeadraceError as error:
                mailbox.fail(error)  # Or the log would call it aborted.
                raise
            await _report(mailbox, link)

    async def _receive_spans(self, offer: Offer, link: Downlink) -> Iterator[InputEmbedding]:
        if not offer.spans:
            return iter(())
        starts, lengths = zip(*offer.spans, strict=True)
        rows, width = sum(lengths), self._info.hidden_size
        if min(lengths) < 1 or rows > min(len(offer.prompt), self._info.max_model_len):
            raise InvalidRequest("the spans have to have vectors, and to fit the prompt and the context")
        data = await receive_whole(link, "the spans", size := 4 * rows * width)
        if len(data) != size:
            raise InvalidRequest(f"{len(data):,} bytes have come for the spans, which take {size:,}")
        vectors = np.frombuffer(data, np.float32).reshape(rows, width)
        return map(InputEmbedding, starts, np.split(vectors, list(accumulate(lengths[:-1]))))

    async def _unload(self, transfer: KVTransfer, mailbox: Mailbox, link: Downlink, kernels: str) -> None:
        """Has the parcel's blocks written, and then lets its request run."""

        def check_held() -> None:
            if mailbox.error:
                raise mailbox.error

        async def receive() -> bytes:
            piece = await link.receive()
            check_held()
            return piece

        await transfer.ready.wait()
        check_held()
        if not transfer.blocks:
            raise Overloaded("the cache has no room for the request now (kv_cache_tokens)")
        await link.send(BlocksWanted(transfer.missing))
        await self._blocks.write(transfer, receive, kernels)
        check_held()
        self._service.submit(transfer.request, mailbox, transfer)


@dataclass
class _Arrival:
    service: EngineCore
    offer: Offer
    config: GenerationConfig
    catalog: Catalog | None

    def admit(self, mailbox: Mailbox) -> Request:
        admission, offer, config = self.service.admission, self.offer, self.config
        if config.prompt_logprobs:
            raise InvalidRequest("prompt_logprobs is for the prefill side to answer", "prompt_logprobs")
        catalog = None if config.catalog is None else self.catalog or admission.catalogs.find(config.catalog)
        expanded = admission.prompts.expand(admission.prompts.token_ids(offer.prompt, config), config, ())
        request = admission.with_keys(admission.build(expanded, offer.chat, catalog, config, mailbox))
        _check_past(offer, request)
        for output in offer.outputs.values():
            admission.prompts.check_ids("outputs", output)
        return restored(request, offer.outputs, offer.ended)

    def route(self, request: Request, mailbox: Mailbox) -> None:
        self.transfer = transfer = KVTransfer.of(request)
        for index in request.past.ended:
            mailbox.generated(index, Delta(ending=Finish("stop")))
        mailbox.unread_updates()  # The sender has those endings.

        def abort() -> None:
            self.service.send(Discard(transfer))
            transfer.ready.set()
            mailbox.released()

        mailbox.abort = abort
        self.service.send(Reserve(transfer))


def _check_past(offer: Offer, request: Request) -> None:
    sequences = set(range(0 if request.config.beam_search else request.config.num_return_sequences))
    if not offer.outputs.keys() <= sequences or (offer.ended and not offer.ended < sequences):
        raise InvalidRequest("outputs have to be of the request's sequences, and one has to go on", "outputs")
    for index, output in offer.outputs.items():
        if len(output) > request.max_new_tokens - (index not in offer.ended):
            raise InvalidRequest(
                f"output {index} has {len(output):,} tokens, and no room for more", "outputs"
            )


async def _report(mailbox: Mailbox, link: Downlink) -> None:
    """While a send waits, the updates behind it merge."""
    first = True
    while (update := await mailbox.next_update()) or first:  # A search may find nothing.
        states = mailbox.hidden_states if first else None
        updates = [update, *mailbox.unread_updates()] if update else []
        await link.send(Progress(updates, None if states is None else states.numpy()))
        first = False
