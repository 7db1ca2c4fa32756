"""Calibration files: the native format, and those of other tools."""

import re
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import get_args

from crossband.calib.formats import matrix
from crossband.calib.formats.interpretations import Camera, Interpretation, interpret_matrix
from crossband.calib.formats.native import format_calibration, parse_native, save_calibration
from crossband.calib.formats.opencv import LENS_MODEL_HINT, parse_storage
from crossband.calib.formats.ros import parse_camchain, parse_camera_info
from crossband.documents import decode_text, parse_yaml, prefix_errors, read_document
from crossband.errors import CrossbandError
from crossband.geometry import Calibration, Size
from crossband.rig_settings import Direction

__all__ = [
    "CalibrationFile",
    "Camera",
    "Direction",
    "format_calibration",
    "load_calibration",
    "load_camera",
    "read_calibration_file",
    "save_calibration",
]

DIRECTION_HINT = "give --calibration-direction " + " or ".join(get_args(Direction))


@dataclass(frozen=True)
class CalibrationFile:
    """A parsed file, which may have several interpretations until frames select one."""

    path: Path
    working_distance: float | None
    direction: Direction | None
    interpretations: tuple[Interpretation, ...]

    @property
    def time_offset_ns(self) -> int:
        """The offset that all interpretations share, or else 0."""
        offsets = {interpretation.time_offset_ns for interpretation in self.interpretations}
        return offsets.pop() if len(offsets) == 1 else 0

    def get_candidates(
        self, visible_size: Size | None, thermal_size: Size | None
    ) -> list[Calibration]:
        """Returns the calibrations that the file could mean for these sizes: at least one."""
        return list(self._interpret_for_sizes(visible_size, thermal_size))

    def describe_ambiguity(
        self,
        visible_size: Size | None,
        thermal_size: Size | None,
        direction_hint: str = DIRECTION_HINT,
    ) -> str:
        """Returns a message that says how to select one of the candidates."""
        items = self._interpret_for_sizes(visible_size, thermal_size).values()
        if len({item.direction for item in items}) > 1:
            return f"nothing shows which camera is which in {self.path}: {direction_hint}"
        if any(item.is_lens_model_assumed for item in items):
            return f"{self.path}: {LENS_MODEL_HINT}"
        return f"nothing shows which two cameras of {self.path} are meant: remove the others"

    def _interpret_for_sizes(
        self, visible_size: Size | None, thermal_size: Size | None
    ) -> dict[Calibration, Interpretation]:
        calibrations: dict[Calibration, Interpretation] = {}
        errors = []
        for item in self.interpretations:
            try:
                calibrations.setdefault(item.to_calibration(visible_size, thermal_size), item)
            except CrossbandError as error:
                errors.append(error)
        if not calibrations:
            raise CrossbandError(f"{self.path}: {errors[0]}")
        return calibrations

    def reread_file(self) -> "CalibrationFile":
        return read_calibration_file(self.path, self.working_distance, self.direction)


def load_calibration(
    path: str | PathLike[str],
    *,
    working_distance: float | None = None,
    direction: Direction | None = None,
    visible_size: Size | None = None,
    thermal_size: Size | None = None,
) -> Calibration:
    """Reads a calibration file in any supported format.

    Args:
        path: A crossband, OpenCV, Kalibr or bare matrix file.
        working_distance: For a stereo file, the distance at which `to_thermal` is exact, in the
            unit of its translation; by default infinity.
        direction: Which way the file maps, if it does not say.
        visible_size: Width and height, if the file does not state them.
        thermal_size: Likewise.

    Returns:
        The calibration.

    Raises:
        CrossbandError: The file is unreadable or malformed, or the arguments leave it ambiguous.
    """
    file = read_calibration_file(path, working_distance, direction)
    calibration, *others = file.get_candidates(visible_size, thermal_size)
    if others:
        hint = "give direction=" + " or ".join(map(repr, get_args(Direction)))
        raise CrossbandError(file.describe_ambiguity(visible_size, thermal_size, hint))
    return calibration


def read_calibration_file(
    path: str | PathLike[str],
    working_distance: float | None = None,
    direction: Direction | None = None,
) -> CalibrationFile:
    if working_distance is not None and not working_distance > 0:
        raise CrossbandError(f"working_distance must be above 0, not {working_distance}")
    if direction not in (None, *get_args(Direction)):
        raise CrossbandError(f"unknown direction {direction!r}: {DIRECTION_HINT}")
    with prefix_errors(Path(path)):
        interpretations = _parse_content(read_document(Path(path)), working_distance, direction)
        if isinstance(interpretations, Camera):
            raise CrossbandError(
                "this describes one camera's lens, not how the two are aligned: give it to "
                "`crossband calibrate` as --visible-lens or --thermal-lens"
            )
    allowed = [i for i in interpretations if direction is None or i.direction in (None, direction)]
    return CalibrationFile(Path(path), working_distance, direction, tuple(allowed))


def load_camera(path: str | PathLike[str]) -> Camera:
    """Reads one camera's lens, from a ROS camera_info or an OpenCV FileStorage file."""
    with prefix_errors(Path(path)):
        camera = _parse_content(read_document(Path(path)), None, None)
        if not isinstance(camera, Camera):
            raise CrossbandError("this describes a whole rig, not one lens: use --calibration")
    return camera


def _parse_content(
    content: bytes, distance: float | None, direction: Direction | None
) -> list[Interpretation] | Camera:
    if content.startswith(matrix.NPY_MAGIC):
        return interpret_matrix(matrix.parse_npy(content))
    text = decode_text(content)
    if re.search(r"""^[ {]*["']?cam0["']?\s*:""", text, re.MULTILINE):
        return parse_camchain(text, distance, use_topics=direction is None)
    if "opencv-matrix" in text or "<opencv_storage" in text:
        return parse_storage(text, distance)
    if matrix.is_matrix_text(text):
        return interpret_matrix(matrix.parse_matrix(text))
    data = parse_yaml(content)
    if isinstance(data, dict) and "camera_matrix" in data:
        return parse_camera_info(data)
    native = parse_native(data)
    return [Interpretation(native, None, *native.sizes, native.time_offset_ns)]
