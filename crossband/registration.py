"""A correspondence for every pixel of one pair, and warping by it. Needs NumPy only."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import TYPE_CHECKING, Literal, get_args

import numpy as np
from numpy.typing import ArrayLike, NDArray

from crossband.errors import CrossbandError
from crossband.geometry import Calibration, Points, Size
from crossband.resampling import enlarge_grid, find_outside, remap_image, shrink_image

if TYPE_CHECKING:
    from crossband.models.matching.matches import Matches

Floats = NDArray[np.float32]
Interpolation = Literal["auto", "linear", "nearest"]

_INVERSION_GAINS = (1, *[0.5] * 6)  # of a fixed-point iteration, which at 1 oscillates at edges
_FAR_PX = 1e6  # replaces positions that a lens model cannot compute
# An image counts as labels if it has this few values, or this fraction of equal adjacent pixels.
_MAX_LABEL_COUNT, _MIN_EQUAL_FRACTION = 32, 0.7


@dataclass(frozen=True, eq=False)
class Registration:
    """Where each visible pixel is in the thermal image. Full-size arrays are computed on first use.

    A visible pixel p maps to q + field(q), where q = calibration.to_thermal(p).

    Attributes:
        calibration: The calibration that `field` corrects.
        field: (h, w, 3) float32 on a coarse grid: displacement x and y in thermal pixels, and
            confidence.
        grid_to_thermal: (3, 3) axis-aligned transform from (column, row) to thermal pixels.
        matches: The sparse matches of the same pair, if the matcher made this registration.
    """

    calibration: Calibration
    field: Floats
    grid_to_thermal: NDArray[np.float64]
    matches: "Matches | None" = None

    @cached_property
    def thermal_xy(self) -> Floats:
        """(H, W, 2): the thermal position of each visible pixel."""
        step, predicted_xy, values = self._visible_nodes
        return enlarge_grid(predicted_xy + values[..., :2], step, self.calibration.visible_size)

    @cached_property
    def confidence(self) -> Floats:
        """(H, W): the probability that `thermal_xy` is right; 0 outside the thermal image."""
        step, predicted_xy, values = self._visible_nodes
        nodes = np.where(
            find_outside(predicted_xy, self.calibration.thermal_size), 0, values[..., 2]
        )
        confidence = enlarge_grid(nodes, step, self.calibration.visible_size)
        confidence[self._outside_thermal] = 0
        return confidence

    @cached_property
    def visible_xy(self) -> Floats:
        """(h, w, 2): the visible position of each thermal pixel."""
        size, step = self.calibration.thermal_size, _choose_step(self.cell_size)
        thermal_xy = predicted_xy = _make_nodes(size, step)
        for gain in _INVERSION_GAINS:
            error = thermal_xy - predicted_xy - self._sample_field(predicted_xy)[..., :2]
            predicted_xy = predicted_xy + np.float32(gain) * error
        return enlarge_grid(_map_nodes(self.calibration.to_visible, predicted_xy), step, size)

    @property
    def cell_size(self) -> float:
        """The spacing of `field`, in thermal pixels."""
        return float(self.grid_to_thermal[0, 0])

    def warp_thermal(
        self, image: ArrayLike, interpolation: Interpolation = "auto", fill_value: float = 0
    ) -> NDArray:
        """Warp a thermal-sized image or mask into visible pixels, keeping its dtype and units.

        Args:
            image: (h, w) or (h, w, channels), of the thermal camera's size.
            interpolation: "linear", "nearest", or "auto": nearest for masks and label images,
                which it recognizes by their few values or their constant regions.
            fill_value: The value of pixels that the thermal camera does not see.

        Returns:
            (H, W) or (H, W, channels), of the visible camera's size.

        Raises:
            CrossbandError: `image` has another size, or `interpolation` is unknown.
        """
        array = _validate_image(image, "thermal", self.calibration.thermal_size)
        scale = 1 / _compute_magnification(self.calibration)
        warped = _warp_image(array, self.thermal_xy, interpolation, scale)
        warped[self._outside_thermal] = fill_value
        return warped

    def warp_visible(
        self, image: ArrayLike, interpolation: Interpolation = "auto", fill_value: float = 0
    ) -> NDArray:
        """Warp a visible-sized image or mask into thermal pixels: the reverse of `warp_thermal`."""
        size = self.calibration.visible_size
        array = _validate_image(image, "visible", size)
        scale = _compute_magnification(self.calibration)
        warped = _warp_image(array, self.visible_xy, interpolation, scale)
        warped[find_outside(self.visible_xy, size)] = fill_value
        return warped

    @cached_property
    def _visible_nodes(self) -> tuple[int, Floats, Floats]:
        """A grid over the visible image: its step, its predicted positions, and the field there."""
        step = _choose_step(self.cell_size * _compute_magnification(self.calibration))
        predicted_xy = _predict_nodes(self.calibration, step)
        return step, predicted_xy, self._sample_field(predicted_xy)

    @cached_property
    def _outside_thermal(self) -> NDArray[np.bool_]:
        return find_outside(self.thermal_xy, self.calibration.thermal_size)

    def _sample_field(self, thermal_xy: Floats) -> Floats:
        grid_xy = np.empty_like(thermal_xy)
        for axis in range(2):  # NumPy broadcasts slowly over a last dimension of 2
            scale, offset = (float(self.grid_to_thermal[axis, column]) for column in (axis, 2))
            grid_xy[..., axis] = (thermal_xy[..., axis] - offset) / scale
        return remap_image(self.field, grid_xy)


class RegistrationFilter:
    """Stabilizes the registrations of consecutive video frames.

    Each cell of the field moves toward its new value by a gain that grows with the change:
    noise is averaged over several frames, and real motion passes at once.
    """

    MIN_GAIN = 0.12
    NOISE_CELLS = (0.6, 0.15)  # the change that counts as noise, at confidence 0 and at 1
    CONFIDENCE_NOISE = 0.3

    def __init__(self) -> None:
        self._previous: Registration | None = None

    def update(self, registration: Registration) -> Registration:
        """Return the next frame's registration, filtered. A new calibration resets the filter."""
        previous = self._previous
        if (
            previous is not None
            and previous.calibration == registration.calibration
            and previous.field.shape == registration.field.shape
        ):
            change = registration.field - previous.field
            noise = np.interp(registration.field[..., 2], (0, 1), self.NOISE_CELLS)
            motion = np.hypot(change[..., 0], change[..., 1]) / (noise * registration.cell_size)
            ratio = np.dstack([motion, motion, change[..., 2] / self.CONFIDENCE_NOISE])
            lag = (1 - self.MIN_GAIN) * np.exp(-ratio * ratio) * change
            registration = replace(registration, field=registration.field - lag.astype(np.float32))
        self._previous = replace(registration, matches=None)  # a copy without the full-size arrays
        return registration

    def reset(self) -> None:
        """Forget the previous frames, as at the start of another video."""
        self._previous = None


