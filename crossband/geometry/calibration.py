"""A rig's calibration: plane plus parallax.

In undistorted homogeneous pixels, `thermal ~ homography @ visible + rho * epipole`. The homography
is exact for one plane, and the scalar rho is affine in inverse depth.
"""

import hashlib
import json
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from crossband.errors import CrossbandError
from crossband.geometry.homography import (
    Matrix,
    Points,
    Size,
    apply_homography,
    fit_homography,
    is_inside,
    make_point_grid,
    to_finite_array,
    to_homogeneous,
    validate_homography,
)
from crossband.geometry.lens import Lens, distort_points, undistort_points
from crossband.geometry.stereo import Extrinsics, to_pixels, to_rays

MAX_IMAGE_SIDE = 65_535
DEPTH_KEYS = "epipole", "rotation", "translation"  # of a file; new in version 2


@dataclass(frozen=True, eq=False)
class Distortion:
    """The mapping through the lenses. A camera without a lens is a pinhole."""

    homography: Matrix  # undistorted visible pixels to undistorted thermal pixels
    visible: Lens | None = None
    thermal: Lens | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "homography", validate_homography(self.homography))

    def to_thermal(self, xy: ArrayLike) -> Points:
        ideal_xy = undistort_points(self.visible, _to_points(xy))
        return distort_points(self.thermal, apply_homography(self.homography, ideal_xy))

    def to_visible(self, xy: ArrayLike) -> Points:
        ideal_xy, inverse = undistort_points(self.thermal, _to_points(xy)), self._inverse
        return distort_points(self.visible, apply_homography(inverse, ideal_xy))

    def as_dict(self) -> dict[str, Any]:
        lenses = {"visible": self.visible, "thermal": self.thermal}
        return {"homography": self.homography.tolist()} | {
            modality: lens.as_dict() for modality, lens in lenses.items() if lens
        }

    @classmethod
    def from_dict(cls, data: dict[str, Any]) -> "Distortion":
        lenses = {key: Lens.from_dict(data[key]) for key in ("visible", "thermal") if data.get(key)}
        return cls(data["homography"], **lenses)

    @cached_property
    def _inverse(self) -> Matrix:
        return np.asarray(np.linalg.inv(self.homography), np.float64)


