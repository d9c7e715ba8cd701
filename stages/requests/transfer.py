"""A prompt's cache blocks, held while their bytes leave for another engine or arrive from one."""

import secrets
from dataclasses import dataclass, field

import anyio

from ...models.step.limits import BLOCK_TOKENS
from .request import Request


@dataclass(eq=False, slots=True)
class KVTransfer:
    """The scheduler fills it in and sets `ready`. Nobody writes to its blocks but whoever asked for it."""

    request: Request
    hashes: tuple[bytes, ...]
    ready: anyio.Event = field(default_factory=anyio.Event)
    blocks: list[list[int]] = field(default_factory=list)  # By cache group. It is empty if there is no room.
    missing: list[list[int]] = field(default_factory=list)  # The places in `blocks` that await their bytes.

    @classmethod
    def of(cls, request: Request) -> "KVTransfer":
        # The prompt's last block does not travel. It is computed where its logits are needed.
        count = (len(request.prompt) - 1) // BLOCK_TOKENS
        if request.hashes:
            return cls(request, request.hashes.blocks[:count])
        # Nothing else can hit these, and they are withdrawn once the request has its blocks.
        return cls(request, tuple(secrets.token_bytes(32) for _ in range(count)))
