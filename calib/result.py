"""The result of calibrating: a calibration with its supporting points, or an error."""

from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from crossband.calib.estimation.correspondences import Correspondences, compute_coverage
from crossband.errors import CrossbandError
from crossband.geometry import Calibration


class CalibrationError(CrossbandError):
    """The input does not determine a calibration."""


@dataclass(frozen=True)
class CalibrationQuality:
    """The `quality` section of a calibration file."""

    method: str
    residual_px: float  # median distance of the points from the calibration, in thermal pixels
    coverage: float  # fraction of the overlap that has inliers
    points: int
    frames: int

    def as_dict(self) -> dict[str, Any]:
        return asdict(self)


@dataclass(frozen=True)
class CalibrationResult:
    calibration: Calibration
    points: Correspondences  # all that were measured
    inliers: Correspondences
    method: str
    leave_one_out_px: NDArray[np.float64] | None = None  # (N,) for points that a person picked

    @property
    def quality(self) -> CalibrationQuality:
        return CalibrationQuality(
            self.method,
            round(float(np.median(self.points.compute_errors(self.calibration))), 2),
            round(compute_coverage(self.inliers.thermal_xy, self.calibration), 2),
            len(self.points),
            len(np.unique(self.points.pair_index)),
        )


class CoverageError(CalibrationError):
    """An alignment was found, but `result` can be trusted only near its matches."""

    def __init__(self, subject: str, coverage: float, result: CalibrationResult) -> None:
        super().__init__(
            f"{subject} cover only {coverage:.0%} of the shared view, too little to constrain "
            "the rest: show the cameras detail from edge to edge"
        )
        self.result = result
