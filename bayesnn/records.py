"""The bases of typed settings and of saved records. They need pydantic, and not torch."""

import difflib
import logging
from collections.abc import Mapping
from typing import Annotated, Any, TypeVar

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    ValidationInfo,
    field_validator,
)

from bayesnn.errors import InputError, shown

log = logging.getLogger(__name__)
Self = TypeVar("Self", bound="Options")
OneOrMany = BeforeValidator(lambda value: value if isinstance(value, list) else [value])
Names = Annotated[list[str], OneOrMany]


class VersionedRecord(BaseModel):
    """A pickle from before a field existed opens with that field's default."""

    def __setstate__(self, state: dict[Any, Any]) -> None:
        defaults = type(self).model_construct().__dict__
        super().__setstate__(state | {"__dict__": defaults | state["__dict__"]})


def option(default: Any, description: str, **limits: Any) -> Any:
    return Field(default, description=description, **limits)


class Options(VersionedRecord):
    """Typed settings whose errors are one line that names the key."""

    model_config = ConfigDict(
        frozen=True, extra="forbid", allow_inf_nan=False, coerce_numbers_to_str=True
    )

    @classmethod
    def parse(cls: type[Self], values: Mapping[str, Any]) -> Self:
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            raise InputError("; ".join(map(cls._explain, error.errors()))) from None

    def part(self, kind: type[Self]) -> Self:
        """Those of its options that `kind` has, as they are."""
        values = {name: getattr(self, name) for name in kind.model_fields}
        return kind.model_construct(self.model_fields_set & values.keys(), **values)

    @field_validator("*", mode="before")
    @classmethod
    def _refuse_boolean_as_number(cls, value: Any, info: ValidationInfo) -> Any:
        if (
            isinstance(value, bool)
            and cls.model_fields[str(info.field_name)].annotation is not bool
        ):
            raise ValueError("true and false do not fit here")
        return value

    @classmethod
    def _explain(cls, problem: Any) -> str:
        message = problem["msg"].removeprefix("Value error, ").replace("Input should", "should")
        if not problem["loc"]:
            return message
        key = str(problem["loc"][0])
        if problem["type"] == "less_than_equal":
            return f"{key}: {problem['input']} is over the limit of {problem['ctx']['le']:,}"
        if problem["type"] == "too_long":
            return f"{key}: the list is over the limit of {problem['ctx']['max_length']:,} values"
        if problem["type"] not in ("extra_forbidden", "invalid_key"):
            return f"{key}: {message}, got {shown(problem['input'])}"
        close = difflib.get_close_matches(key.lower(), cls.model_fields, n=1)
        hint = f"did you mean {close[0]!r}?" if close else f"use {', '.join(cls.model_fields)}"
        return f"unknown option {key!r}: {hint}"


def warn_ignored(options: Options, names: str, reason: str) -> None:
    """Warn of those of the space-separated `names` that were given, and not at their default."""
    defaults = type(options)()
    given = [name for name in names.split() if name in options.model_fields_set]
    if changed := [name for name in given if getattr(options, name) != getattr(defaults, name)]:
        log.warning("Ignoring %s: no effect %s.", ", ".join(changed), reason)
