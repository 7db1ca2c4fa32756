"""The metric geometry of two cameras: their relative pose, and depth."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from crossband.errors import CrossbandError
from crossband.geometry.homography import (
    Matrix,
    Points,
    apply_homography,
    to_finite_array,
    to_homogeneous,
)
from crossband.geometry.lens import Lens

_ORTHOGONALITY_TOLERANCE = 0.02  # files round their rotations


@dataclass(frozen=True, eq=False)
class Extrinsics:
    """A point X in the visible camera's frame is `rotation @ X + translation` in the thermal one's.

    Both frames are OpenCV's: x right, y down, z along the optical axis.
    """

    rotation: Matrix
    translation: NDArray[np.float64]  # (3,); its unit is that of every depth and position

    def __post_init__(self) -> None:
        for name, shape in (("rotation", (3, 3)), ("translation", (3,))):
            array = to_finite_array(name, getattr(self, name), shape)
            array.flags.writeable = False
            object.__setattr__(self, name, array)
        gram = self.rotation @ self.rotation.T
        if not np.allclose(gram, np.eye(3), atol=_ORTHOGONALITY_TOLERANCE):
            raise CrossbandError(f"rotation {self.rotation.round(3).tolist()} is not orthogonal")

    @property
    def baseline(self) -> float:
        return float(np.linalg.norm(self.translation))

    def compute_plane_homography(self, visible: Lens, thermal: Lens, depth: float) -> Matrix:
        """Returns the map of undistorted pixels on the plane z = `depth` of the visible frame."""
        rays = self.rotation + np.outer(self.translation, (0, 0, 1 / depth))
        return np.asarray(thermal.camera_matrix @ rays @ np.linalg.inv(visible.camera_matrix))

    def project_rays(self, visible_rays: Points, inverse_depth: NDArray[np.float64]) -> Points:
        """Returns the thermal rays of the points at these inverse depths; NaN if behind it."""
        points = to_homogeneous(visible_rays) @ self.rotation.T
        points += inverse_depth[:, None] * self.translation
        return points[:, :2] / np.where(points[:, 2:] > 0, points[:, 2:], np.nan)

    def compute_inverse_depth(self, visible_rays: Points, thermal_rays: Points) -> NDArray:
        """Returns the least-squares inverse depths; negative for rays that diverge."""
        at_infinity = to_homogeneous(visible_rays) @ self.rotation.T
        direction = self.translation[:2] - thermal_rays * self.translation[2]
        disparity = thermal_rays * at_infinity[:, 2:] - at_infinity[:, :2]
        with np.errstate(divide="ignore", invalid="ignore"):  # at the epipole
            return (disparity * direction).sum(axis=1) / (direction**2).sum(axis=1)


def to_rays(lens: Lens, raw_xy: Points) -> Points:
    """Returns x / z and y / z of each raw pixel's ray."""
    return (lens.undistort(raw_xy) - lens.center) / lens.focal


def to_pixels(lens: Lens, rays: Points) -> Points:
    """The inverse of `to_rays`."""
    return lens.distort(apply_homography(lens.camera_matrix, rays))