def _validate_image(image: ArrayLike, modality: str, size: Size) -> NDArray:
    array = np.asarray(image)
    if array.shape[:2] != size[::-1] or array.ndim > 3 or not array.size:
        raise CrossbandError(
            f"image has shape {array.shape}, but warp_{modality} needs the {modality} camera's: "
            f"({size[1]}, {size[0]}) or ({size[1]}, {size[0]}, channels)"
        )
    if array.dtype.kind not in "biuf":
        raise CrossbandError(f"image must be boolean or numeric, not {array.dtype}")
    return array


def _warp_image(image: NDArray, xy: Floats, interpolation: Interpolation, scale: float) -> NDArray:
    """`scale` is the number of `image` pixels for each output pixel, along one axis."""
    if interpolation not in get_args(Interpolation):
        raise CrossbandError(
            f"interpolation must be auto, linear or nearest, not {interpolation!r}"
        )
    if interpolation == "nearest" or (interpolation == "auto" and _is_label_image(image)):
        return remap_image(image, xy, nearest=True)
    if (factor := int(scale)) > 1:  # prevents aliasing
        image, xy = shrink_image(image, factor), np.asarray((xy + 0.5) / factor - 0.5, np.float32)
    return remap_image(image, xy)


def _is_label_image(image: NDArray) -> bool:
    if image.dtype.kind == "b" or (image.dtype.kind in "iu" and image.itemsize > 2):
        return True
    y_step, x_step = (max(side // 48, 1) for side in image.shape[:2])
    sample = image[1::y_step, 1::x_step]
    neighbors = image[:-1:y_step, 1::x_step], image[1::y_step, :-1:x_step]
    equal_fraction = min(np.mean(sample == neighbor) for neighbor in neighbors)
    return bool(equal_fraction >= _MIN_EQUAL_FRACTION) or len(np.unique(sample)) <= _MAX_LABEL_COUNT


def _choose_step(cell_size: float) -> int:
    """Return an even node spacing of about half a cell, which preserves the field's edges."""
    return 2 * max(round(cell_size / 4), 1)


def _make_nodes(size: Size, step: int) -> Floats:
    """Return the (rows, columns, 2) node positions that `enlarge_grid` expects."""
    x, y = (np.arange(0, side + step, step, dtype=np.float32) - 0.5 for side in size)
    return np.dstack(np.meshgrid(x, y))


def _map_nodes(transform: Callable[[Floats], Points], xy: Floats) -> Floats:
    mapped = np.nan_to_num(transform(xy), nan=-_FAR_PX).clip(-_FAR_PX, _FAR_PX)
    return mapped.astype(np.float32).reshape(xy.shape)


@lru_cache(maxsize=4)
def _predict_nodes(calibration: Calibration, step: int) -> Floats:
    return _map_nodes(calibration.to_thermal, _make_nodes(calibration.visible_size, step))


@lru_cache(maxsize=4)
def _compute_magnification(calibration: Calibration) -> float:
    """Return the visible pixels for each thermal pixel, along one axis."""
    visible_variance, thermal_variance = (xy.var(axis=0).sum() for xy in calibration.overlap)
    return float(np.sqrt(visible_variance / thermal_variance))
