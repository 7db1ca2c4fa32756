"""A simulated rig: two cameras that pan across a street, with exact ground truth."""

import math
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, Literal

import cv2
import numpy as np
from numpy.typing import ArrayLike, NDArray

from crossband.geometry import Calibration, Points, Size, apply_homography, is_inside
from crossband.geometry.homography import Matrix, make_resize_matrix
from crossband.simulation.street import HEIGHT, WIDTH, Street

_FIELD_OF_VIEW = (1000, 750)  # the canvas pixels that the visible camera covers, at most
_THERMAL_BLUR = 0.9  # thermal pixels
_THERMAL_NOISE = 0.25  # degrees Celsius
_VISIBLE_NOISE = 2.0  # gray levels

_get_street = lru_cache(maxsize=4)(Street)


@dataclass(frozen=True)
class SimulatedRig:
    """Frame `number` of either camera depends on these settings and that number alone.

    The cameras are aligned at the depth of the houses; nearer and farther things show parallax.
    """

    seed: int = 0
    visible_size: Size = (640, 480)
    thermal_size: Size = (640, 480)
    thermal_zoom: float = 1.0  # above 1, the thermal camera's view is the narrower
    thermal_roll: float = 0.0  # degrees
    thermal_shift: tuple[float, float] = (0.0, 0.0)  # thermal pixels
    thermal_bits: Literal[8, 16] = 8
    fps: float = 30.0
    parallax: float = 1.0  # scales the distance between the cameras
    motion: float = 1.0  # scales every speed; at 0 only the noise changes
    time_offset: float = 0.0  # seconds by which the thermal camera's clock is behind
    bump: tuple[float, float] = (0.0, 0.0)  # thermal pixels by which its image jumps...
    bump_at: float = 0.0  # ...after this many seconds

    def get_time_ns(self, number: int) -> int:
        return round(number * 1e9 / self.fps)

    def render_visible(self, number: int) -> NDArray[np.uint8]:
        """Blue, green, red."""
        seconds = self._get_visible_seconds(number)
        canvas = self._street.render_color(seconds)
        image = _warp_canvas(canvas, self._get_visible_from_canvas(seconds), self.visible_size)
        noise = self._sample_noise(image.shape, number, _VISIBLE_NOISE, np.int8)
        return np.asarray(cv2.add(image, noise, dtype=cv2.CV_8U), np.uint8)

    def render_thermal(self, number: int) -> NDArray[np.uint8] | NDArray[np.uint16]:
        """White-hot gray in 8 bits, or hundredths of a kelvin in 16."""
        seconds = self._get_thermal_seconds(number)
        canvas = self._street.render_temperature(seconds)
        celsius = _warp_canvas(canvas, self._get_thermal_from_canvas(number), self.thermal_size)
        celsius = cv2.GaussianBlur(celsius, (5, 5), _THERMAL_BLUR)
        celsius += self._sample_noise(celsius.shape, number, _THERMAL_NOISE, np.float32)
        if self.thermal_bits == 16:
            return (celsius * 100 + 27315).astype(np.uint16)
        return np.asarray(cv2.convertScaleAbs(celsius, alpha=5.6, beta=34), np.uint8)

    def get_calibration(self, number: int = 0) -> Calibration:
        """The true calibration at that frame."""
        sizes = self.visible_size, self.thermal_size
        return Calibration(
            self._get_homography(number), *sizes, None, round(self.time_offset * 1e9)
        )

    def compute_true_thermal_xy(
        self, visible_xy: ArrayLike, number: int, thermal_number: int | None = None
    ) -> Points:
        """Where points of visible frame `number` are in a thermal frame; NaN where unseen."""
        thermal_number = number if thermal_number is None else thermal_number
        seconds = self._get_visible_seconds(number)
        xy = apply_homography(np.linalg.inv(self._get_visible_from_canvas(seconds)), visible_xy)
        xy = self._street.map_to_thermal(xy, seconds, self._get_thermal_seconds(thermal_number))
        xy = apply_homography(self._get_thermal_from_canvas(thermal_number), xy)
        return np.where(is_inside(xy, self.thermal_size)[:, None], xy, np.nan)

    def compute_true_boxes(self, number: int) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
        """Visible and thermal (N, 4) x0, y0, x1, y1 of the cars and people that both see whole."""
        seconds = self._get_visible_seconds(number)
        in_visible, in_thermal = self._street.get_traffic_boxes(
            seconds, self._get_thermal_seconds(number)
        )
        visible, is_in_visible = _transform_boxes(
            in_visible, self._get_visible_from_canvas(seconds), self.visible_size
        )
        thermal, is_in_thermal = _transform_boxes(
            in_thermal, self._get_thermal_from_canvas(number), self.thermal_size
        )
        return visible[is_in_visible & is_in_thermal], thermal[is_in_visible & is_in_thermal]

    @property
    def _street(self) -> Street:
        return _get_street(self.seed, self.parallax)

    def _get_visible_seconds(self, number: int) -> float:
        return self.motion * number / self.fps

    def _get_thermal_seconds(self, number: int) -> float:
        return self.motion * (number / self.fps + self.time_offset)

    def _get_visible_from_canvas(self, seconds: float) -> Matrix:
        pan = 210 * np.sin(0.3 * seconds) + 16 * np.sin(2.3 * seconds)
        tilt = 22 * np.sin(0.8 * seconds) + 6 * np.sin(3.7 * seconds)
        scale = max(np.divide(self.visible_size, _FIELD_OF_VIEW))
        target = _get_center((WIDTH, HEIGHT)) + np.array([pan, tilt])
        return _make_similarity(target, _get_center(self.visible_size), scale, 0)

    def _get_thermal_from_canvas(self, number: int) -> Matrix:
        return self._get_homography(number) @ self._get_visible_from_canvas(
            self._get_thermal_seconds(number)
        )

    def _get_homography(self, number: int) -> Matrix:
        is_bumped = number / self.fps >= self.bump_at
        target = (
            _get_center(self.thermal_size) + self.thermal_shift + np.multiply(self.bump, is_bumped)
        )
        scale = self.thermal_zoom * self.thermal_size[0] / self.visible_size[0]
        return _make_similarity(_get_center(self.visible_size), target, scale, self.thermal_roll)

    def _sample_noise(self, shape: tuple[int, ...], number: int, sigma: float, dtype: type) -> Any:
        count = math.prod(shape)
        start = np.random.default_rng([self.seed, number, len(shape)]).integers(count)
        return _get_noise_buffer(count, sigma, dtype)[start : start + count].reshape(shape)


