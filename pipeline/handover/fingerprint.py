"""What two engines have to share for one to go on from the other's cache."""

import asyncio
import hashlib
import json
import sys
from dataclasses import dataclass, fields

import torch

from ...models.cache.groups import AttentionSpec, CacheSpec
from ...models.kernels.layouts import BLOCK_LAYOUTS
from ...models.loading.checkpoint import Checkpoint, TensorFiles, bare_name
from ...models.step.limits import BLOCK_TOKENS
from ..runtime.core import EngineCore

# Raise it whenever a message, a slab's layout or the meaning of an option changes.
PROTOCOL = 1
FIXED_WEIGHTS = "weights that peers have compared"  # What an update is refused with.

# They say where a configuration came from, and not what it computes.
_INCIDENTAL = ("_name_or_path", "transformers_version", "dtype", "use_cache")


@dataclass(frozen=True, slots=True, kw_only=True)
class Fingerprint:
    protocol_version: str
    weights: str
    configuration: str
    tokenizer: str
    dtype: str
    quantize: str
    cache_layout: str
    # These two may differ, and then so may the last bits of an answer.
    kernels: str
    instruction_level: str

    def mismatch(self, other: "Fingerprint") -> str | None:
        """Names all that keeps the two from working together."""
        names = [field.name for field in fields(self) if field.name not in ("kernels", "instruction_level")]
        return self._differences(other, names + ([] if other.kernels in BLOCK_LAYOUTS else ["kernels"]))

    def difference(self, other: "Fingerprint") -> str | None:
        return self._differences(other, ["kernels", "instruction_level"])

    def _differences(self, other: "Fingerprint", names: list[str]) -> str | None:
        pairs = ((name, getattr(self, name), getattr(other, name)) for name in names)
        differing = [(name, own, theirs[:200]) for name, own, theirs in pairs if own != theirs]
        found = [f"{name} ({own!r} here, {theirs!r} there)" for name, own, theirs in differing]
        return f"the peers differ in {', '.join(found)}" if found else None


async def fingerprint_of(core: EngineCore) -> Fingerprint:
    """Reads the whole checkpoint again, off the event loop."""
    loaded, model = core.loaded, core.loaded.runner.model
    groups = (f"{model.layers_of(spec)} layers of {_describe(spec)}" for spec in model.cache_specs)
    config, tokenizer = loaded.checkpoint.config.to_dict(), loaded.tokenizer
    essential = {name: value for name, value in config.items() if name not in _INCIDENTAL}
    return Fingerprint(
        protocol_version=str(PROTOCOL),
        weights=await asyncio.to_thread(_hash_weights, loaded.checkpoint),
        configuration=_digest([essential, sorted(loaded.checkpoint.eos_token_ids)]),
        tokenizer=await core.admitter.run(lambda _: _digest(tokenizer.backend.get_vocab()))
        if tokenizer
        else "none",
        dtype=loaded.info.dtype,
        quantize=loaded.info.quantize or "none",
        cache_layout="; ".join([f"{sys.byteorder}-endian blocks of {BLOCK_TOKENS}", *groups]),
        kernels=loaded.info.kernels,
        instruction_level=loaded.info.instruction_level or "none",
    )


def _describe(spec: CacheSpec) -> str:
    if isinstance(spec, AttentionSpec):
        return f"{spec.heads.keys} x {spec.heads.size}" + (f" within {spec.window}" if spec.window else "")
    return f"{spec.floats} floats"


def _hash_weights(checkpoint: Checkpoint) -> str:
    """Hashes tensor by tensor, so that it does not matter how they are spread over files."""
    digest, tensors = hashlib.sha256(), TensorFiles(checkpoint.folder)
    for name in sorted(tensors, key=bare_name):
        tensor = tensors[name]
        digest.update(f"{bare_name(name)} {tensor.dtype} {list(tensor.shape)}".encode())
        digest.update(tensor.reshape(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()[:16]


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()[:16]
