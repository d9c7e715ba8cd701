"""A prompt's cache blocks, held while their bytes leave for another engine or arrive from one."""

import secrets
from dataclasses import dataclass, field

import anyio

from ...models.step.limits import BLOCK_TOKENS
from .request import Request


def boundary(request: Request) -> int:
    """The blocks of positions that travel. The rest is computed where the last token's logits are needed."""
    return (len(request.prompt) - 1) // BLOCK_TOKENS


@dataclass(eq=False, slots=True)
class KVTransfer:
    """The scheduler fills it in and sets `ready`. Nobody writes to its blocks but whoever asked for it."""

    request: Request
    keys: tuple[bytes, ...]
    ready: anyio.Event = field(default_factory=anyio.Event)
    blocks: list[list[int]] = field(default_factory=list)  # For each group. None at all if there is no room.
    missing: list[list[int]] = field(default_factory=list)  # The places in `blocks` that await their bytes.

    @classmethod
    def of(cls, request: Request) -> "KVTransfer":
        if request.hashes:
            return cls(request, request.hashes.blocks[: boundary(request)])
        # Nothing else can hit these, and they are withdrawn once the request has its blocks.
        return cls(request, tuple(secrets.token_bytes(32) for _ in range(boundary(request))))
