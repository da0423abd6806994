"""The base of every section of a recipe."""

from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field

Share = Annotated[float, Field(ge=0, le=1)]


def rising(bounds: tuple[float, float]) -> tuple[float, float]:
    """A validator."""
    if bounds[0] > bounds[1]:
        raise ValueError("the lower bound comes first")
    return bounds


class Settings(BaseModel):
    """Typed, immutable and strict about keys, so that a misspelling is an error.

    A string on the line after a field gives its meaning, which `viewmill recipes NAME` prints.
    """

    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, coerce_numbers_to_str=True, use_attribute_docstrings=True
    )
