"""Checks a checkpoint's tensors against a model's parameters, and fills the parameters from them."""

import math
import warnings
from collections.abc import Callable, Mapping
from itertools import product

import torch
from torch import Tensor

from ..errors import LoadError
from .checkpoint import bare_name

Shapes = Mapping[str, tuple[int, ...]]

_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
# Older checkpoints hold these masks and frequencies, which follow from the configuration.
_DERIVED = (".attn.bias", ".attn.masked_bias", "rotary_emb.inv_freq")
_FUSED = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}


class _Sources:
    """Gives tensors by their bare names. Experts that transformers has fused appear one by one."""

    def __init__(self, tensors: Mapping[str, Tensor]) -> None:
        self._tensors = tensors
        self.places: dict[str, tuple[str, tuple[int | slice, ...]]] = {}
        for given in tensors:
            name = bare_name(given)
            stem, _, last = name.rpartition(".")
            if not (stem.endswith(".experts") and last in _FUSED and tensors[given].ndim == 3):
                self.places[name] = given, ()
                continue
            experts, columns, _ = tensors[given].shape
            edges = [columns * part // len(_FUSED[last]) for part in range(len(_FUSED[last]) + 1)]
            for expert, (part, layer) in product(range(experts), enumerate(_FUSED[last])):
                rows = slice(edges[part], edges[part + 1])
                self.places[f"{stem}.{expert}.{layer}.weight"] = given, (expert, rows)

    def given_name(self, name: str) -> str:
        return self.places[name][0]

    def __getitem__(self, name: str) -> Tensor:
        given, part = self.places[name]
        return self._tensors[given][part]


class Parameters:
    def __init__(self) -> None:
        self._parameters: list[tuple[Shapes, Callable[[Tensor], object]]] = []
        self._ties: dict[str, str] = {}  # It maps a tensor that may be left out to the one that it repeats.
        self._allowed: tuple[str, ...] = ()

    @property
    def size(self) -> int:
        """How many numbers the parameters have."""
        return sum(math.prod(shape) for shapes, _ in self._parameters for shape in shapes.values())

    def add(self, shapes: Shapes, fill: Callable[[Tensor], object]) -> None:
        """Declares a parameter. `fill` will get the tensors of these names, joined along their first axis."""
        self._parameters.append((shapes, fill))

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
        sources = _Sources(tensors)
        for done, (shapes, fill) in enumerate(self._parameters, 1):
            parts = [sources[name] for name in shapes]
            fill(torch.cat(parts) if len(parts) > 1 else parts[0])
            progress(done / len(self._parameters))

    def check(self, tensors: Mapping[str, Tensor]) -> list[str]:
        """Raises unless the tensors fill every parameter. Gives the names of those that are left over."""
        sources = _Sources(tensors)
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
