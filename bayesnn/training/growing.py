"""The base of records that are saved, and that gain fields from release to release."""

from typing import Any

from pydantic import BaseModel


class GrowingModel(BaseModel):
    """A pickle from before a field existed opens with that field's default."""

    def __setstate__(self, state: dict[Any, Any]) -> None:
        defaults = type(self).model_construct().__dict__
        super().__setstate__(state | {"__dict__": defaults | state["__dict__"]})
