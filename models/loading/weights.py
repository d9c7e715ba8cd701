"""An architecture declares its weights here. Each is allocated at once, and filled when the model loads."""

import math
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from itertools import groupby

import torch
from torch import Tensor

from ..errors import LoadError
from ..kernels.interface import Kernels
from ..layers import Activation, Linear, Matrix, Norm, SplitMatrix
from ..quantization.blocks import Blocks
from ..quantization.formats import ChooseFormat, Quantizer, Unquantized, WeightFormat
from ..quantization.saved import QuantizedTensor, Saved, as_floats
from .checkpoint import BareTensors
from .digest import tensor_digest, value_digest
from .joiner import Joiner

Shapes = Mapping[str, tuple[int, ...]]
Parts = Mapping[str, int]  # These are layers of the same input, each with its width.
# It fills a parameter from a saved tensor, and returns what it stored, before any packing.
Fill = Callable[[Saved], Sequence[Tensor]]

_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
# Older checkpoints hold these masks and frequencies, which follow from the configuration.
_DERIVED = (".attn.bias", ".attn.masked_bias", "rotary_emb.inv_freq")


class Weights:
    def __init__(self, kernels: Kernels, choose_format: ChooseFormat) -> None:
        # This hashes the values that were stored, so neither their files nor their saved dtype count.
        self.digest = ""
        self._filled = False
        self._kernels = kernels
        self._choose_format = choose_format
        self._first_tensors: dict[int, str] = {}  # The keys are the ids of matrices.
        self._formats: dict[str, WeightFormat] = {}  # These tensors fill matrices of those formats.
        self._parameters: list[tuple[Shapes, Fill]] = []
        self._ties: dict[str, str] = {}  # It maps a tensor that may be left out to the one that it repeats.
        self._allowed: tuple[str, ...] = ()

    @property
    def size(self) -> int:
        """How many numbers the parameters have."""
        return sum(math.prod(shape) for shapes, _ in self._parameters for shape in shapes.values())

    def matrix(
        self,
        parts: Parts,
        depth: int,
        *,
        bias: bool = False,
        gate: Activation | None = None,
        keep: Tensor | None = None,
    ) -> Linear:
        """Fuses one or more layers into a matrix.

        With a `gate` there are two parts: the first is activated, and multiplied by the second. `keep`
        lists the columns to take in rising order, if not all.
        """
        runs, start, matrices = self._runs(parts, depth), 0, []
        for format, run in runs:
            end = start + sum(run.values())
            own = None if keep is None else keep[(start <= keep) & (keep < end)] - start
            (matrix,) = self._allocate(format, end - start if own is None else len(own), depth)
            if bias:
                matrix = replace(matrix, bias=self._bias(run, matrix.columns, own))
            matrices.append(self._declared(matrix if len(runs) > 1 else _gated(matrix, gate), run, own))
            start = end
        return _fused(matrices, gate)

    def table(self, name: str, rows: int, width: int) -> Matrix:
        """Declares an embedding table, which may also serve as a matrix."""
        (matrix,) = self._allocate(self._choose_format(name, width), rows, width)
        if matrix.order is not None:
            raise LoadError(
                f"the embedding {name!r} is quantised in activation order, which is not supported"
            )
        return self._declared(replace(matrix, table=True), {name: rows})

    def matrices(
        self, experts: Sequence[Parts], depth: int, *, gate: Activation | None = None
    ) -> tuple[Linear, ...]:
        """Declares the same matrix of each expert, from its parts."""
        runs = [self._runs(parts, depth) for parts in experts]
        for parts, own in zip(experts, runs, strict=True):
            if [format for format, _ in own] != [format for format, _ in runs[0]]:
                problem = f"{next(iter(parts))!r} is quantised in another way than {next(iter(experts[0]))!r}"
                raise LoadError(f"{problem}. A layer's experts need the same formats.")
        allocated = [self._allocate(each, sum(run.values()), depth, len(experts)) for each, run in runs[0]]
        declared = []
        for own, *matrices in zip(runs, *allocated, strict=True):
            matrices = matrices if len(own) > 1 else [_gated(matrices[0], gate)]
            pairs = zip(matrices, own, strict=True)
            declared.append(_fused([self._declared(matrix, run) for matrix, (_, run) in pairs], gate))
        return tuple(declared)

    def tied(self, name: str, matrix: Matrix) -> Matrix:
        """Declares a layer that shares `matrix`. A checkpoint leaves it out, or holds a copy."""
        self._ties[f"{name}.weight"] = self._first_tensors[id(matrix)]
        return matrix

    def transposed_matrix(
        self, name: str, columns: int, depth: int, activation: Activation | None = None
    ) -> Matrix:
        """Declares a matrix that has a bias and is saved as [depth, columns]."""
        (matrix,) = self._allocate(self._choose_format(name, depth), columns, depth)
        matrix = replace(matrix, bias=self.tensor(f"{name}.bias", columns), activation=activation)
        self._formats[f"{name}.weight"] = matrix.format
        self._add({f"{name}.weight": (depth, columns)}, lambda weight: self._store(matrix, weight.T))
        return matrix

    def halves(self, name: str, columns: int, depth: int) -> list[Matrix]:
        """Declares a layer over two joined inputs of `depth` each, as a matrix for each input."""
        format = self._choose_format(name, depth)
        # A checkpoint's groups may straddle the cut, so its own format is not kept.
        format = format if isinstance(format, Quantizer) else Unquantized(self._kernels.dtype)
        matrices = self._allocate(format, columns, depth, 2)

        def fill(weight: Saved) -> list[Tensor]:
            first, second = as_floats(weight).chunk(2, 1)
            return self._store(matrices[0], first) + self._store(matrices[1], second)

        self._add({f"{name}.weight": (columns, 2 * depth)}, fill)
        return matrices

    def norm(self, name: str, width: int, epsilon: float, *, bias: bool = False, offset: float = 0) -> Norm:
        """`offset` is added to the saved weight."""
        weight = self._floats(width)
        self._add({f"{name}.weight": (width,)}, lambda saved: [weight.copy_(as_floats(saved)).add_(offset)])
        return Norm(weight=weight, bias=self.tensor(f"{name}.bias", width) if bias else None, epsilon=epsilon)

    def tensor(self, name: str, *shape: int) -> Tensor:
        """Declares a float32 tensor that keeps its saved shape."""
        tensor = self._floats(*shape)
        self._add({name: shape}, lambda saved: [tensor.copy_(as_floats(saved))])
        return tensor

    def filter(self, name: str, channels: int, taps: int) -> Tensor:
        """Declares a depthwise convolution's weight, as [taps, channels] in float32."""
        tensor = self._floats(taps, channels)
        self._add(
            {f"{name}.weight": (channels, 1, taps)}, lambda saved: [tensor.T[:, None].copy_(as_floats(saved))]
        )
        return tensor

    def allow(self, prefix: str) -> None:
        """Lets a checkpoint hold tensors with this prefix, of a part that the model does not run."""
        self._allowed += (prefix,)

    def load(self, tensors: Mapping[str, Saved], progress: Callable[[float], None]) -> None:
        """Checks every name and shape, then fills the parameters in place."""
        if unused := self.check(tensors):
            message = f"the configuration leaves {len(unused)} saved tensors unused, such as {unused[0]!r}"
            warnings.warn(message, RuntimeWarning, 1)
        self.fill(tensors, progress)

    def fill(self, tensors: Mapping[str, Saved], progress: Callable[[float], None]) -> None:
        """Fills the parameters from tensors that have passed `check`."""
        sources, joiner, digests = BareTensors(tensors), Joiner(), []
        # Only a fingerprint needs the digest of an update, whose tensors may lie on a GPU.
        hashed = self._kernels.arithmetic is not None or not self._filled
        for done, (shapes, fill) in enumerate(self._parameters, 1):
            stored = fill(joiner.join([sources[name] for name in shapes]))
            if hashed:
                digests.append([*shapes, *map(tensor_digest, stored)])
            del stored  # It would still be held while the next parameter is read.
            progress(done / len(self._parameters))
        self.digest, self._filled = value_digest(digests) if hashed else "", True

    def check(self, tensors: Mapping[str, Saved]) -> list[str]:
        """Raises unless the tensors fill every parameter. Returns the names of those that are left over."""
        sources = BareTensors(tensors)
        given = sources.given_name
        shapes = {name: shape for parts, _ in self._parameters for name, shape in parts.items()}
        for name, shape in shapes.items():
            if name not in sources.places:
                raise LoadError(f"the checkpoint has no tensor {name!r}, which its configuration needs")
            tensor = sources[name]
            found = tuple(tensor.shape)
            if found != shape:
                which = repr(given(name)) if given(name).endswith(name) else f"{name!r} in {given(name)!r}"
                raise LoadError(f"tensor {which} is {found}; the configuration makes it {shape}")
            _check_format(given(name), tensor, self._formats.get(name))
        for name, source in self._ties.items():
            if name in sources.places and not torch.equal(
                as_floats(sources[name]), as_floats(sources[source])
            ):
                raise LoadError(
                    f"tensor {given(name)!r} differs from {given(source)!r}, to which the configuration "
                    "ties it. Set tie_word_embeddings to false in config.json."
                )
        spare = sources.places.keys() - shapes.keys() - self._ties.keys()
        # AutoGPTQ gives every layer a bias, of zeros where it had none.
        spare -= {name for name in spare if name.endswith(".bias") and not as_floats(sources[name]).any()}
        unused = (name for name in spare if not name.endswith(_DERIVED))
        return sorted({given(name) for name in unused if not name.startswith(self._allowed)})

    def _add(self, shapes: Shapes, fill: Fill) -> None:
        """Declares a parameter. `fill` will get the tensors of these names, joined along their first axis."""
        self._parameters.append((shapes, fill))

    def _runs(self, parts: Parts, depth: int) -> list[tuple[WeightFormat, Parts]]:
        """Groups the neighbours that can share a matrix. A reordered layer has an order of its own."""
        runs: list[tuple[WeightFormat, Parts]] = []
        for format, same in groupby(parts, lambda name: self._choose_format(name, depth)):
            names = list(same)
            together = [[name] for name in names] if _is_reordered(format) else [names]
            runs += [(format, {name: parts[name] for name in each}) for each in together]
        return runs

    def _allocate(self, format: WeightFormat, columns: int, depth: int, count: int = 1) -> list[Matrix]:
        matrices = self._kernels.new_matrices(format, columns, depth, count)
        if not _is_reordered(format):
            return matrices
        orders = torch.zeros(count, depth, dtype=torch.int32, device=self._kernels.device)
        return [replace(matrix, order=order) for matrix, order in zip(matrices, orders, strict=True)]

    def _bias(self, parts: Parts, columns: int, keep: Tensor | None) -> Tensor:
        vector = self._floats(columns)
        shapes = {f"{name}.bias": (width,) for name, width in parts.items()}
        self._add(shapes, lambda joined: [vector.copy_(as_floats(_kept(joined, keep)))])
        return vector

    def _declared(self, matrix: Matrix, parts: Parts, keep: Tensor | None = None) -> Matrix:
        shapes = {f"{name}.weight": (columns, matrix.depth) for name, columns in parts.items()}
        self._add(shapes, lambda weight: self._store(matrix, _kept(weight, keep)))
        self._formats |= dict.fromkeys(shapes, matrix.format)
        self._first_tensors[id(matrix)] = next(iter(shapes))
        return matrix

    def _store(self, matrix: Matrix, weight: Saved) -> list[Tensor]:
        orders = []
        if isinstance(weight, Tensor):
            assert isinstance(matrix.format, Quantizer)  # `check` has seen to that.
            encoded = matrix.format.encode(weight)
        else:
            encoded = weight.read()
            if weight.read_order and matrix.order is not None:
                orders.append(matrix.order.copy_(weight.read_order()))
        self._kernels.fill(matrix, encoded)
        return [*encoded.values(), *orders]

    def _floats(self, *shape: int) -> Tensor:
        return torch.empty(shape, dtype=torch.float32, device=self._kernels.device)


