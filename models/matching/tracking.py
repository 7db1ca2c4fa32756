"""Matches that keep an id for as long as their scene point stays in view."""

from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import NDArray

from crossband.frames import Image
from crossband.geometry import Calibration, Points, Size
from crossband.models.matching.matches import Matches
from crossband.models.matching.optical_flow import PointTracker
from crossband.models.matching.preprocessing import validate_image
from crossband.models.matching.warping import WorkingFrame, resolve_calibration

if TYPE_CHECKING:
    from crossband.models.matching.matcher import Matcher

CONFIRMATION_FRAMES = 3  # consecutive, consistent matches that start a track
MAX_MISSED_FRAMES = 2  # after more, a track must be confirmed again
CONTINUATION_ODDS = 0.1  # a track continues at this fraction of the odds that start one
MAX_JUMP_PX = 3.5  # working pixels from a track's smoothed displacement
SMOOTHING = 0.4  # the weight of a new displacement
MAX_CALIBRATION_CHANGE_PX = 16  # thermal pixels; a larger change restarts all tracks

_HISTORY = np.dtype(
    [
        ("id", np.int64),
        ("displacement", np.complex64),  # smoothed; x + iy in working pixels
        ("hit_count", np.int32),  # consecutive
        ("miss_count", np.int32),  # likewise
        ("is_active", np.bool_),
    ],
    align=True,
)


class TrackedKeypoints(NamedTuple):
    """The points at which one pair is matched."""

    xy: Points  # (N, 2) visible pixels
    ids: NDArray[np.int64]  # (N,) ascending
    predicted_thermal_xy: Points  # (N, 2)
    scale: float  # working pixels for each thermal pixel
    is_continuous: bool = True  # False after a scene cut, and between separate photographs


class Tracker:
    """Matches the consecutive pairs of a video at the same scene points.

    Optical flow carries points through the visible frames, and the matcher measures each of them
    again in every pair. `update` does all of it; a pipeline may instead call its three steps.

    Args:
        matcher: Its calibration, threshold and networks are used.
    """

    def __init__(self, matcher: "Matcher") -> None:
        self._matcher, self._relaxed_matcher = matcher, self.relax_threshold(matcher)
        self._points = PointTracker()
        self._frame: WorkingFrame | None = None
        self._calibration: Calibration | None = None  # the last one given
        self._history = np.empty(0, _HISTORY)

    def update(self, visible: Image, thermal: Image) -> Matches:
        """Match the next pair.

        Args:
            visible: As for `Matcher.match`.
            thermal: As for `Matcher.match`.

        Returns:
            The matches, each with a `track_id` that no other scene point ever gets.

        Raises:
            CrossbandError: As for `Matcher.match`.
        """
        keypoints = self.locate_keypoints(visible, self._matcher.calibration)
        matches = self._relaxed_matcher.match(visible, thermal, keypoints.xy)
        return self.filter_matches(matches, keypoints)

    def reset(self) -> None:
        """End all tracks, as before another video. A scene cut does so by itself."""
        self._points.reset()

    @staticmethod
    def relax_threshold(matcher: "Matcher") -> "Matcher":
        """Return `matcher` at the lower threshold that suffices to continue a track."""
        if matcher.preset == "paper":  # raw scores are no probabilities
            return matcher
        scaled = CONTINUATION_ODDS * matcher.threshold
        # A track's own history tells its match from a rival.
        return matcher.with_threshold(
            scaled / (scaled + 1 - matcher.threshold), ignores_rivals=True
        )

    def locate_keypoints(self, visible: Image, calibration: Calibration | None) -> TrackedKeypoints:
        """Carry the points into the next visible frame. Calls may run ahead of `filter_matches`."""
        visible = validate_image(visible, "visible")
        frame = self._update_frame(calibration, (visible.shape[1], visible.shape[0]))
        working_xy, ids, is_continuous = self._points.update(frame.warp_visible(visible))
        thermal_xy = frame.to_thermal(working_xy)
        return TrackedKeypoints(
            frame.calibration.to_visible(thermal_xy), ids, thermal_xy, frame.scale, is_continuous
        )

    def filter_matches(self, matches: Matches, keypoints: TrackedKeypoints) -> Matches:
        """Keep the matches that their history supports, and add their ids. Call it in frame order.

        Args:
            matches: What the relaxed matcher gave for `keypoints.xy`.
            keypoints: What `locate_keypoints` gave for the same pair.
        """
        history = self._align_history(keypoints.ids)
        ignores_history = not (keypoints.is_continuous and history["is_active"].any())
        index = matches.keypoint_index
        assert index is not None
        rows = history.take(index)  # on records, take and put are far faster than indexing
        offset = (matches.thermal_xy - keypoints.predicted_thermal_xy[index]) * keypoints.scale
        displacement = offset[:, 0] + 1j * offset[:, 1]
        is_confident = matches.score >= self._matcher.threshold
        if len(changes := (displacement - rows["displacement"])[rows["is_active"] & is_confident]):
            # The median change is the whole pair's, as from time skew on a turning rig.
            middle = len(changes) // 2
            history["displacement"] += complex(
                np.sort(changes.real)[middle], np.sort(changes.imag)[middle]
            )
        expected = history["displacement"][index]
        is_consistent = np.abs(displacement - expected) <= MAX_JUMP_PX
        is_hit = np.where(rows["is_active"], is_consistent, is_confident)
        is_hit |= is_confident & ignores_history

        smoothed = expected + SMOOTHING * (displacement - expected)
        rows["displacement"] = np.where(is_consistent, smoothed, displacement)
        rows["hit_count"] = rows["hit_count"] * is_consistent + 1
        rows["miss_count"] = 0
        rows["is_active"] |= (rows["hit_count"] >= CONFIRMATION_FRAMES) | ignores_history
        history["hit_count"] = 0
        history["miss_count"] += 1
        history["is_active"] &= history["miss_count"] <= MAX_MISSED_FRAMES
        history.put(index[is_hit], rows.compress(is_hit))
        self._history = history
        # Agreement with its track is the evidence that brings a weaker match up to the threshold.
        score = np.maximum(
            matches.score, np.nextafter(np.float32(self._matcher.threshold), 1, dtype="f4")
        )
        tracked = replace(matches, score=score, track_id=rows["id"], keypoint_index=None)
        return tracked[np.flatnonzero(is_hit & rows["is_active"])]

    def _align_history(self, ids: NDArray[np.int64]) -> NDArray:
        """Return a row for each of `ids`, which is empty for a new one."""
        padded = np.zeros(len(self._history) + 1, _HISTORY)  # the last row is for new ids
        padded.put(np.arange(len(self._history)), self._history)
        rows = np.searchsorted(self._history["id"], ids)
        history = padded.take(np.where(padded["id"][rows] == ids, rows, -1))
        history["id"] = ids
        return history

    def _update_frame(self, calibration: Calibration | None, size: Size) -> WorkingFrame:
        """Keep the frame through small recalibrations, since the points are in its pixels."""
        frame = self._frame
        if frame and calibration is self._calibration and frame.calibration.visible_size == size:
            return frame
        resolved = resolve_calibration(
            calibration, (size, calibration.thermal_size if calibration else size)
        )
        if (
            frame is None
            or frame.calibration.sizes != resolved.sizes
            or frame.calibration.distance_to(resolved) > MAX_CALIBRATION_CHANGE_PX
        ):
            frame = WorkingFrame(resolved, margin=0)
            self.reset()
        self._frame, self._calibration = frame, calibration
        return frame
