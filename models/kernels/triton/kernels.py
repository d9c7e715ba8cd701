"""The kernel interface over cuBLAS, the Triton kernels and CUDA graphs."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from ...layers import Attention, AttentionHeads, DeltaRule, Experts, Matrix, Norm
from ...step.batch import Batch
from ...step.limits import BLOCK_TOKENS, StepLimits
from ..interface import Forward
from . import int8, paging, rowwise, sampling
from .attention import attend
from .capture import CudaCapture
from .delta import delta_rule
from .experts import mix_experts
from .graphs import DecodeGraphs


class TritonKernels:
    """Activations have the weights' dtype. Work goes to the current stream, and no kernel waits for it.

    On the CPU the kernels run under Triton's interpreter, which TRITON_INTERPRET=1 turns on.
    """

    name = "triton"
    level: str | None = None

    def __init__(self, device: torch.device, dtype: torch.dtype, int8: bool = False) -> None:
        self.device = device
        self.dtype = dtype
        self.storage = torch.int8 if int8 else dtype
        self._on_gpu = device.type == "cuda"
        self._processors = (
            torch.cuda.get_device_properties(device).multi_processor_count if self._on_gpu else 2
        )

    def new_matrix(self, columns: int, depth: int) -> Tensor:
        return torch.empty(columns, depth, dtype=self.storage, device=self.device)

    def new_matrices(self, count: int, columns: int, depth: int) -> Sequence[Tensor]:
        return torch.empty(count, columns, depth, dtype=self.storage, device=self.device).unbind()

    def fill(self, matrix: Matrix, weight: Tensor) -> None:
        matrix.data.copy_(weight)

    def block_bytes(self, heads: AttentionHeads) -> int:
        return 2 * BLOCK_TOKENS * heads.keys * heads.size * self.dtype.itemsize

    def new_cache(self, layers: int, blocks: int, heads: AttentionHeads) -> Tensor:
        shape = (layers, 1 + blocks, 2, heads.keys, BLOCK_TOKENS, heads.size)
        # The view starts after each layer's spare block, which makes that one block -1.
        return torch.zeros(shape, dtype=self.dtype, device=self.device)[:, 1:]

    def compile(self, forward: Forward, limits: StepLimits) -> Forward:
        if not self._on_gpu:
            return forward
        return DecodeGraphs(forward, limits, self.device, CudaCapture(self.device))

    def copy_blocks(self, cache: Tensor, batch: Batch, group: int) -> None:
        paging.copy_blocks(cache, batch.copies[group])

    def embed(self, batch: Batch, tokens: Matrix, positions: Matrix | None, scale: float = 1.0) -> Tensor:
        return rowwise.embed(batch, tokens, positions, scale)

    def linear(self, x: Tensor, matrix: Matrix) -> Tensor:
        if matrix.scales is None:
            x = functional.linear(x, matrix.data, None if matrix.bias is None else matrix.bias.to(self.dtype))
        else:
            x = int8.multiply(x, matrix)
        return rowwise.activate(x, matrix) if matrix.activation else x

    def add_norm(self, residual: Tensor, x: Tensor | None, norm: Norm) -> Tensor:
        return rowwise.add_norm(residual, x, norm, self.dtype)

    def gate(self, x: Tensor, gates: Tensor) -> Tensor:
        return (x * gates.float().sigmoid()).to(self.dtype)

    def experts(self, x: Tensor, layer: Experts, shared: Tensor | None) -> Tensor:
        return mix_experts(x, layer, shared)

    def delta_rule(self, x: Tensor, layer: DeltaRule, cache: Tensor, batch: Batch) -> Tensor:
        return delta_rule(x, layer, cache, batch)

    def attention(self, qkv: Tensor, layer: Attention, cache: Tensor, batch: Batch) -> Tensor:
        queries = paging.rotate_and_store(qkv, layer, cache, batch)
        return attend(queries, layer, cache, batch, self._processors)

    def pick(self, x: Tensor, batch: Batch) -> Tensor:
        return x.index_select(0, batch.logit_tokens)

    def sample(self, logits: Tensor, processed: Tensor, draws: Tensor, samples: Tensor) -> None:
        sampling.sample(logits, processed, draws, samples)
