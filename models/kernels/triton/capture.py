"""Captures work in CUDA graphs."""

import gc
import threading
from collections.abc import Callable

import torch

from ..interface import ForwardOutputs

# Torch allows one capture at a time in a process, and each engine has a thread of its own.
_CAPTURING = threading.Lock()


class CudaCapture:
    """Its graphs share their memory, so they have to replay one at a time."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        # Torch deals out 32 streams of each priority in turn. One of the usual priority could be the very
        # stream that another engine or the host is using, whose work would then be captured and not run.
        self._stream = torch.cuda.Stream(device, priority=-1)  # type: ignore[no-untyped-call]
        self._pool = torch.cuda.graph_pool_handle()
        # If the collector came upon a closed engine's graphs during a capture, freeing them would break it.
        gc.collect()

    def __call__(self, work: Callable[[], ForwardOutputs]) -> Callable[[], ForwardOutputs]:
        graph = torch.cuda.CUDAGraph()
        with _CAPTURING, torch.cuda.device(self._device):
            # A first run loads the kernels and gives cuBLAS its workspace on this stream.
            self._stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(self._stream):
                work()
            # Thread-local, because other threads go on using CUDA meanwhile.
            with torch.cuda.graph(graph, self._pool, self._stream, capture_error_mode="thread_local"):
                outputs = work()

        def replay() -> ForwardOutputs:
            graph.replay()
            return outputs

        return replay
