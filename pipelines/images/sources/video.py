"""Frames of a video at a steady rate, upright as a player shows them."""

import math
from bisect import bisect_right
from collections.abc import Iterator
from fractions import Fraction
from typing import TYPE_CHECKING, BinaryIO

import numpy as np

from ..pixels import BadImage
from ..stored import Stored, Values
from .pieces import Container, Piece
from .reading import Reading

if TYPE_CHECKING:  # av is optional
    from av import VideoFrame

DEFAULT_FPS = 1.0
# FFmpeg also reads playlists, which would lead it to other files and hosts.
OPEN_OPTIONS = {"format_whitelist": "mov,matroska,avi,mpeg,mpegts,mpegvideo,asf,flv"}
EXACT_SEEKING = ("mov", "matroska")  # in the others, times are guessed, so frames are counted from the start
CUT_SHORT = "the ends of videos that are cut short"


class Video(Container):
    def __init__(self, file: BinaryIO, reading: Reading) -> None:
        super().__init__(file, reading)
        self._start()

    def _start(self) -> None:
        import av

        self._file.seek(0)
        self._container = av.open(self._file, "r", container_options=OPEN_OPTIONS)
        if not self._container.streams.video:
            raise BadImage("it has no video stream")
        self._stream = self._container.streams.video[0]
        self._frames = self._container.decode(self._stream)
        self._seeks = self._container.format.name.startswith(EXACT_SEEKING)
        self._position: int | None = None  # of the last frame decoded: its time stamp, or else its number

    def pieces(self) -> Iterator[Piece]:
        """The first frame at or after each tick of the rate. Nothing is decoded."""
        stamps: list[int] = []
        keyframes = []
        packets = 0
        for packet in self._container.demux(self._stream):
            packets += packet.size > 0
            if packet.size and not packet.is_discard:
                stamps.append((packet.pts or 0) if self._seeks else len(stamps))
                if packet.is_keyframe:
                    keyframes.append(stamps[-1])
        if not stamps:
            raise BadImage("it has no frames")
        stamps.sort()
        keyframes = sorted({stamps[0], *keyframes})

        unit = self._stream.time_base if self._seeks else 1 / (self._stream.guessed_rate or Fraction(25))
        assert unit is not None
        rate = Fraction(self._reading.fps or DEFAULT_FPS).limit_denominator(10**6)
        slack = Fraction(1, 2000)  # Matroska rounds its times to milliseconds
        latest_tick = -1
        for number, stamp in enumerate(stamps):
            seconds = (stamp - stamps[0]) * unit
            tick = math.floor((seconds + slack) * rate)
            if tick > latest_tick:
                keyframe = keyframes[bisect_right(keyframes, stamp) - 1]
                yield Piece(f"#frame={number},t={float(seconds):.3f}", (stamp, keyframe))
                latest_tick = tick
        if self._seeks and packets < self._stream.frames:
            yield Piece(f"#frame={len(stamps)}", left_out=CUT_SHORT)

    def read(self, piece: Piece) -> Stored:
        stamp, keyframe = piece.place
        is_behind = self._position is not None and stamp <= self._position
        if self._seeks and (self._position is None or is_behind or keyframe > self._position):
            self._container.seek(stamp, stream=self._stream)
            self._frames = self._container.decode(self._stream)
        elif is_behind:
            self._container.close()
            self._start()
        frame = self._decode_to(stamp)
        if self._position != stamp and self._seeks:  # a frame just before a keyframe may depend on the one before
            self._container.close()
            self._start()
            frame = self._decode_to(stamp)
        if frame is None or self._position != stamp:
            raise BadImage("the frame cannot be decoded")
        return Stored(_upright(frame))

    def _decode_to(self, stamp: int) -> "VideoFrame | None":
        try:
            for frame in self._frames:
                number = 0 if self._position is None else self._position + 1
                self._position = (frame.pts or 0) if self._seeks else number
                if self._position >= stamp:
                    return frame
        except Exception:
            self._position = 2**63  # so that the next frame is sought afresh
            raise
        return None

    def close(self) -> None:
        self._container.close()
        super().close()


def _upright(frame: "VideoFrame") -> Values:
    """The display matrix takes (x, y) to (ax + cy, bx + dy). Unlike `frame.rotation`, it tells of mirroring too."""
    values = frame.to_ndarray(format="rgb24")
    matrix = frame.side_data.get("DISPLAYMATRIX")
    if matrix is None:
        return values
    a, b, _, c, d = np.frombuffer(bytes(matrix), np.int32)[:5].tolist()
    across = a
    down = d
    if abs(b) > abs(a):
        values = values.swapaxes(0, 1)
        across = c
        down = b
    if across < 0:
        values = values[:, ::-1]
    return values[::-1] if down < 0 else values
