"""An architecture declares its weights here. Each is allocated at once, and filled when the model loads."""

import math
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from ..errors import LoadError
from ..kernels.interface import Kernels
from ..layers import Activation, Matrix, Norm
from ..quantization.formats import ChooseFormat
from .checkpoint import BareTensors
from .digest import tensor_digest, value_digest
from .joiner import Joiner

Shapes = Mapping[str, tuple[int, ...]]
# It fills a parameter from a saved tensor, and returns what it stored, before any packing.
Fill = Callable[[Tensor], Sequence[Tensor]]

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
        self._parameters: list[tuple[Shapes, Fill]] = []
        self._ties: dict[str, str] = {}  # It maps a tensor that may be left out to the one that it repeats.
        self._allowed: tuple[str, ...] = ()

    @property
    def size(self) -> int:
        """How many numbers the parameters have."""
        return sum(math.prod(shape) for shapes, _ in self._parameters for shape in shapes.values())

    def matrix(
        self,
        parts: Mapping[str, int],
        depth: int,
        *,
        bias: bool = False,
        gate: Activation | None = None,
        keep: Tensor | None = None,
    ) -> Matrix:
        """Fuses one or more layers of the same input into a matrix; `parts` gives each layer's width.

        With a `gate` there are two parts: the first is activated, and multiplied by the second. `keep`
        lists the columns to take, if not all.
        """
        columns = sum(parts.values()) if keep is None else len(keep)
        (matrix,) = self._allocate(list(parts), columns, depth)
        if bias:
            vector = self._floats(columns)
            shapes = {f"{name}.bias": (width,) for name, width in parts.items()}
            self._add(shapes, lambda joined: [vector.copy_(_kept(joined, keep))])
            matrix = replace(matrix, bias=vector)
        return self._declared(replace(matrix, activation=gate, gated=gate is not None), parts, keep)

    def table(self, name: str, rows: int, width: int) -> Matrix:
        """Declares an embedding table, which may also serve as a matrix."""
        (matrix,) = self._allocate([name], rows, width)
        return self._declared(replace(matrix, table=True), {name: rows})

    def matrices(
        self, experts: Sequence[Mapping[str, int]], depth: int, *, gate: Activation | None = None
    ) -> tuple[Matrix, ...]:
        """Declares the same matrix of each expert, from its parts. They all have one format."""
        names = [name for parts in experts for name in parts]
        matrices = self._allocate(names, sum(experts[0].values()), depth, len(experts))
        return tuple(
            self._declared(replace(matrix, activation=gate, gated=gate is not None), parts)
            for matrix, parts in zip(matrices, experts, strict=True)
        )

    def tied(self, name: str, matrix: Matrix) -> Matrix:
        """Declares a layer that shares `matrix`. A checkpoint leaves it out, or holds a copy."""
        self._ties[f"{name}.weight"] = self._first_tensors[id(matrix)]
        return matrix

    def transposed_matrix(
        self, name: str, columns: int, depth: int, activation: Activation | None = None
    ) -> Matrix:
        """Declares a matrix that has a bias and is saved as [depth, columns]."""
        (matrix,) = self._allocate([name], columns, depth)
        matrix = replace(matrix, bias=self.tensor(f"{name}.bias", columns), activation=activation)
        self._add({f"{name}.weight": (depth, columns)}, lambda weight: self._store(matrix, weight.T))
        return matrix

    def halves(self, name: str, columns: int, depth: int) -> list[Matrix]:
        """Declares a layer over two joined inputs of `depth` each, as a matrix for each input."""
        matrices = self._allocate([name], columns, depth, 2)

        def fill(weight: Tensor) -> list[Tensor]:
            first, second = weight.chunk(2, 1)
            return self._store(matrices[0], first) + self._store(matrices[1], second)

        self._add({f"{name}.weight": (columns, 2 * depth)}, fill)
        return matrices

    def norm(self, name: str, width: int, epsilon: float, *, bias: bool = False, offset: float = 0) -> Norm:
        """`offset` is added to the saved weight."""
        weight = self._floats(width)
        self._add({f"{name}.weight": (width,)}, lambda saved: [weight.copy_(saved).add_(offset)])
        return Norm(weight=weight, bias=self.tensor(f"{name}.bias", width) if bias else None, epsilon=epsilon)

    def tensor(self, name: str, *shape: int) -> Tensor:
        """Declares a float32 tensor that keeps its saved shape."""
        tensor = self._floats(*shape)
        self._add({name: shape}, lambda saved: [tensor.copy_(saved)])
        return tensor

    def filter(self, name: str, channels: int, taps: int) -> Tensor:
        """Declares a depthwise convolution's weight, as [taps, channels] in float32."""
        tensor = self._floats(taps, channels)
        self._add({f"{name}.weight": (channels, 1, taps)}, lambda saved: [tensor.T[:, None].copy_(saved)])
        return tensor

    def allow(self, prefix: str) -> None:
        """Lets a checkpoint hold tensors with this prefix, of a part that the model does not run."""
        self._allowed += (prefix,)

    def load(self, tensors: Mapping[str, Tensor], progress: Callable[[float], None]) -> None:
        """Checks every name and shape, then fills the parameters in place."""
        if unused := self.check(tensors):
            message = f"the configuration leaves {len(unused)} saved tensors unused, such as {unused[0]!r}"
            warnings.warn(message, RuntimeWarning, 1)
        self.fill(tensors, progress)

    def fill(self, tensors: Mapping[str, Tensor], progress: Callable[[float], None]) -> None:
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

    def check(self, tensors: Mapping[str, Tensor]) -> list[str]:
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
            if tensor.dtype not in _DTYPES:
                raise LoadError(f"tensor {given(name)!r} is {tensor.dtype}. Use an unquantised checkpoint.")
        for name, source in self._ties.items():
            if name in sources.places and not torch.equal(sources[name], sources[source]):
                raise LoadError(
                    f"tensor {given(name)!r} differs from {given(source)!r}, to which the configuration "
                    "ties it. Set tie_word_embeddings to false in config.json."
                )
        spare = sources.places.keys() - shapes.keys() - self._ties.keys()
        unused = (name for name in spare if not name.endswith(_DERIVED))
        return sorted({given(name) for name in unused if not name.startswith(self._allowed)})

    def _add(self, shapes: Shapes, fill: Fill) -> None:
        """Declares a parameter. `fill` will get the tensors of these names, joined along their first axis."""
        self._parameters.append((shapes, fill))

    def _allocate(self, names: Sequence[str], columns: int, depth: int, count: int = 1) -> list[Matrix]:
        return self._kernels.new_matrices(self._choose_format(names), columns, depth, count)

    def _declared(self, matrix: Matrix, parts: Mapping[str, int], keep: Tensor | None = None) -> Matrix:
        shapes = {f"{name}.weight": (columns, matrix.depth) for name, columns in parts.items()}
        self._add(shapes, lambda weight: self._store(matrix, _kept(weight, keep)))
        self._first_tensors[id(matrix)] = next(iter(shapes))
        return matrix

    def _store(self, matrix: Matrix, weight: Tensor) -> list[Tensor]:
        encoded = matrix.format.encode(weight)
        self._kernels.fill(matrix, encoded)
        return list(encoded.values())

    def _floats(self, *shape: int) -> Tensor:
        return torch.empty(shape, dtype=torch.float32, device=self._kernels.device)


def _kept(joined: Tensor, keep: Tensor | None) -> Tensor:
    return joined if keep is None else joined[keep]
