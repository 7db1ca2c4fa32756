"""OpenCV's FileStorage, in YAML, XML or JSON. It fixes no names, so the usual ones are tried."""

import re
from dataclasses import replace
from itertools import product

import cv2
import numpy as np
from numpy.typing import NDArray

from crossband.calib.formats.interpretations import (
    Camera,
    Interpretation,
    interpret_matrix,
    interpret_stereo,
    make_lens,
)
from crossband.errors import CrossbandError
from crossband.geometry import Size

Entries = dict[str, NDArray[np.float64]]  # by name, in lower case and without underscores

_MAX_BRACKETS = 2000  # OpenCV's parser recurses, and a deep enough file overflows its stack
_MATRIX = "(?:m|k|cm|mtx|cameramatrix)"
_COEFFICIENTS = "(?:d|dist|distcoeffs|distortion|distortioncoefficients)"
_FISHEYE_FLAG = "(?:(?:is|use)?fisheye(?:model)?|(?:distortion|lens|camera)?model)"
_FISHEYE_NAMES = "fisheye|equidistant|kannala|^true$"
_MODEL_NAMES = _FISHEYE_NAMES + "|radtan|plumb|rational|^false$"
_MIN_FISHEYE_K1 = -0.1  # real fisheye lenses are nearer than this to equidistant
_MAX_TANGENTIAL = 0.01
_FIRST, _SECOND = "(?:1|l|left)", "(?:2|r|right)"

LENS_MODEL_HINT = (
    "four distortion coefficients may be cv2.fisheye's or k1 k2 p1 p2: add `fisheye_model: 1` or "
    "`fisheye_model: 0` to the file (fisheye_model1 and fisheye_model2 set each camera's)"
)


def parse_storage(text: str, distance: float | None) -> list[Interpretation] | Camera:
    entries = _read_entries(text)
    if (homography := _find_entry(entries, "h|.*homography.*")) is not None:
        return _add_sizes(interpret_matrix(homography), entries)
    rigs = list(product(_read_cameras(entries, _FIRST), _read_cameras(entries, _SECOND)))
    if rigs:
        return [
            replace(item, is_lens_model_assumed=len(rigs) > 1)
            for cameras in rigs
            for item in interpret_stereo(*cameras, _read_pose(entries), distance)
        ]
    if cameras := _read_cameras(entries, ""):
        if len(cameras) > 1:
            raise CrossbandError(LENS_MODEL_HINT)
        return cameras[0]
    square_names = [name for name, entry in entries.items() if entry.shape == (3, 3)]
    if len(square_names) != 1 or re.fullmatch(
        f"{_MATRIX}[12]|cameramatrix|[kref]", square_names[0]
    ):
        raise CrossbandError(
            "found neither a 3x3 matrix named H or homography, nor M1, D1, M2, D2, R and T"
        )
    return _add_sizes(interpret_matrix(entries[square_names[0]]), entries)


def _read_entries(text: str) -> Entries:
    if sum(map(text.count, ("[", "{", "<", "- ", ":"))) > _MAX_BRACKETS:
        raise CrossbandError(f"the file holds too many entries: the limit is {_MAX_BRACKETS}")
    if not text.lstrip().startswith(("%YAML", "<", "{")):
        text = "%YAML:1.0\n" + text
    try:
        storage = cv2.FileStorage(text.lstrip(), cv2.FILE_STORAGE_READ | cv2.FILE_STORAGE_MEMORY)
        entries = {name: _read_numbers(storage.getNode(name)) for name in storage.root().keys()}  # noqa: SIM118
    except (cv2.error, SystemError):  # the constructor's errors are SystemError
        raise CrossbandError("OpenCV cannot read this FileStorage file: it is damaged") from None
    return {name.lower().replace("_", ""): entry for name, entry in entries.items() if entry.size}


def _read_numbers(node: cv2.FileNode) -> NDArray[np.float64]:
    """Returns a matrix, a list of numbers or a number; 1 or 0 for the name of a lens model."""
    if node.isMap() and not node.getNode("dt").empty() and (matrix := node.mat()) is not None:
        return np.asarray(matrix, np.float64)
    if node.isString() and re.search(_MODEL_NAMES, name := node.string().lower()):
        return np.array([float(bool(re.search(_FISHEYE_NAMES, name)))])
    items = [node.at(index) for index in range(node.size())] if node.isSeq() else [node]
    return np.array([item.real() for item in items if item.isInt() or item.isReal()])


def _find_entry(entries: Entries, pattern: str) -> NDArray[np.float64] | None:
    names = [name for name in entries if re.fullmatch(pattern, name)]
    if len(names) > 1:
        raise CrossbandError(f"both {names[0]!r} and {names[1]!r} could be meant: keep only one")
    return entries[names[0]] if names else None


def _read_cameras(entries: Entries, suffix: str) -> list[Camera]:
    """Returns the camera under each lens model that the file leaves possible."""
    matrix = _find_entry(entries, _MATRIX + suffix)
    coefficients = _find_entry(entries, _COEFFICIENTS + suffix)
    if matrix is None or coefficients is None:
        return []
    flags = (_find_entry(entries, _FISHEYE_FLAG + ending) for ending in (suffix, ""))
    flag = next((flag for flag in flags if flag is not None), None)
    # A stereo file's one image size could be either camera's.
    size = None if suffix else _read_size(entries, "image")
    models = _list_lens_models(coefficients.ravel(), flag)
    return [Camera(make_lens(matrix, coefficients, is_fisheye), size) for is_fisheye in models]


def _list_lens_models(coefficients: NDArray, flag: NDArray | None) -> list[bool]:
    """Returns the possible values of `is_fisheye`. Only a fisheye always has four coefficients."""
    if coefficients.size != 4:
        return [False]
    if flag is not None:
        return [bool(flag.any())]
    is_barrel = coefficients[0] <= _MIN_FISHEYE_K1 and abs(coefficients[2:]).max() < _MAX_TANGENTIAL
    return [False] if is_barrel or not coefficients.any() else [False, True]


def _read_pose(entries: Entries) -> NDArray[np.float64]:
    rotation, translation = (
        _find_entry(entries, "r|rotation"),
        _find_entry(entries, "t|translation"),
    )
    if rotation is None or translation is None or rotation.size not in (3, 9):
        raise CrossbandError("R and T are missing: put the extrinsics in the intrinsics' file")
    if translation.size != 3:
        raise CrossbandError(f"T must hold 3 numbers, not {translation.size}")
    pose = np.eye(4)
    pose[:3, :3] = cv2.Rodrigues(rotation)[0] if rotation.size == 3 else rotation.reshape(3, 3)
    pose[:3, 3] = translation.ravel()
    return pose


def _add_sizes(interpretations: list[Interpretation], entries: Entries) -> list[Interpretation]:
    visible, thermal = _read_size(entries, "visible"), _read_size(entries, "thermal")
    return [replace(item, visible_size=visible, thermal_size=thermal) for item in interpretations]


def _read_size(entries: Entries, prefix: str) -> Size | None:
    parts = [
        entries.get(prefix + name, np.empty(0)).ravel() for name in ("size", "width", "height")
    ]
    numbers = np.concatenate(parts)
    if numbers.size != 2 or not np.isfinite(numbers).all():
        return None
    return int(numbers[0]), int(numbers[1])
