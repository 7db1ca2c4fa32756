"""The native calibration file."""

from collections.abc import Mapping
from os import PathLike
from pathlib import Path
from typing import Any

import yaml
from pydantic import BaseModel, Field, PositiveInt

from crossband.documents import parse_config, write_atomic
from crossband.errors import CrossbandError
from crossband.geometry import Calibration
from crossband.geometry.lens import LensModel

VERSION = 2
_HEADER = "# A crossband calibration. The homography maps visible pixels to thermal pixels.\n"


class _Lens(BaseModel, extra="forbid"):
    model: LensModel
    focal: tuple[float, float]
    centre: tuple[float, float]
    coefficients: list[float]


class _Distortion(BaseModel, extra="forbid"):
    homography: list[list[float]]
    visible: _Lens | None = None
    thermal: _Lens | None = None


class _Versioned(BaseModel):
    version: PositiveInt = VERSION


class _File(_Versioned, extra="forbid"):
    homography: list[list[float]]
    visible_size: tuple[int, int]
    thermal_size: tuple[int, int]
    distortion: _Distortion | None = None
    time_offset_ns: int = Field(0, gt=-(2**62), lt=2**62)
    epipole: list[float] | None = None
    rotation: list[list[float]] | None = None
    translation: list[float] | None = None
    quality: dict[str, Any] | None = None  # informational


def parse_native(data: Any) -> Calibration:
    if (version := parse_config(_Versioned, data).version) > VERSION:
        raise CrossbandError(
            f"calibration version {version} is newer than this release reads ({VERSION}): "
            "upgrade crossband"
        )
    return Calibration.from_dict(parse_config(_File, data).model_dump())


def save_calibration(
    calibration: Calibration,
    path: str | PathLike[str],
    quality: Mapping[str, Any] | None = None,
    overwrite: bool = False,
) -> None:
    """Writes the file atomically. Loading it gives an equal calibration."""
    if Path(path).exists() and not overwrite:
        raise CrossbandError(f"{path} exists already")
    write_atomic(Path(path), format_calibration(calibration, quality).encode())


def format_calibration(calibration: Calibration, quality: Mapping[str, Any] | None = None) -> str:
    """Returns the file's text, in the lowest version that holds the calibration."""
    data = {"version": 1 if calibration.epipole is None else VERSION, **calibration.as_dict()}
    text = yaml.safe_dump(data, sort_keys=False, default_flow_style=None, width=120)
    if quality:
        text += yaml.safe_dump({"quality": dict(quality)}, sort_keys=False)
    return _HEADER + text
