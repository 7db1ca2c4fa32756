"""Tracker: ids that stay on scene points, and the filtering by history."""

from dataclasses import replace

import cv2
import numpy as np
import pytest
from ambiguity import draw_lattice

from crossband import Calibration, CrossbandError, Matcher, Matches, Tracker
from crossband.models.matching.tracking import TrackedKeypoints
from crossband.simulation.rig import SimulatedRig

RIG = SimulatedRig(visible_size=(320, 240), thermal_size=(320, 240), parallax=0)
PAN = np.array([1.3, -0.45])  # pixels a frame


@pytest.fixture(scope="module")
def matcher():
    return Matcher(RIG.get_calibration(), device="cpu", threads=1)


@pytest.fixture(scope="module")
def still():
    return RIG.render_visible(0), RIG.render_thermal(0)


def translate_image(image, offset):
    matrix = np.column_stack([np.eye(2), offset])
    return cv2.warpAffine(
        image, matrix, image.shape[1::-1], None, cv2.INTER_CUBIC, cv2.BORDER_REFLECT
    )


def find_common(first, second):
    _, first_rows, second_rows = np.intersect1d(first.track_id, second.track_id, True, True)
    return first[first_rows], second[second_rows]


def test_tracks_follow_a_pan_through_an_exposure_change(matcher, still):
    tracker, results = Tracker(matcher), []
    for index in range(20):
        visible, thermal = (translate_image(image, index * PAN) for image in still)
        results.append(tracker.update(cv2.add(visible, (20.0 * (index > 9),) * 3), thermal))
        assert len(set(results[-1].track_id)) == len(results[-1]) > 40
        assert results[-1].score.min() >= matcher.threshold
    first, last = find_common(results[0], results[-1])
    for motion in (last.visible_xy - first.visible_xy, last.thermal_xy - first.thermal_xy):
        assert (np.linalg.norm(motion - 19 * PAN, axis=1) < 1.5).sum() > 0.7 * len(results[0])


def test_each_frame_is_measured(matcher, still):
    tracker, (visible, thermal) = Tracker(matcher), still
    before = tracker.update(visible, thermal)
    first, second = find_common(before, tracker.update(visible, translate_image(thermal, (6, 0))))
    assert len(first) > 0.7 * len(before)
    assert np.median(second.thermal_xy - first.thermal_xy, 0) == pytest.approx((6, 0), abs=0.3)
    assert len(tracker.update(visible, np.full_like(thermal, 90))) == 0


def test_scene_cut_and_reset_give_new_ids_at_once(matcher, still):
    tracker, other = Tracker(matcher), replace(RIG, seed=7)
    results = [
        tracker.update(*still),
        tracker.update(other.render_visible(300), other.render_thermal(300)),
    ]
    tracker.reset()
    results.append(tracker.update(other.render_visible(300), other.render_thermal(300)))
    ids = np.concatenate([matches.track_id for matches in results])
    assert min(map(len, results)) > 40 and len(set(ids)) == len(ids)


def test_tracks_are_right_on_an_unaligned_moving_rig():
    rig = SimulatedRig(visible_size=(640, 480), thermal_size=(320, 240), thermal_zoom=1.3)
    tracker = Tracker(Matcher(rig.get_calibration(), device="cpu", threads=1))
    results = [
        tracker.update(rig.render_visible(index), rig.render_thermal(index)) for index in range(6)
    ]
    _, last = find_common(results[0], results[-1])
    error = np.linalg.norm(
        last.thermal_xy - rig.compute_true_thermal_xy(last.visible_xy, 5), axis=1
    )
    assert len(last) > 0.7 * len(results[0]) > 20 and np.mean(error < 3) > 0.9


def test_history_drops_flicker_and_jumps_and_bridges_low_scores(matcher):
    tracker, xy = Tracker(matcher), np.zeros((6, 2), np.float32)
    keypoints = TrackedKeypoints(xy, np.arange(6), xy, 1.0)
    high, low = (1 + matcher.threshold) / 2, 0.9 * matcher.threshold
    flickering, jumping, fading, late = range(4)
    published = []
    for frame in range(8):
        score, thermal_xy = np.full(6, high, np.float32), xy.copy()
        score[flickering] = high if frame % 2 else low
        thermal_xy[jumping] = 9 * (frame == 4)
        score[fading] = low if frame else high
        score[late] = high if frame else low
        matches = Matches(xy, thermal_xy, score, keypoint_index=np.arange(6))
        published.append(np.isin(range(6), tracker.filter_matches(matches, keypoints).track_id))
    assert np.transpose(published)[:4].tolist() == [
        [0, 0, 0, 0, 0, 0, 0, 0],
        [1, 1, 1, 1, 0, 1, 1, 1],
        [1, 1, 1, 1, 1, 1, 1, 1],
        [0, 0, 0, 1, 1, 1, 1, 1],
    ]


def test_small_recalibration_keeps_the_points(matcher, still):
    tracker, size = Tracker(matcher), RIG.visible_size
    ids = [
        tracker.locate_keypoints(
            still[0], Calibration([[1, 0, x], [0, 1, 0], [0, 0, 1]], size, size)
        ).ids
        for x in (0, 3, 60)
    ]
    assert np.isin(ids[0], ids[1]).mean() > 0.95 and not np.isin(ids[0], ids[2]).any()


@pytest.mark.parametrize("shape", [(1, 1), (9, 40), (70, 70), (240, 320)])
@pytest.mark.parametrize("dtype", [np.uint8, np.uint16, np.float32])
def test_blank_and_tiny_frames_give_no_matches(matcher, shape, dtype):
    tracker = Tracker(matcher.with_calibration(None))
    for _ in range(2):
        matches = tracker.update(np.zeros(shape, dtype), np.zeros(shape, dtype))
        assert matches.track_id.shape == (0,)


def test_wrong_size_is_an_error(matcher, still):
    with pytest.raises(CrossbandError, match="calibration is for"):
        Tracker(matcher).update(still[0][:200], still[1])


def test_an_ambiguous_point_can_continue_a_track_but_not_start_one():
    rig, matcher = SimulatedRig(parallax=0), Matcher()
    images = draw_lattice(rig.render_visible(0), rig.render_thermal(0), 40, "windows")
    relaxed = Tracker.relax_threshold(matcher)
    candidates = relaxed.match(*images)
    assert np.sum(candidates.score < relaxed.threshold) > 100
    assert len(Tracker(matcher).update(*images)) < len(candidates) - 100
