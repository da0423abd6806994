"""What a backbone expects of an image. It travels with the weights."""

from dataclasses import asdict, dataclass, replace
from typing import Any

from ...common.errors import UserError
from .pixels import RGB, PixelFormat
from .survey import Statistics


@dataclass(frozen=True)
class Preprocessing:
    format: PixelFormat
    statistics: Statistics
    size: int
    centre_share: float  # of the shorter side, in the view used for evaluation

    def description(self) -> dict[str, Any]:
        """JSON, as a weights file holds it."""
        return asdict(self)

    @classmethod
    def from_description(cls, stored: dict[str, Any]) -> "Preprocessing":
        statistics = Statistics(*(tuple(stored["statistics"][key]) for key in ("mean", "std")))
        return cls(PixelFormat(**stored["format"]), statistics, stored["size"], stored["centre_share"])

    def continued_on(self, wanted: "Preprocessing", origin: object) -> "Preprocessing":
        """For a run that starts from these weights: its own view size, and their normalisation."""
        grey_as_rgb = (self.format, wanted.format) == (RGB, PixelFormat(1, 8))
        if self.format.channels != wanted.format.channels and not grey_as_rgb:
            raise UserError(f"{origin} takes {self.format} images, but the data is {wanted.format}.")
        kept = self if self.format.bits == wanted.format.bits else wanted
        return replace(wanted, format=kept.format, statistics=kept.statistics)

    def card(self) -> dict[str, Any]:
        """How to prepare an image without viewmill."""
        return {
            "input": "(pixels / white - mean) / std, as (images, channels, height, width)",
            "channels": self.format.channels,
            "channel_order": {1: "grey", 3: "RGB"}.get(self.format.channels, "as in the files"),
            "white": self.format.white,
            "mean": self.statistics.mean,
            "std": self.statistics.std,
            "size": self.size,
            "crop_share": self.centre_share,
            "interpolation": "bilinear, antialiased",
        }
