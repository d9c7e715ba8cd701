"""The kernel interface over one level's extension module."""

from collections.abc import Sequence
from functools import partial
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from ...layers import Attention, AttentionHeads, DeltaRule, Experts, Matrix, Norm
from ...step.batch import Batch
from ...step.limits import BLOCK_TOKENS, StepLimits
from ..interface import Forward, ForwardOutputs
from .memory import Arena
from .recording import Recording

_NO_WINDOW = 1 << 30


class NativeKernels:
    """Activations are float32. All calls have to come from one thread at a time."""

    name = "native"
    device = torch.device("cpu")

    def __init__(self, level: str, dtype: torch.dtype, threads: int, int8: bool = False) -> None:
        self.level: str | None = level
        self.dtype = dtype
        self.storage = torch.int8 if int8 else dtype
        self._bfloat16 = dtype == torch.bfloat16
        self._native: Any = import_module(f"._{level}", __package__)
        self._pool = self._native.Pool(threads)
        self._arena = Arena()
        self._recording: Recording | None = None

    def new_matrix(self, columns: int, depth: int) -> Tensor:
        size = self._native.packed_size(self.storage != torch.float32, columns, depth)
        return self._arena.zeros(size, dtype=self.storage)

    def new_matrices(self, count: int, columns: int, depth: int) -> Sequence[Tensor]:
        return [self.new_matrix(columns, depth) for _ in range(count)]

    def fill(self, matrix: Matrix, weight: Tensor) -> None:
        weight = weight.to(self.device, self.storage).contiguous()
        self._launch(self._native.pack(self._matrix(matrix), _address(weight, self.storage)), 0)

    def block_bytes(self, heads: AttentionHeads) -> int:
        padded: int = self._heads(heads).padded()
        return 2 * BLOCK_TOKENS * heads.keys * padded * self.dtype.itemsize

    def new_cache(self, layers: int, blocks: int, heads: AttentionHeads) -> Tensor:
        return self._arena.zeros(layers, blocks, self.block_bytes(heads), dtype=torch.uint8)

    def compile(self, forward: Forward, limits: StepLimits) -> Forward:
        """Records `forward` at the largest sizes. An op reads the batch and its row count when it runs."""
        tokens, rows = (torch.empty(size, device="meta") for size in (limits.tokens, limits.rows))
        self._recording = recording = Recording(self._arena)
        try:
            outputs = forward(Batch(tokens, tokens, (), rows, rows, (), rows, rows, rows))
        finally:
            self._recording = None
        program = self._native.Program(recording.ops)

        # The default keeps alive everything whose address the program holds.
        def replay(batch: Batch, _owners: object = (forward, recording)) -> ForwardOutputs:
            self._pool.run(program, self._step(batch))
            return outputs

        return replay

    def copy_blocks(self, cache: Tensor, batch: Batch, group: int) -> None:
        op = self._native.copy_blocks(_address(cache, torch.uint8), group, len(cache), *cache.stride()[:2])
        self._launch(op, batch)

    def embed(self, batch: Batch, tokens: Matrix, positions: Matrix | None, scale: float = 1.0) -> Tensor:
        out = self._new(len(batch.token_ids), tokens.depth)
        tables = self._matrix(tokens), positions and self._matrix(positions)
        self._launch(self._native.embed(*tables, scale, _address(out)), batch)
        return out

    def linear(self, x: Tensor, matrix: Matrix) -> Tensor:
        out = self._new(len(x), matrix.width)
        self._launch(self._native.linear(self._matrix(matrix), _address(x), _address(out)), len(x))
        return out

    def add_norm(self, residual: Tensor, x: Tensor | None, norm: Norm) -> Tensor:
        rows, width = residual.shape
        out = self._new(rows, width)
        op = self._native.add_norm(self._norm(norm), _address(residual), _address(x), _address(out), width)
        self._launch(op, rows)
        return out

    def gate(self, x: Tensor, gates: Tensor) -> Tensor:
        out = self._new(*x.shape)
        self._launch(self._native.gate(_address(x), _address(gates), _address(out), x.shape[1]), len(x))
        return out

    def experts(self, x: Tensor, layer: Experts, shared: Tensor | None) -> Tensor:
        out, router = self._new(*x.shape), layer.router
        op = self._native.experts(
            self._native.Router(
                _address(router.weight),
                _address(router.bias),
                *router.weight.shape,
                router.chosen,
                router.groups,
                router.kept_groups,
                router.sigmoid,
                router.normalised,
                router.scale,
            ),
            list(map(self._matrix, layer.up)),
            list(map(self._matrix, layer.down)),
            *map(_address, (x, shared, out)),
        )
        self._launch(op, len(x))
        return out

    def delta_rule(self, x: Tensor, layer: DeltaRule, cache: Tensor, batch: Batch) -> Tensor:
        heads = layer.heads
        out = self._new(len(x), heads.value_width)
        sizes = heads.keys, heads.values, heads.key_size, heads.value_size, len(layer.filter)
        tensors = map(_address, (layer.filter, layer.decay_rate, layer.decay_bias))
        rule = self._native.DeltaRule(*sizes, *tensors, self._norm(layer.norm))
        self._launch(self._native.delta_rule(rule, layer.group, *map(_address, (cache, x, out))), batch)
        return out

    def attention(self, qkv: Tensor, layer: Attention, cache: Tensor, batch: Batch) -> Tensor:
        out = self._new(len(qkv), layer.heads.queries * layer.heads.size)
        rotation = self._native.Rotation(
            self._norm(layer.query_norm),
            self._norm(layer.key_norm),
            _address(layer.rotary),
            0 if layer.rotary is None else layer.rotary.shape[1] // 2,
        )
        op = self._native.attention(
            self._bfloat16,
            self._heads(layer.heads),
            rotation,
            layer.scale,
            min(layer.window or _NO_WINDOW, _NO_WINDOW),
            layer.group,
            _address(cache, torch.uint8),
            _address(qkv),
            _address(out),
        )
        self._launch(op, batch)
        return out

    def pick(self, x: Tensor, batch: Batch) -> Tensor:
        out = self._new(len(batch.logit_tokens), x.shape[1])
        self._launch(self._native.pick(_address(x), _address(out), x.shape[1]), batch)
        return out

    def sample(self, logits: Tensor, processed: Tensor, draws: Tensor, samples: Tensor) -> None:
        records = _address(draws, torch.int32), _address(samples, torch.int32)
        op = self._native.sample(_address(logits), _address(processed), logits.shape[1], *records)
        self._launch(op, len(draws))

    def _new(self, rows: int, width: int) -> Tensor:
        if self._recording:
            return self._recording.new(rows, width)
        return torch.empty(rows, width, dtype=torch.float32, device=self.device)

    def _launch(self, op: Any, on: Batch | int) -> None:
        """Records the op, or runs it on a batch or on a number of rows."""
        if self._recording:
            self._recording.ops.append(op)
        else:
            step = self._step(on) if isinstance(on, Batch) else self._native.Step(on)
            self._pool.run(self._native.Program([op]), step)

    def _step(self, batch: Batch) -> Any:
        words = partial(_address, dtype=torch.int32)
        groups = [
            self._native.GroupStep(words(tables), words(copies), len(copies) // 2)
            for tables, copies in zip(batch.tables, batch.copies, strict=True)
        ]
        tensors = (
            batch.token_ids,
            batch.positions,
            batch.blocks,
            batch.logit_tokens,
            batch.vectors,
            batch.previous,
        )
        return self._native.Step(len(batch.token_ids), len(batch.logit_tokens), groups, *map(words, tensors))

    def _matrix(self, matrix: Matrix) -> Any:
        data, bias = _address(matrix.data, self.storage), _address(matrix.bias)
        activation = self._native.Activation[matrix.activation or "none"]
        shape = matrix.columns, matrix.depth
        storage = _address(matrix.scales), matrix.table
        return self._native.Matrix(self._bfloat16, data, bias, *shape, activation, matrix.gated, *storage)

    def _norm(self, norm: Norm | None) -> Any:
        if norm is None:
            return self._native.Norm(0, 0, 0.0)
        return self._native.Norm(_address(norm.weight), _address(norm.bias), norm.epsilon)

    def _heads(self, heads: AttentionHeads) -> Any:
        return self._native.Heads(heads.queries, heads.keys, heads.size)


def _address(tensor: Tensor | None, dtype: torch.dtype = torch.float32) -> int:
    if tensor is None:
        return 0
    if tensor.dtype != dtype or not tensor.is_cpu or not tensor.is_contiguous():
        raise TypeError(f"a native kernel needs a contiguous {dtype} tensor on the CPU")
    return tensor.data_ptr()
