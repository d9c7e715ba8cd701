"""How much a step and the cache may hold."""

from functools import partial
from typing import Any

from ..models.architectures.decoder import Decoder
from ..models.devices.cuda import CudaDevice
from ..models.devices.host import free_memory
from ..models.devices.interface import Device
from ..models.errors import LoadError
from ..models.limits import BLOCK_TOKENS, StepLimits, blocks_for
from ..models.runner import Runner, warm_up
from .settings import Settings

_USUAL_CACHE_BYTES = 4 << 30  # On the CPU, whose memory the engine shares with its host.
_GPU_SHARE = 0.9  # The rest is for fragmentation, and for the tensors that logits processors make.
_MOST_DEFAULT_BLOCKS = 1 << 17
# A GPU needs more rows than a CPU before its matrix products stop waiting for the weights.
_STEP_TOKENS = {"cpu": 512, "cuda": 2048}


def step_limits(settings: Settings, device: Device, context: int, hidden: int) -> StepLimits:
    tokens = settings.max_step_tokens or max(_STEP_TOKENS[device.torch_device.type], settings.max_step_rows)
    return StepLimits(tokens=tokens, rows=min(settings.max_step_rows, tokens), context=context, hidden=hidden)


async def cache_blocks(settings: Settings, device: Device, model: Decoder, limits: StepLimits) -> int:
    block_bytes = model.layer_count * model.kernels.block_bytes(model.heads)
    if isinstance(device, CudaDevice):
        fitting = await _left_at_the_peak(device, model, limits) // block_bytes
        default = min(int(fitting * _GPU_SHARE), _MOST_DEFAULT_BLOCKS)
    else:
        fitting = free_memory() // block_bytes
        usual = min(_USUAL_CACHE_BYTES // block_bytes, _MOST_DEFAULT_BLOCKS)
        default = min(fitting // 2, max(usual, blocks_for(limits.context)))
    if settings.kv_cache_tokens is None:
        return max(1, default)
    if (blocks := blocks_for(settings.kv_cache_tokens)) > fitting:
        most = fitting * BLOCK_TOKENS
        raise LoadError(f"kv_cache_tokens is {settings.kv_cache_tokens:,}; the free memory holds {most:,}")
    return blocks


async def _left_at_the_peak(device: CudaDevice[Any], model: Decoder, limits: StepLimits) -> int:
    """Warms up with a cache of one block, and reads the free memory while the allocator still has the peak.

    That also counts what torch's own statistics miss, such as loaded kernels and instantiated graphs.
    """
    await device.compute(device.driver.release_memory).wait()
    trial = await device.compute(partial(Runner, model, model.kernels, limits, 1)).wait()
    await warm_up(trial, device)
    left = await device.compute(device.driver.free_memory).wait()
    del trial
    await device.compute(device.driver.release_memory).wait()
    return left
