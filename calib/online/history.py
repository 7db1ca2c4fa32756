"""Recent displacements beside the visible camera's motion, to tell a bump from lag and depth.

A bump changes the displacement in one step while the scene stays the same. Depth changes it
gradually, or together with the scene. Lag makes it follow the camera's velocity.
"""

from collections import deque
from dataclasses import dataclass, replace
from itertools import pairwise

import cv2
import numpy as np
from numpy.typing import NDArray

from crossband.calib.estimation.fitting import fit_linear_part
from crossband.calib.estimation.image_pairs import make_thumbnail, resize_image
from crossband.calib.online.drift import Drift
from crossband.frames import Image
from crossband.geometry import Calibration
from crossband.models.matching.config import DEFAULT_SEARCH_RADIUS, MAX_SEARCH_RADIUS
from crossband.models.matching.warping import compute_working_scale

HISTORY_SECONDS = 3.0
MAX_LAG, _MAX_SHORT_LAG = 2.0, 0.3  # seconds
_THUMBNAIL_SIZE = (128, 96)
_MIN_CORRELATION = 0.15  # of phase correlation's peak; below it the scene has changed
_MIN_SPEED = 3  # thermal pixels a second
_MAX_UNEXPLAINED_FRACTION = 0.2  # of the largest offset
_STEP_MARGIN = 2  # times a step's residual: the largest that a long lag may leave


@dataclass
class _Sample:
    time: float
    thumbnail: Image
    drift: Drift | None
    motion: complex | None = None  # since the previous sample; NaN across a change of scene


class DisplacementHistory:
    """Samples under one calibration. Image motion is computed only once it is needed."""

    def __init__(self, calibration: Calibration) -> None:
        scale = np.divide(calibration.visible_size, _THUMBNAIL_SIZE)
        self._to_thermal = fit_linear_part(calibration) * scale  # for thumbnail vectors
        working_scale = compute_working_scale(calibration.thermal_size)
        self._radius_px = DEFAULT_SEARCH_RADIUS / working_scale
        self._reach_px = MAX_SEARCH_RADIUS / working_scale
        self._samples: deque[_Sample] = deque()
        self._last_offset: complex | None = None
        self._is_bumped = False

    def interpret_drift(
        self, drift: Drift | None, previous: Drift | None, visible: Image, now: float
    ) -> Drift | None:
        """Records a measurement, and returns it as far as it is the rig's fault.

        A step beyond the default search radius is drift if no epipole attributes it to depth, and
        so is any step beyond the widest search. A displacement that lag explains is not drift.
        `previous` is of the pair just before, if known; otherwise the last measurement serves.
        """
        self._samples.append(_Sample(now, make_thumbnail(visible, 160), drift))
        while self._samples[0].time < now - HISTORY_SECONDS:
            self._samples.popleft()
        if drift is None:
            return None
        previous_offset = previous.offset if previous else self._last_offset
        self._last_offset, step = drift.offset, abs(drift.offset - (previous_offset or 0))
        radius_px, reach_px = self._radius_px, self._reach_px
        if abs(drift.offset) > reach_px:
            self._is_bumped |= step > radius_px
        elif abs(drift.offset) < radius_px or drift.axis is not None:
            self._is_bumped = False
        elif previous_offset is not None and step > 0.75 * radius_px:
            self._is_bumped |= self._is_same_scene()
        if self._is_bumped:
            drift = replace(drift, drift_px=round(abs(drift.offset), 2), parallax_px=0.0)
        if not drift.is_acceptable and self._is_explained_by_lag(drift):
            return replace(drift, drift_px=round(drift.deformation_px, 2))
        return drift

    def has_varied(self, tolerance_px: float) -> bool:
        """Returns whether the displacements change over time, as they do under a time offset."""
        drifts = [sample.drift for sample in self._samples if sample.drift]
        values = [(d.offset.real, d.offset.imag, d.parallax_px) for d in drifts]
        return bool(values) and bool(np.ptp(values, axis=0).max() > tolerance_px)

    def _is_same_scene(self) -> bool:
        """Compares the scene with the last one in which a displacement was measured."""
        measured = [sample for sample in self._samples if sample.drift][-2:]
        return len(measured) == 2 and not np.isnan(self._measure_motion(*measured))

    def _is_explained_by_lag(self, drift: Drift) -> bool:
        """Returns whether one lag predicts all recent offsets from the camera's motion."""
        samples = [self._samples[0]]
        for before, sample in pairwise(self._samples):
            if sample.motion is None:
                sample.motion = self._measure_motion(before, sample)
            samples = [sample] if np.isnan(sample.motion) else [*samples, sample]
        if len(samples) < 2:
            return False
        times = np.array([sample.time for sample in samples])
        positions = np.cumsum([0, *(sample.motion or 0 for sample in samples[1:])])
        velocities = np.diff(positions) / np.diff(times)
        # A step of the visible camera alone resembles a lag until that lag has passed.
        is_moving = np.sum(np.abs(velocities) > _MIN_SPEED) > 2
        lags = np.linspace(-1, 1, 401)[:, None] * (MAX_LAG if is_moving else _MAX_SHORT_LAG)
        offsets = np.array([s.drift.offset if s.drift else np.nan for s in samples])
        path_times = np.r_[times[0] - MAX_LAG, times, times[-1] + MAX_LAG]
        # Beyond the samples the camera keeps its velocity, unless it started from rest.
        end = positions[-1] + MAX_LAG * velocities[-1]
        paths = [np.r_[start, positions, end] for start in (0, -MAX_LAG * velocities[0])]
        lagged = np.concatenate([np.interp(times - lags, path_times, path) for path in paths])
        errors = (offsets + positions - lagged)[:, ~np.isnan(offsets)]
        errors = errors if drift.axis is None else (errors / drift.axis).imag
        uncorrected = errors[len(lags) // 2]  # at no lag
        margin = _MAX_UNEXPLAINED_FRACTION * np.abs(uncorrected).max()
        is_unbiased = np.abs(errors.mean(axis=1)) < drift.limit_px / 2 + margin
        residuals = errors.std(axis=1)
        is_fitting = is_unbiased & (residuals < margin)
        if len(uncorrected) > 1 and abs(uncorrected[0]) < drift.limit_px:
            # A long lag builds up over several samples, so a clean step refutes it.
            is_short = np.tile(np.abs(lags[:, 0]) <= _MAX_SHORT_LAG, len(paths))
            is_fitting &= is_short | (residuals < _STEP_MARGIN * _fit_step(uncorrected))
        return bool(is_fitting.any())

    def _measure_motion(self, before: _Sample, after: _Sample) -> complex:
        images = [
            resize_image(s.thumbnail, _THUMBNAIL_SIZE).astype(np.float32) for s in (before, after)
        ]
        window = cv2.createHanningWindow(_THUMBNAIL_SIZE, cv2.CV_32F)
        shift, correlation = cv2.phaseCorrelate(
            images[0] - images[0].mean(), images[1] - images[1].mean(), window
        )
        return (
            complex(*self._to_thermal @ shift) if correlation > _MIN_CORRELATION else complex("nan")
        )


def _fit_step(values: NDArray) -> float:
    """Returns the RMS residual of the best fit by two consecutive constants."""
    splits = (np.split(values, [index]) for index in range(1, len(values)))
    least = min(sum(len(part) * part.var() for part in parts) for parts in splits)
    return float(np.sqrt(least / len(values)))
