"""The row of numbers that tells any back end how to flip, turn and colour one view."""

import numpy as np
from numpy.typing import NDArray

from .views import View

# Operations. Turning grey is a saturation of 0.
NOTHING, BRIGHTNESS, CONTRAST, SATURATION, HUE = range(5)
SLOTS = 5  # four for the jitter, one for grey
# Columns. Slot i applies operation row[OPERATIONS + i] by row[AMOUNTS + i]; a σ of 0 means no blur.
# TURNS counts quarter turns anticlockwise, which follow the flips.
FLIP, VERTICAL_FLIP, TURNS, SIGMA, SOLARISE, OPERATIONS = range(6)
AMOUNTS = OPERATIONS + SLOTS
COLUMNS = AMOUNTS + SLOTS
DRAWS = 16  # a new draw goes last, so that the views of existing recipes stay as they are
LUMA = (0.299, 0.587, 0.114)
# Rounded to whole taps. Those further out hold under 1e-4 of a blur's weight, so kernels skip them.
NEGLIGIBLE_SIGMAS = 3.7


def random_colours(view: View, draws: NDArray[np.float32], rgb: bool) -> NDArray[np.float32]:
    """Turn (..., DRAWS) uniform numbers into rows. Saturation, hue and grey apply to RGB alone."""
    flip, jitter, grey, blur, sigma, solarise = np.moveaxis(draws[..., :6], -1, 0)
    rows = np.zeros((*draws.shape[:-1], COLUMNS), np.float32)
    rows[..., FLIP] = flip < view.flip
    rows[..., VERTICAL_FLIP] = draws[..., 14] < view.vertical_flip
    if view.turn:
        turn = draws[..., 15]
        rows[..., TURNS] = np.digitize(turn, view.turn * np.arange(1, 5) / 4) % 4
    rows[..., SOLARISE] = solarise < view.solarise
    least, most = view.blur.sigma
    rows[..., SIGMA] = (blur < view.blur.p) * (least + (most - least) * sigma)

    reach = np.array([view.jitter.brightness, view.jitter.contrast, view.jitter.saturation, view.jitter.hue])
    neutral = np.array([1, 1, 1, 0])
    lowest = np.maximum(neutral - reach, [0, 0, 0, -0.5])
    amounts = lowest + (neutral + reach - lowest) * draws[..., 6:10]
    operations = np.array([BRIGHTNESS, CONTRAST, SATURATION * rgb, HUE * rgb]) * (reach > 0)
    order = np.argsort(draws[..., 10:14], axis=-1)

    first = 1 if view.grey_first else 0
    grey_slot = 0 if view.grey_first else 4
    rows[..., OPERATIONS:AMOUNTS][..., first : first + 4] = operations[order] * (jitter < view.jitter.p)[..., None]
    rows[..., AMOUNTS:][..., first : first + 4] = np.take_along_axis(amounts, order, axis=-1)
    rows[..., OPERATIONS + grey_slot] = SATURATION * rgb * (grey < view.grey)
    return rows
