"""The files of ROS's calibration tools: camera_info, and Kalibr's camchain."""

import re
from dataclasses import replace
from itertools import combinations
from typing import Any, Literal

import numpy as np
from pydantic import BaseModel, FiniteFloat, PositiveInt, RootModel

from crossband.calib.formats.interpretations import (
    Camera,
    Interpretation,
    interpret_stereo,
    make_lens,
)
from crossband.documents import parse_config, parse_yaml
from crossband.errors import CrossbandError
from crossband.geometry import Lens
from crossband.geometry.lens import LensModel
from crossband.ros.topics import THERMAL_TOPIC

MAX_CAMERAS = 8
_KALIBR_MODELS: dict[str, LensModel] = {
    "radtan": "radtan",
    "equidistant": "equidistant",
    "none": "radtan",
}

_Row = tuple[float, float, float, float]


class _MatrixData(BaseModel):
    data: list[float]


class _CameraInfo(BaseModel):
    image_width: PositiveInt
    image_height: PositiveInt
    camera_matrix: _MatrixData
    distortion_model: Literal["plumb_bob", "rational_polynomial", "equidistant"] = "plumb_bob"
    distortion_coefficients: _MatrixData


class _KalibrCamera(BaseModel):
    camera_model: str
    intrinsics: list[float]  # of a pinhole: fu fv pu pv
    distortion_model: str
    distortion_coeffs: list[float]
    resolution: tuple[PositiveInt, PositiveInt]
    rostopic: str = ""
    T_cn_cnm1: tuple[_Row, _Row, _Row, _Row] | None = None  # from the previous camera's frame
    timeshift_cam_imu: FiniteFloat | None = None  # seconds: IMU time minus this camera's

    @property
    def is_supported(self) -> bool:
        return self.camera_model == "pinhole" and self.distortion_model in _KALIBR_MODELS

    @property
    def is_thermal(self) -> bool:
        return bool(THERMAL_TOPIC.search(self.rostopic))

    def to_camera(self) -> Camera:
        if len(self.intrinsics) != 4:
            raise CrossbandError(f"a pinhole's intrinsics are 4 numbers, not {self.intrinsics}")
        fx, fy, cx, cy = self.intrinsics
        values = (0.0,) * 4 if self.distortion_model == "none" else tuple(self.distortion_coeffs)
        lens = Lens(_KALIBR_MODELS[self.distortion_model], (fx, fy), (cx, cy), values)
        return Camera(lens, self.resolution)


def parse_camera_info(data: Any) -> Camera:
    info = parse_config(_CameraInfo, data)
    lens = make_lens(
        np.array(info.camera_matrix.data),
        np.array(info.distortion_coefficients.data),
        is_fisheye=info.distortion_model == "equidistant",
    )
    return Camera(lens, (info.image_width, info.image_height))


def parse_camchain(text: str, distance: float | None, use_topics: bool) -> list[Interpretation]:
    """Returns an interpretation for each choice of visible and thermal camera.

    With `use_topics`, only those that the topic names indicate, if they indicate any.
    """
    # Tools that read camchains with OpenCV need this first line, which is not valid YAML.
    data = parse_yaml(re.sub(r"\A\s*%YAML.*", "", text).encode())
    cameras = parse_config(RootModel[dict[str, _KalibrCamera]], data).root
    names = [f"cam{index}" for index in range(len(cameras))]
    if set(names) != set(cameras) or not 2 <= len(names) <= MAX_CAMERAS:
        raise CrossbandError(
            f"a camchain must hold cam0, cam1 and so on, 2 to {MAX_CAMERAS} of them, "
            f"not {', '.join(list(cameras)[: MAX_CAMERAS + 1])}"
        )
    chain = [cameras[name] for name in names]
    poses = [np.eye(4)]  # from cam0's frame
    for name, camera in zip(names[1:], chain[1:], strict=True):
        if camera.T_cn_cnm1 is None or camera.T_cn_cnm1[3] != (0, 0, 0, 1):
            raise CrossbandError(f"{name}.T_cn_cnm1 is missing, or does not end in [0, 0, 0, 1]")
        poses.append(np.array(camera.T_cn_cnm1) @ poses[-1])

    usable = [
        (camera, pose) for camera, pose in zip(chain, poses, strict=True) if camera.is_supported
    ]
    has_thermal = any(camera.is_thermal for camera, _ in usable)
    for name, camera in cameras.items():
        if not camera.is_supported and (len(usable) < 2 or camera.is_thermal > has_thermal):
            raise CrossbandError(
                f"{name} is {camera.camera_model[:40]!r} with {camera.distortion_model[:40]!r} "
                "distortion: the two cameras must be pinhole, with radtan or equidistant"
            )

    indicated, interpretations = [], []
    for (first, first_pose), (second, pose) in combinations(usable, 2):
        relative_pose = pose @ np.linalg.pinv(first_pose)
        for item in interpret_stereo(
            first.to_camera(), second.to_camera(), relative_pose, distance
        ):
            roles = (first, second) if item.direction == "visible-to-thermal" else (second, first)
            interpretations.append(replace(item, time_offset_ns=_compute_time_offset(*roles)))
            if [role.is_thermal for role in roles] == [False, True]:
                indicated.append(interpretations[-1])
    return indicated if indicated and use_topics else interpretations


def _compute_time_offset(visible: _KalibrCamera, thermal: _KalibrCamera) -> int:
    if visible.timeshift_cam_imu is None or thermal.timeshift_cam_imu is None:
        return 0
    return round(1e9 * (thermal.timeshift_cam_imu - visible.timeshift_cam_imu))
