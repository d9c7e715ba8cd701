"""A model's file, or the parts that it is split into, as one header."""

from pathlib import Path

from ...errors import LoadError
from .header import Header, read_header
from .part_names import part_names

_NOT_MODELS = {
    "mmproj": "an image projector",
    "projector": "an image projector",
    "clip": "an image projector",
    "clip-vision": "an image projector",
    "adapter": "a LoRA adapter, which has to be merged into its model",
    "controlvector": "a control vector",
    "imatrix": "an importance matrix",
}


def read_model(path: Path) -> Header:
    """Reads the headers of all the parts that `path` is one of. The first holds the metadata."""
    paths = [path.with_name(name) for name in part_names(path.name)]
    for each in paths:
        if not each.exists():
            raise LoadError(f"{each} is missing. It is one of the model's {len(paths):,} parts.")
    parts = [read_header(each) for each in paths]
    model = Header(paths[0], parts[0].metadata, {})
    for index, part in enumerate(parts):
        _check_place(part, index, len(parts))
        if repeated := model.tensors.keys() & part.tensors.keys():
            raise LoadError(f"{part.path} repeats tensor {min(repeated)!r}. The parts are not of one model.")
        model.tensors.update(part.tensors)
    if (count := model.metadata.get("split.tensors.count", 0)) not in (0, len(model.tensors)):
        problem = f"{model.path} counts {count!r} tensors, and the parts have {len(model.tensors):,}"
        raise LoadError(f"{problem}. The parts are not of one model.")
    _check_is_model(model)
    return model


def _check_place(part: Header, index: int, count: int) -> None:
    number, total = part.metadata.get("split.no", 0), part.metadata.get("split.count") or 1
    if not isinstance(number, int) or not isinstance(total, int):
        raise LoadError(
            f"{part.path} is damaged: its split.no or split.count is no number. Download it again."
        )
    if (number, total) != (index, count):
        remedy = f"Keep the parts in one folder, with names that end as -{number + 1:05}-of-{total:05}.gguf."
        raise LoadError(f"{part.path} is part {number + 1} of {total}, which its name does not say. {remedy}")


def _check_is_model(header: Header) -> None:
    for key in ("general.type", "general.architecture"):
        if what := _NOT_MODELS.get(str(header.metadata.get(key))):
            raise LoadError(f"{header.path} is {what}. Give the language model's file.")
    if not header.tensors:
        raise LoadError(
            f"{header.path} has no tensors, only a vocabulary or metadata. Give the model's file."
        )
