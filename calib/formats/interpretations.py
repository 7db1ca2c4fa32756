"""The possible meanings of a file that may omit image sizes and which camera is which."""

from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from crossband.errors import CrossbandError
from crossband.frames import MODALITIES
from crossband.geometry import Calibration, Extrinsics, Lens, Size
from crossband.geometry.homography import Matrix, validate_homography
from crossband.rig_settings import Direction


@dataclass(frozen=True)
class Camera:
    """One camera's intrinsic calibration."""

    lens: Lens
    size: Size | None = None


@dataclass(frozen=True)
class StereoRig:
    lenses: tuple[Lens, Lens]  # visible, thermal
    extrinsics: Extrinsics
    working_distance: float


@dataclass(frozen=True)
class Interpretation:
    geometry: Calibration | StereoRig | Matrix  # visible to thermal
    direction: Direction | None = None  # of the file's own numbers, under this interpretation
    visible_size: Size | None = None
    thermal_size: Size | None = None
    time_offset_ns: int = 0
    is_lens_model_assumed: bool = False

    def to_calibration(self, visible_size: Size | None, thermal_size: Size | None) -> Calibration:
        """Returns the calibration for frames of these sizes; None selects the file's size."""
        file_sizes = self.visible_size, self.thermal_size
        visible, thermal = visible_size or file_sizes[0], thermal_size or file_sizes[1]
        if visible is None or thermal is None:
            raise CrossbandError(
                "the file holds no image sizes: give visible_size and thermal_size"
            )
        for modality, size, expected in zip(
            MODALITIES, (visible, thermal), file_sizes, strict=True
        ):
            if expected and tuple(size) != expected:
                raise CrossbandError(
                    f"the calibration is for a {modality} size of {expected[0]}x{expected[1]}, "
                    f"but the frames are {size[0]}x{size[1]}"
                )
        if isinstance(rig := self.geometry, Calibration):
            return rig
        if not isinstance(rig, StereoRig):
            return Calibration(rig, visible, thermal)
        sizes = visible, thermal
        metric = Calibration.from_stereo(rig.lenses, rig.extrinsics, sizes, rig.working_distance)
        return replace(metric, time_offset_ns=self.time_offset_ns)


def interpret_matrix(values: NDArray[np.float64]) -> list[Interpretation]:
    matrix = validate_homography(values)
    return [
        Interpretation(matrix, "visible-to-thermal"),
        Interpretation(validate_homography(np.linalg.inv(matrix)), "thermal-to-visible"),
    ]


def interpret_stereo(
    first: Camera, second: Camera, pose: NDArray[np.float64], distance: float | None
) -> list[Interpretation]:
    """`pose` is the 4x4 transform from the first camera's frame to the second's."""

    def interpret_pose(
        visible: Camera, thermal: Camera, pose: Matrix, direction: Direction
    ) -> Interpretation:
        extrinsics = Extrinsics(pose[:3, :3], pose[:3, 3])
        rig = StereoRig((visible.lens, thermal.lens), extrinsics, distance or np.inf)
        return Interpretation(rig, direction, visible.size, thermal.size)

    return [
        interpret_pose(first, second, pose, "visible-to-thermal"),
        interpret_pose(second, first, np.linalg.inv(pose).astype(float), "thermal-to-visible"),
    ]


def make_lens(
    camera_matrix: NDArray[np.float64], coefficients: NDArray[np.float64], is_fisheye: bool = False
) -> Lens:
    if camera_matrix.size != 9:
        raise CrossbandError(f"a camera matrix must hold 9 numbers, not {camera_matrix.size}")
    fx, _, cx, _, fy, cy, *_ = camera_matrix.ravel()
    if coefficients.size == 14 and not coefficients.ravel()[12:].any():  # a sensor with no tilt
        coefficients = coefficients.ravel()[:12]
    values = tuple(coefficients.ravel()) or (0.0,) * 4
    return Lens("equidistant" if is_fisheye else "radtan", (fx, fy), (cx, cy), values)
