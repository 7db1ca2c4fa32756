"""Lens distortion, in OpenCV's two models."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import numpy as np
from numpy.polynomial.polynomial import polyval
from numpy.typing import NDArray

from crossband.errors import CrossbandError
from crossband.geometry.homography import Matrix, Points

LensModel = Literal["radtan", "equidistant"]
Radii = NDArray[np.float64]  # distances from the optical axis, in focal lengths

COEFFICIENT_COUNTS = {"radtan": (4, 5, 8, 12), "equidistant": (4,)}
_MAX_UNDISTORT_ITERATIONS = 8
_DIFFERENCE_STEP_PX = 1e-3


@dataclass(frozen=True)
class Lens:
    """Maps the pixels of an ideal pinhole camera to raw pixels, and back.

    `radtan` is the model of `cv2.projectPoints`: k1 k2 p1 p2 [k3 [k4 k5 k6 [s1 s2 s3 s4]]].
    `equidistant` is that of `cv2.fisheye`: k1 k2 k3 k4.
    """

    model: LensModel
    focal: tuple[float, float]
    center: tuple[float, float]
    coefficients: tuple[float, ...]

    def __post_init__(self) -> None:
        for name in ("focal", "center", "coefficients"):
            object.__setattr__(self, name, values := tuple(map(float, getattr(self, name))))
            if not np.isfinite(values).all():
                raise CrossbandError(f"the lens's {name} {values} is not finite")
        if self.model not in COEFFICIENT_COUNTS:
            raise CrossbandError(f"the lens model {self.model!r} is not radtan or equidistant")
        if len(self.coefficients) not in (counts := COEFFICIENT_COUNTS[self.model]):
            raise CrossbandError(
                f"the {self.model} model takes {' or '.join(map(str, counts))} distortion "
                f"coefficients, not {len(self.coefficients)}"
            )
        if min(self.focal) <= 0:
            raise CrossbandError(
                f"the focal length {self.focal} is not positive: that camera is uncalibrated"
            )

    @property
    def camera_matrix(self) -> Matrix:
        (fx, fy), (cx, cy) = self.focal, self.center
        return np.array([[fx, 0, cx], [0, fy, cy], [0, 0, 1]])

    def distort(self, ideal_xy: Points) -> Points:
        return self._distort_rays((ideal_xy - self.center) / self.focal) * self.focal + self.center

    def undistort(self, raw_xy: Points) -> Points:
        rays = initial_rays = self._invert_radial_term((raw_xy - self.center) / self.focal)
        for _ in range(_MAX_UNDISTORT_ITERATIONS):
            correction = initial_rays - self._invert_radial_term(self._distort_rays(rays))
            rays = rays + correction
            if not (np.abs(correction) > 1e-8).any():
                break
        return rays * self.focal + self.center

    def compute_jacobians(self, ideal_xy: Points) -> NDArray[np.float64]:
        """Returns (N, 2, 2): the derivative of raw pixels by ideal pixels at each point."""
        raw_xy, steps = self.distort(ideal_xy), _DIFFERENCE_STEP_PX * np.eye(2)
        differences = [self.distort(ideal_xy + step) - raw_xy for step in steps]
        return np.stack(differences, axis=2) / _DIFFERENCE_STEP_PX

    def as_dict(self) -> dict[str, Any]:
        """Returns the lens under the keys of a calibration file."""
        return {
            "model": self.model,
            "focal": list(self.focal),
            "centre": list(self.center),
            "coefficients": list(self.coefficients),
        }

    @classmethod
    def from_dict(cls, data: dict[str, Any]) -> "Lens":
        return cls(data["model"], data["focal"], data["centre"], data["coefficients"])

    def _distort_rays(self, rays: Points) -> Points:
        # The distortion is constant beyond the model's monotonic range, so that a point far
        # outside the image cannot map back into it.
        radius = np.maximum(np.hypot(*rays.T), 1e-12)
        clamped = np.minimum(radius, self._radial_table[0][-1])
        distorted = rays * (self._distort_radius(clamped) / clamped)[:, None]
        if self.model == "radtan":
            distorted += self._compute_tangential_term(rays * (clamped / radius)[:, None])
        return distorted

    def _invert_radial_term(self, distorted: Points) -> Points:
        ideal_radii, distorted_radii = self._radial_table
        ratio = np.interp(np.hypot(*distorted.T), distorted_radii, ideal_radii / distorted_radii)
        return distorted * np.expand_dims(ratio, 1)

    def _distort_radius(self, radius: Radii) -> Radii:
        if self.model == "equidistant":
            angle = np.arctan(radius)
            return angle * polyval(angle**2, (1, *self.coefficients))
        k1, k2, _, _, k3, k4, k5, k6 = self._padded_coefficients[:8]
        return radius * polyval(radius**2, (1, k1, k2, k3)) / polyval(radius**2, (1, k4, k5, k6))

    def _compute_tangential_term(self, rays: Points) -> Points:
        _, _, p1, p2, *_, s1, s2, s3, s4 = self._padded_coefficients
        x, y = rays.T
        r2 = x * x + y * y
        dx = 2 * p1 * x * y + p2 * (r2 + 2 * x * x) + r2 * (s1 + s2 * r2)
        dy = 2 * p2 * x * y + p1 * (r2 + 2 * y * y) + r2 * (s3 + s4 * r2)
        return np.column_stack([dx, dy])

    @property
    def _padded_coefficients(self) -> tuple[float, ...]:
        return self.coefficients + (0.0,) * (12 - len(self.coefficients))

    @cached_property
    def _radial_table(self) -> tuple[Radii, Radii]:
        """Ideal and distorted radii over the range in which the model is monotonic."""
        ideal = np.tan(np.linspace(1e-6, np.radians(85), 1024))
        distorted = self._distort_radius(ideal)
        is_monotonic = np.logical_and.accumulate(np.diff(distorted, prepend=0) > 0)
        return ideal[is_monotonic], distorted[is_monotonic]


def distort_points(lens: Lens | None, ideal_xy: Points) -> Points:
    """As `Lens.distort`; None is a pinhole camera."""
    return lens.distort(ideal_xy) if lens else ideal_xy


def undistort_points(lens: Lens | None, raw_xy: Points) -> Points:
    """As `Lens.undistort`; None is a pinhole camera."""
    return lens.undistort(raw_xy) if lens else raw_xy