def _check_format(name: str, tensor: Saved, format: WeightFormat | None) -> None:
    """`format` is that of the matrix which the tensor fills, if it fills one."""
    if isinstance(tensor, QuantizedTensor):
        fits = format in (None, tensor.format)
    elif tensor.dtype not in _DTYPES:
        raise LoadError(f"tensor {name!r} is {tensor.dtype}, but the configuration does not quantise it")
    else:
        fits = format is None or isinstance(format, Quantizer)
    if not fits:
        found = tensor.format if isinstance(tensor, QuantizedTensor) else tensor.dtype
        remedy = "Give weights that are quantised in the same way, or open a new engine."
        raise LoadError(f"tensor {name!r} is {found}, and the engine holds it as {format}. {remedy}")


def _is_reordered(format: WeightFormat) -> bool:
    return isinstance(format, Blocks) and format.reordered


def _gated(matrix: Matrix, gate: Activation | None) -> Matrix:
    return replace(matrix, activation=gate, gated=gate is not None)


def _fused(parts: Sequence[Matrix], gate: Activation | None) -> Linear:
    if len(parts) == 1:
        return parts[0]
    return SplitMatrix(parts=tuple(parts), activation=gate, gated=gate is not None)


def _kept(joined: Saved, keep: Tensor | None) -> Saved:
    return joined if keep is None else joined[keep]