@dataclass(frozen=True, eq=False)
class Calibration:
    """Predicts where a point of one camera appears in the other, in raw original pixels.

    Raises:
        CrossbandError: A field is malformed, or the two fields of view do not overlap.
    """

    homography: Matrix  # visible to thermal; with distortion, the best fit that ignores it
    visible_size: Size
    thermal_size: Size
    distortion: Distortion | None = None
    time_offset_ns: int = 0  # add it to a thermal frame's time to get the visible camera's
    # (3,) homogeneous, in undistorted thermal pixels; None if unknown. `extrinsics` overrides it.
    epipole: NDArray[np.float64] | None = None
    extrinsics: Extrinsics | None = None  # needs both lenses in `distortion`

    def __post_init__(self) -> None:
        object.__setattr__(self, "homography", validate_homography(self.homography))
        object.__setattr__(self, "time_offset_ns", int(self.time_offset_ns))
        for name in ("visible_size", "thermal_size"):
            object.__setattr__(self, name, _validate_size(name, getattr(self, name)))
        object.__setattr__(self, "epipole", self._resolve_epipole())
        if len(self.overlap[0]) < 4:
            raise CrossbandError(
                f"the two cameras' views do not overlap under homography {self.homography.tolist()}"
            )

    @classmethod
    def identity(cls, size: Size) -> "Calibration":
        """Returns the calibration of two aligned cameras of this width and height."""
        return cls(np.eye(3), size, size)

    @classmethod
    def from_lenses(
        cls, mapping: Distortion, visible_size: Size, thermal_size: Size
    ) -> "Calibration":
        """Returns the calibration for `mapping`, its plain homography fitted over the overlap."""
        if not (mapping.visible or mapping.thermal):
            return cls(mapping.homography, visible_size, thermal_size)
        unfitted = cls(mapping.homography, visible_size, thermal_size, mapping)
        return replace(unfitted, homography=fit_homography(*unfitted.overlap))

    @classmethod
    def from_stereo(
        cls,
        lenses: tuple[Lens, Lens],
        extrinsics: Extrinsics,
        sizes: tuple[Size, Size],
        depth: float = np.inf,
    ) -> "Calibration":
        """Returns a metric calibration whose plane faces the visible camera at `depth`.

        Cameras that share one center have no epipole, and are not metric.
        """
        mapping = Distortion(extrinsics.compute_plane_homography(*lenses, depth), *lenses)
        calibration = cls.from_lenses(mapping, *sizes)
        return replace(calibration, extrinsics=extrinsics if extrinsics.baseline else None)

    @property
    def sizes(self) -> tuple[Size, Size]:
        return self.visible_size, self.thermal_size

    @cached_property
    def mapping(self) -> Distortion:
        """The lenses, if any, and the homography between undistorted pixels."""
        return self.distortion or Distortion(self.homography)

    @property
    def is_metric(self) -> bool:
        """Whether intrinsics and the baseline are known, as `triangulate` and `depth` need."""
        return self.extrinsics is not None

    def to_thermal(self, xy: ArrayLike, depth: ArrayLike | None = None) -> Points:
        """Maps visible points to thermal points.

        Args:
            xy: (N, 2) visible pixels.
            depth: One z or (N,) of them, in the visible camera's frame and the baseline's unit.
                By default the points lie on the calibrated plane.

        Returns:
            (N, 2) thermal pixels; NaN where `depth` is NaN or not positive.

        Raises:
            CrossbandError: `depth` has another length, or the calibration is not metric.
        """
        if depth is None:
            return self.mapping.to_thermal(xy)
        visible, thermal, extrinsics = self._get_stereo_geometry("depth")
        rays, z = to_rays(visible, _to_points(xy)), np.asarray(depth, np.float64).ravel()
        if z.size not in (1, len(rays)):
            raise CrossbandError(f"depth has {z.size} values, but xy has {len(rays)} points")
        return to_pixels(thermal, extrinsics.project_rays(rays, 1 / np.where(z > 0, z, np.nan)))

    def to_visible(self, xy: ArrayLike) -> Points:
        """Maps (N, 2) thermal points to (N, 2) visible points."""
        return self.mapping.to_visible(xy)

    def triangulate(self, visible_xy: ArrayLike, thermal_xy: ArrayLike) -> NDArray[np.float64]:
        """Locates matched points in space.

        Args:
            visible_xy: (N, 2) visible pixels.
            thermal_xy: (N, 2) thermal pixels of the same points.

        Returns:
            (N, 3) x, y and z in the visible camera's frame and the baseline's unit; NaN where
            the rays do not converge, as for a point too far away to show parallax.

        Raises:
            CrossbandError: The lengths differ, or the calibration is not metric.
        """
        visible, thermal, extrinsics = self._get_stereo_geometry("triangulate")
        rays = to_rays(visible, _to_points(visible_xy)), to_rays(thermal, _to_points(thermal_xy))
        if len(rays[0]) != len(rays[1]):
            raise CrossbandError(
                f"visible_xy has {len(rays[0])} points, but thermal_xy has {len(rays[1])}"
            )
        inverse_depth = extrinsics.compute_inverse_depth(*rays)[:, None]
        return to_homogeneous(rays[0]) / np.where(inverse_depth > 0, inverse_depth, np.nan)

    def compute_epipolar_directions(self, thermal_xy: ArrayLike) -> Points:
        """Returns the direction in which depth moves a match at each raw thermal point.

        Args:
            thermal_xy: (N, 2) thermal pixels.

        Returns:
            (N, 2) unit vectors in raw thermal pixels, of a consistent sign. In a metric
            calibration they point toward nearer depths.

        Raises:
            CrossbandError: `epipole` is None.
        """
        if self.epipole is None:
            raise CrossbandError(f"calibration {self.id} has no epipole")
        lens = self.mapping.thermal
        ideal_xy = undistort_points(lens, _to_points(thermal_xy))
        directions = self.epipole[:2] - ideal_xy * self.epipole[2]
        if lens:
            directions = np.einsum("nij,nj->ni", lens.compute_jacobians(ideal_xy), directions)
        lengths = np.hypot(*directions.T)[:, None]
        # The epipole itself has no direction, and any is valid.
        return np.where(lengths > 0, directions / np.maximum(lengths, 1e-300), (1.0, 0.0))

    @cached_property
    def overlap(self) -> tuple[Points, Points]:
        """A grid of points that both cameras see: in visible pixels, and in thermal pixels."""
        visible, thermal = make_point_grid(self.visible_size), make_point_grid(self.thermal_size)
        in_thermal, in_visible = self.to_thermal(visible), self.to_visible(thermal)
        seen_by_thermal = is_inside(in_thermal, self.thermal_size)
        seen_by_visible = is_inside(in_visible, self.visible_size)
        if seen_by_thermal.sum() > seen_by_visible.sum():  # the narrower view's grid is denser
            return visible[seen_by_thermal], in_thermal[seen_by_thermal]
        return in_visible[seen_by_visible], thermal[seen_by_visible]

    def distance_to(self, other: "Calibration") -> float:
        """Returns the mean disagreement with `other` over this overlap, in thermal pixels."""
        visible, thermal = self.overlap
        return float(np.linalg.norm(other.to_thermal(visible) - thermal, axis=1).mean())

    @cached_property
    def id(self) -> str:
        """A hash of the alignment, as in `calibration_id`. Learning the epipole keeps it."""
        alignment = {key: value for key, value in self.as_dict().items() if key not in DEPTH_KEYS}
        return hashlib.sha256(json.dumps(alignment, sort_keys=True).encode()).hexdigest()[:12]

    def as_dict(self) -> dict[str, Any]:
        """Returns plain data under the keys of a calibration file, without the absent ones."""
        data: dict[str, Any] = {
            "homography": self.homography.tolist(),
            "visible_size": list(self.visible_size),
            "thermal_size": list(self.thermal_size),
        }
        if self.distortion:
            data["distortion"] = self.distortion.as_dict()
        if self.time_offset_ns:
            data["time_offset_ns"] = self.time_offset_ns
        if self.epipole is not None:
            data["epipole"] = self.epipole.tolist()
        if self.extrinsics:
            data["rotation"] = self.extrinsics.rotation.tolist()
            data["translation"] = self.extrinsics.translation.tolist()
        return data

    @classmethod
    def from_dict(cls, data: dict[str, Any]) -> "Calibration":
        """The inverse of `as_dict`, as for the calibration in a status message."""
        distortion = Distortion.from_dict(data["distortion"]) if data.get("distortion") else None
        sizes = data["visible_size"], data["thermal_size"]
        pose: list[Any] = [data.get("rotation"), data.get("translation")]
        extrinsics = Extrinsics(*pose) if any(part is not None for part in pose) else None
        offset_ns, epipole = data.get("time_offset_ns", 0), data.get("epipole")
        return cls(data["homography"], *sizes, distortion, offset_ns, epipole, extrinsics)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Calibration) and self.as_dict() == other.as_dict()

    def __hash__(self) -> int:
        return hash(self.id)

    def _resolve_epipole(self) -> NDArray[np.float64] | None:
        """Returns the epipole as a read-only unit vector."""
        if self.extrinsics:
            _, thermal, extrinsics = self._get_stereo_geometry("a translation")
            name, epipole = "translation", thermal.camera_matrix @ extrinsics.translation
        elif self.epipole is None:
            return None
        else:
            name, epipole = "epipole", to_finite_array("epipole", self.epipole, (3,))
        if not 0 < (norm := np.linalg.norm(epipole)) < np.inf:
            raise CrossbandError(f"{name} must have a finite length above 0, not {norm}")
        if abs(norm - 1) > 1e-12:  # a unit vector must survive saving and loading exactly
            epipole = epipole / norm
        epipole.flags.writeable = False
        return np.asarray(epipole)

    def _get_stereo_geometry(self, purpose: str) -> tuple[Lens, Lens, Extrinsics]:
        if self.mapping.visible and self.mapping.thermal and self.extrinsics:
            return self.mapping.visible, self.mapping.thermal, self.extrinsics
        raise CrossbandError(
            f"{purpose} needs a metric calibration, with both lenses, a rotation and a "
            "translation: load a Kalibr or OpenCV stereo file, or run `crossband calibrate` with "
            "--baseline or --square-size"
        )


def _to_points(xy: ArrayLike) -> Points:
    return np.asarray(xy, np.float64).reshape(-1, 2)


def _validate_size(name: str, size: Size) -> Size:
    if np.shape(size) != (2,) or not all(0 < n <= MAX_IMAGE_SIDE and n == int(n) for n in size):
        raise CrossbandError(
            f"{name} must be a width and a height, integers from 1 to {MAX_IMAGE_SIDE}, not {size}"
        )
    return int(size[0]), int(size[1])
