"""The kernel sets under test, and the means to run one case on any of them and on the oracle.

A case is a function of a `Bench`. A new kernel set joins every case by an entry in `KERNEL_SETS`.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch

from headrace.models.architectures import ARCHITECTURES
from headrace.models.devices.interface import Buffer
from headrace.models.kernels.native import NativeKernels, supported_levels
from headrace.models.kernels.reference import ReferenceKernels
from headrace.models.layers import DeltaRule, Experts, Norm, Router
from headrace.models.quantization.formats import Unquantized
from headrace.models.step.batch import batch_words, write_batch
from headrace.models.step.limits import StepLimits
from headrace.models.step.records import DRAW, DRAW_WORDS, SAMPLE, SAMPLE_WORDS
from headrace.models.step.row import Row
from support.interpreter import HAS_TRITON, INTERPRETED, TRITON_DEVICE

DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}
_NEUTRAL_DRAW = dict.fromkeys(DRAW.names, 0) | {"token": -1, "temperature": 1, "top_p": 1}


@dataclass(frozen=True)
class KernelSet:
    name: str
    make: Callable  # (dtype, threads, cache_dtype) -> Kernels
    float32_activations: bool  # Otherwise they have the weights' dtype.
    batch_invariant: bool  # A row's bits depend on neither its neighbours nor the thread count.
    dtypes: tuple = (torch.float32, torch.bfloat16)
    interpreted: bool = False  # And so slow that costly cases limit it, with the mark `interpreted_in`.

    def __str__(self):
        return self.name

    def bench(self, dtype=torch.float32, threads=2, cache_dtype=None):
        kernels = self.make(dtype, threads, cache_dtype)
        return Bench(kernels, torch.float32 if self.float32_activations else dtype)


REFERENCE = KernelSet(
    "reference",
    lambda dtype, threads, cache_dtype: ReferenceKernels(torch.device("cpu"), dtype, cache_dtype),
    float32_activations=False,
    batch_invariant=False,
)
KERNEL_SETS = [
    KernelSet(level, partial(NativeKernels, level), float32_activations=True, batch_invariant=True)
    for level in supported_levels()
]


def _triton_kernels(dtype, threads, cache_dtype):
    from headrace.models.kernels.triton.kernels import TritonKernels

    # cuBLAS may otherwise round partial sums to 16 bits, and the cases count their roundings.
    torch.backends.cuda.matmul.allow_fp16_reduced_precision_reduction = False
    torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction = False
    return TritonKernels(TRITON_DEVICE, dtype, cache_dtype)


TRITON = KernelSet(
    "triton",
    _triton_kernels,
    float32_activations=False,
    batch_invariant=False,
    # The interpreter computes bfloat16 wrongly.
    dtypes=(torch.float32, torch.float16) if INTERPRETED else tuple(DTYPES.values()),
    interpreted=INTERPRETED,
)
KERNEL_SETS += [TRITON] if HAS_TRITON else []
INVARIANT_SETS = [each for each in KERNEL_SETS if each.batch_invariant]


class Bench:
    """Puts float32 CPU tensors in the form that a kernel set takes."""

    def __init__(self, kernels, activation_dtype):
        self.kernels = kernels
        self._activation_dtype = activation_dtype

    def put(self, tensor, dtype=None):
        return None if tensor is None else tensor.to(self.kernels.device, dtype, copy=True)

    def activations(self, x):
        return self.put(x, self._activation_dtype)

    def matrices(self, weights, weight_format=None, **fields):
        """They are unquantised in the set's dtype, unless a format is given."""
        weight_format = weight_format or Unquantized(self.kernels.dtype)
        count, columns, depth = weights.shape
        empty = self.kernels.new_matrices(weight_format, columns, depth, count)
        matrices = tuple(replace(matrix, **fields) for matrix in empty)
        for matrix, weight in zip(matrices, weights, strict=True):
            self.kernels.fill(matrix, weight_format.encode(weight))
        return matrices

    def matrix(self, weight, bias=None, **fields):
        return self.matrices(weight[None], bias=self.put(bias), **fields)[0]

    def decoder(self, config, context, choose_format=None):
        choose_format = choose_format or (lambda name, depth: Unquantized(self.kernels.dtype))
        return ARCHITECTURES[config.model_type](config, self.kernels, context, choose_format)

    def table(self, rows):
        return self.matrix(rows, table=True)

    def norm(self, width, *, bias=False, seed=0):
        weight, shift = noise(2, width, seed=seed) / 4
        return Norm(weight=self.put(1 + weight), bias=self.put(shift) if bias else None, epsilon=1e-2)

    def experts(self, count, hidden, inner, *, biased=False, **routing):
        def matrices(columns, depth, **activation):
            return self.matrices(noise(count, columns, depth, seed=depth) / 8, **activation)

        bias = self.put(noise(count, seed=4) / 4) if biased else None
        router = Router(weight=self.put(noise(count, hidden, seed=3) / 7), bias=bias, **routing)
        up = matrices(2 * inner, hidden, activation="silu", gated=True)
        return Experts(router=router, up=up, down=matrices(hidden, inner))

    def delta_rule(self, heads, taps):
        rate, bias = noise(2, heads.values, seed=1)
        return DeltaRule(
            heads=heads,
            filter=self.put(noise(taps, heads.channels, seed=2)),
            decay_rate=self.put(rate - 2),
            decay_bias=self.put(bias),
            norm=self.norm(heads.value_size),
        )

    def batch(self, rows, *, logit_tokens=(), copies=(), previous=(0,)):
        tokens = sum(len(row.token_ids) for row in rows)
        limits = StepLimits(
            hidden=max((span.vectors.shape[1] for row in rows for span in row.spans), default=0),
            tokens=tokens,
            rows=tokens + len(copies),
            context=16 * max(len(row.tables[0]) for row in rows),
        )
        host = np.zeros(batch_words(limits), np.int32)
        buffer = Buffer(host, self.put(torch.from_numpy(host)))
        samples = torch.zeros(len(previous), SAMPLE_WORDS, dtype=torch.int32)
        samples[:, 0] = torch.tensor(previous)
        batch, _ = write_batch(buffer, rows, logit_tokens, [copies], self.put(samples))
        buffer.device.copy_(torch.from_numpy(host))
        return batch

    def sample(self, logits, draws, processed=None):
        """SAMPLE records for DRAW records."""
        words = self.put(torch.from_numpy(draws.view(np.int32)).view(-1, DRAW_WORDS))
        samples = self.put(torch.zeros(len(draws), SAMPLE_WORDS, dtype=torch.int32))
        processed = self.put(logits if processed is None else processed)
        self.kernels.sample(self.activations(logits), processed, words, samples)
        return samples.cpu().numpy().view(SAMPLE)[:, 0]


def new_row(start, token_ids, blocks, spans=()):
    """A row of a model with one cache group."""
    return Row(start, token_ids, (blocks,), spans)


def draws(count, **fields):
    """DRAW records. A field is one value for all, or one for each."""
    records = np.zeros(count, DRAW)
    for name, value in (_NEUTRAL_DRAW | fields).items():
        records[name] = value
    return records


def noise(*shape, seed=0):
    """Normal values that bfloat16 holds exactly, so that every set starts from the same numbers."""
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).bfloat16().float()


def factors(*shape, seed=0):
    """Noise that 16-bit fixed point holds exactly too, so that no level rounds a product's operands."""
    return (noise(*shape, seed=seed) * 512).round() / 512


def assert_rows_close(found, expected, *, roundings=0):
    """Each row is off by no more than float32's summation, or so many roundings to 16 bits, can explain.

    The measure is the row's largest error over its largest value.
    """
    assert found.shape == expected.shape
    error = (found.cpu().float() - expected).abs().amax(-1) / expected.abs().amax(-1)
    rounding = 2**-11 if found.dtype == torch.float16 else 2**-8
    assert error.max() <= 2e-5 + roundings * rounding, f"row {error.argmax()} is off by {error.max():.2e}"
