"""From a model's name and the settings to everything that the stages run on."""

import asyncio
import warnings
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass
from functools import partial

import anyio
import torch

from ..models.architectures import ARCHITECTURES
from ..models.architectures.decoder import Decoder
from ..models.checkpoint import Checkpoint, TensorFiles, open_checkpoint
from ..models.devices.cpu import CpuDevice
from ..models.devices.host import free_memory, usable_cores
from ..models.devices.interface import Device
from ..models.errors import LoadError
from ..models.kernels.interface import Kernels
from ..models.kernels.native import NativeKernels, supported_levels
from ..models.kernels.reference import ReferenceKernels
from ..models.limits import BLOCK_TOKENS, StepLimits, blocks_for
from ..models.runner import Runner, warm_up
from .admission import Admission
from .reports import EngineInfo
from .settings import Settings
from .tokenizer import Tokenizer

Progress = Callable[[str, float], None]

_USUAL_CACHE_BYTES = 4 << 30
_MOST_DEFAULT_BLOCKS = 1 << 17


@dataclass(frozen=True, slots=True)
class Loaded:
    device: Device
    runner: Runner
    admission: Admission
    info: EngineInfo


@asynccontextmanager
async def load(model: str, settings: Settings, progress: Progress) -> AsyncIterator[Loaded]:
    """All slow work happens on other threads. `progress` is called on the event loop."""
    loop = asyncio.get_running_loop()
    progress("files", 0.0)
    checkpoint = await asyncio.to_thread(open_checkpoint, model, ARCHITECTURES)
    threads = settings.threads or usable_cores()
    kernels = _choose_kernels(settings, _choose_dtype(settings, checkpoint), threads)
    # Torch's threads spin as they wait, and would take the cores from the native kernels' own.
    device = await asyncio.to_thread(CpuDevice, 1 if kernels.name == "native" else threads)
    try:

        def weights_progress(share: float) -> None:
            loop.call_soon_threadsafe(progress, "weights", share)

        runner = await device.compute(
            partial(_build_runner, checkpoint, kernels, settings, weights_progress)
        ).wait()
        progress("warm-up", 0.0)
        # Importing the tokenizer needs the GIL and warm-up does not, so they go side by side.
        tokenizer, _ = await asyncio.gather(
            asyncio.to_thread(_load_tokenizer, checkpoint), warm_up(runner, device)
        )
        info = EngineInfo(
            model=model,
            architecture=checkpoint.config.model_type,
            device=str(device.torch_device),
            dtype=str(kernels.dtype).removeprefix("torch."),
            kernels=kernels.name,
            instruction_level=kernels.level,
            threads=threads,
            vocab_size=runner.model.vocab_size,
            max_model_len=runner.limits.context,
            kv_cache_tokens=runner.blocks * BLOCK_TOKENS,
            has_chat_template=tokenizer is not None and tokenizer.has_chat_template,
        )
        progress("warm-up", 1.0)
        yield Loaded(device, runner, Admission(checkpoint, tokenizer, info, settings), info)
    finally:
        with anyio.CancelScope(shield=True):
            await asyncio.to_thread(device.close)


def _load_tokenizer(checkpoint: Checkpoint) -> Tokenizer | None:
    return Tokenizer(checkpoint.folder) if Tokenizer.exists_in(checkpoint.folder) else None


def _choose_dtype(settings: Settings, checkpoint: Checkpoint) -> torch.dtype:
    if settings.dtype != "auto":
        dtype: torch.dtype = getattr(torch, settings.dtype)
        return dtype
    return torch.bfloat16 if checkpoint.config.dtype in (torch.bfloat16, torch.float16) else torch.float32


def _choose_kernels(settings: Settings, dtype: torch.dtype, threads: int) -> Kernels:
    level = settings.instruction_level
    if settings.kernels == "reference":
        if level != "auto":
            raise LoadError("instruction_level is a setting of the native kernels, not of the reference set")
        return ReferenceKernels(torch.device("cpu"), dtype)
    if levels := supported_levels():
        if level not in ("auto", *levels):
            raise LoadError(f"instruction_level is {level!r}; this processor runs {', '.join(levels)}")
        return NativeKernels(levels[0] if level == "auto" else level, dtype, threads)
    missing = "Headrace's native kernels are not built. Install a C++20 compiler, then Headrace again."
    if settings.kernels == "native" or level != "auto":
        raise LoadError(missing)
    warnings.warn(f"{missing} Until then it runs the much slower reference kernels.", RuntimeWarning, 1)
    return ReferenceKernels(torch.device("cpu"), dtype)


def _build_runner(
    checkpoint: Checkpoint, kernels: Kernels, settings: Settings, progress: Callable[[float], None]
) -> Runner:
    architecture = ARCHITECTURES[checkpoint.config.model_type]
    longest = architecture.longest_context(checkpoint.config)
    context = settings.max_model_len or longest
    if context > longest:
        raise LoadError(f"max_model_len is {context:,}; this model takes at most {longest:,}")
    model = architecture(checkpoint.config, kernels, context)
    model.weights.load(TensorFiles(checkpoint.folder), progress)
    tokens = settings.max_step_tokens or max(512, settings.max_step_rows)
    limits = StepLimits(tokens=tokens, rows=min(settings.max_step_rows, tokens), context=context)
    return Runner(model, kernels, limits, _cache_blocks(model, settings, context))


def _cache_blocks(model: Decoder, settings: Settings, context: int) -> int:
    block_bytes = model.layer_count * model.kernels.block_bytes(model.heads)
    fitting = free_memory() // block_bytes
    if settings.kv_cache_tokens is None:
        usual = min(_USUAL_CACHE_BYTES // block_bytes, _MOST_DEFAULT_BLOCKS)
        return max(1, min(fitting // 2, max(usual, blocks_for(context))))
    if (blocks := blocks_for(settings.kv_cache_tokens)) > fitting:
        most = fitting * BLOCK_TOKENS
        raise LoadError(f"kv_cache_tokens is {settings.kv_cache_tokens:,}; the free memory holds {most:,}")
    return blocks
