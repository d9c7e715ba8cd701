"""Checks the fields of a `quantization_config`."""

import re
import reprlib
from collections.abc import Mapping
from typing import Annotated, Any, Self

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, StrictInt, ValidationError

from ...errors import LoadError


def _check_group(size: int) -> int:
    if size != -1 and not 1 <= size < 1 << 31:
        raise ValueError("it has to be a number of inputs, or -1 for all of them")
    return size


def _check_absent(given: object) -> None:
    if given:
        raise ValueError("Headrace does not run checkpoints that have it")


def check_pattern(pattern: str) -> str:
    try:
        re.compile(pattern)
    except (re.error, OverflowError) as error:
        raise ValueError(f"it is no regular expression ({error})") from error
    return pattern


GroupSize = Annotated[StrictInt, AfterValidator(_check_group)]
BlockSize = tuple[Annotated[StrictInt, Field(ge=1)], Annotated[StrictInt, Field(ge=1)]]
Absent = Annotated[None, BeforeValidator(_check_absent)]  # The field names a feature that is refused.
AnyCase = BeforeValidator(lambda given: given.lower() if isinstance(given, str) else given)


class Options(BaseModel):
    """Fields that it does not declare record how the checkpoint was calibrated, and are passed over."""

    model_config = ConfigDict(frozen=True, defer_build=True)

    @classmethod
    def parse(cls, options: Mapping[str, Any]) -> Self:
        try:
            return cls.model_validate(options)
        except ValidationError as error:
            first = error.errors()[0]
        field = ".".join(["quantization_config", *map(str, first["loc"])])
        subject = f"the checkpoint is quantised with {options.get('quant_method')}"
        if first["type"] == "missing":
            raise LoadError(f"{subject}, but has no {field}")
        reason = "it has to be an object" if first["type"] == "model_type" else first["msg"]
        reason = reason.removeprefix("Value error, ").replace("Input should", "it has to")
        raise LoadError(f"{subject}, and its {field} is {reprlib.repr(first['input'])}: {reason}")
