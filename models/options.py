"""The recipe key `backbone_options`: arguments for the library that builds the backbone."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from types import MappingProxyType
from typing import Any

from ..common.errors import BUILD_ERRORS, UserError

Options = Mapping[str, Any]
NO_OPTIONS: Options = MappingProxyType({})


@contextmanager
def blaming(options: Options, backbone: object) -> Iterator[None]:
    """Around code that builds a backbone. Each library has its own exceptions for an argument that it cannot use."""
    try:
        yield
    except BUILD_ERRORS as error:
        if not options:
            raise
        reason = str(error).strip() or type(error).__name__
        raise UserError(f"{backbone} cannot be built with the backbone_options {dict(options)}: {reason}") from error
