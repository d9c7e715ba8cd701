"""The `system_fingerprint`: engines that have the same one give a request the same bits."""

from ...models.architectures.decoder import Decoder
from ...models.loading.checkpoint import Checkpoint
from ...models.loading.digest import value_digest
from ...models.loading.update import ARITHMETIC_OPTIONS
from ..admission.admission import Admission


def system_fingerprint(model: Decoder, checkpoint: Checkpoint, admission: Admission) -> str | None:
    """Hashes the weights that the model holds now, with all else that decides a request's bits.

    It is None where the kernels promise nothing.
    """
    kernels = model.kernels
    if kernels.arithmetic is None:
        return None
    # Rotary scalings take their factor from the full context. The `max_model_len` setting plays no part.
    options = (*ARITHMETIC_OPTIONS, "max_position_embeddings")
    deciding = {
        "arithmetic": kernels.arithmetic,
        "dtype": kernels.dtype,
        "cache_dtype": kernels.cache_dtype,
        "weights": model.weights.digest,
        "configuration": {name: getattr(checkpoint.config, name, None) for name in options},
        "eos_token_ids": sorted(checkpoint.eos_token_ids),
        "generation_defaults": admission.configure(None, {}).given(),
    }
    return f"fp_{value_digest(deciding)}"