@lru_cache(maxsize=4)
def _get_noise_buffer(count: int, sigma: float, dtype: type) -> Any:
    """Frames take slices of this buffer, as sampling noise would dominate their cost."""
    noise = np.random.default_rng(count).standard_normal(count, np.float32)
    return np.tile((sigma * noise).astype(dtype), 2)


def _warp_canvas(canvas: Any, from_canvas: Matrix, size: Size) -> Any:
    """Warps the canvas, with supersampling where a pixel covers several canvas pixels."""
    oversampling = max(1, round(0.8 / np.hypot(*from_canvas[0, :2])))
    fine = size[0] * oversampling, size[1] * oversampling
    image = cv2.warpAffine(canvas, (make_resize_matrix(size, fine) @ from_canvas)[:2], fine)
    return cv2.resize(image, size, interpolation=cv2.INTER_AREA) if oversampling > 1 else image


def _transform_boxes(
    boxes: Points, from_canvas: Matrix, size: Size
) -> tuple[Any, NDArray[np.bool_]]:
    """Returns axis-aligned boxes around (N, 2, 2) canvas boxes, and which are in the image."""
    corners = boxes.reshape(-1, 4)[:, [0, 1, 2, 1, 2, 3, 0, 3]]
    xy = apply_homography(from_canvas, corners).reshape(-1, 4, 2)
    low, high = xy.min(axis=1), xy.max(axis=1)
    return np.hstack([low, high]), is_inside(low, size) & is_inside(high, size)


def _get_center(size: Size) -> NDArray[np.float64]:
    return np.subtract(size, 1) / 2


def _make_similarity(source: Points, target: Points, scale: float, degrees: float) -> Matrix:
    """Scales and rotates about `source`, and translates that point to `target`."""
    cos, sin = np.cos(np.radians(degrees)), np.sin(np.radians(degrees))
    matrix = np.eye(3)
    matrix[:2, :2] = scale * np.array([[cos, -sin], [sin, cos]])
    matrix[:2, 2] = target - matrix[:2, :2] @ source
    return matrix
