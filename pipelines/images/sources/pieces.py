"""What every kind of file that holds several images offers."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import ExitStack
from typing import BinaryIO, NamedTuple

from ..stored import Stored
from .reading import Reading


class Piece(NamedTuple):
    """A frame or a tile."""

    fragment: str = ""  # what follows the file's name, such as #frame=3
    place: tuple[int, ...] = ()  # how its container finds it again
    left_out: str | None = None  # the reason


class Container(ABC):
    """One open file. Any exception but a UserError means that the file is bad."""

    sequential = True  # its pieces are quick to read only in order

    def __init__(self, file: BinaryIO, reading: Reading) -> None:
        self._file = file
        self._reading = reading
        self._resources = ExitStack()
        self._resources.enter_context(file)

    @abstractmethod
    def pieces(self) -> Iterator[Piece]: ...

    @abstractmethod
    def read(self, piece: Piece) -> Stored: ...

    def close(self) -> None:
        self._resources.close()
