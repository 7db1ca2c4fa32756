import logging
import threading
from dataclasses import replace
from itertools import groupby

import cv2
import numpy as np
import pytest
from processes import wait_until
from synthetic_video import RIG, write_calibration

from crossband import Calibration, CrossbandError, Matcher
from crossband.calib.formats import read_calibration_file, save_calibration
from crossband.calib.methods.automatic import AutomaticCalibrator
from crossband.calib.online.calibrator import OnlineCalibrator
from crossband.calib.online.worker import CalibrationWorker
from crossband.frames import Frame, Pair
from crossband.simulation.rig import SimulatedRig

IDENTITY = Calibration.identity(RIG.visible_size)
HORIZONTAL = replace(IDENTITY, epipole=(1, 0, 0))
FLAT = replace(RIG, parallax=0, motion=0)  # no epipole can be learned from it
BUMPED = replace(RIG, bump=(32, -24), bump_at=0.2)
NARROW = replace(RIG, thermal_size=(240, 180), thermal_zoom=1.5)
DARK = np.random.default_rng(0).integers(3, 9, (240, 320), np.uint8)


@pytest.fixture
def start_calibrator(matcher, tmp_path):
    def start_calibrator(calibration, **options):
        save_calibration(calibration, tmp_path / "rig.yaml")
        return OnlineCalibrator(matcher, read_calibration_file(tmp_path / "rig.yaml"), **options)

    return start_calibrator


def make_pair(rig, number, visible=None, thermal=None):
    images = (
        rig.render_visible(number) if visible is None else visible,
        rig.render_thermal(number) if thermal is None else thermal,
    )
    return Pair(*(Frame(image, number, rig.get_time_ns(number)) for image in images))


def run_stream(calibrator, rig, numbers, min_matches=0):
    """Returns the report after each pair, and asserts that the published matches are right."""
    reports = []
    for number in numbers:
        matches = calibrator.match_pair(make_pair(rig, number))
        errors = np.hypot(
            *(rig.compute_true_thermal_xy(matches.visible_xy, number) - matches.thermal_xy).T
        )
        assert len(matches) >= min_matches, number
        assert np.sum(errors > 3) <= 5 + 0.2 * len(matches), number
        reports.append(calibrator.report)
    return reports


def get_states(reports):
    return {report.state for report in reports}


def test_aligned_frames_keep_the_identity(matcher):
    calibrator = OnlineCalibrator(matcher)
    assert len(calibrator.match_pair(make_pair(RIG, 0))) > 50
    assert (calibrator.calibration.id, calibrator.report.origin) == (IDENTITY.id, "identity")


@pytest.mark.parametrize("rig", [NARROW, replace(RIG, seed=1, thermal_shift=(0, 40))])
def test_unaligned_frames_are_calibrated_from_the_first(matcher, rig, caplog):
    calibrator = OnlineCalibrator(matcher)
    with caplog.at_level(logging.INFO, "crossband.calib"):
        assert run_stream(calibrator, rig, [0])[0].origin == "automatic"
    assert rig.get_calibration().distance_to(calibrator.calibration) < 3
    assert "crossband calibrate --output" in caplog.text


def test_it_stays_uncalibrated_in_the_dark_and_retries(matcher):
    calibrator = OnlineCalibrator(matcher)
    for number in range(5):
        assert not len(calibrator.match_pair(make_pair(NARROW, number, DARK)))
    assert calibrator.report.state == "uncalibrated" and "dark" in calibrator.report.reason
    assert len(calibrator.match_pair(make_pair(NARROW, 5))) > 30


@pytest.mark.parametrize("calibration", [IDENTITY, HORIZONTAL], ids=["plane", "epipole"])
def test_a_bump_is_recovered_and_the_file_returns_when_it_fits_again(start_calibrator, calibration):
    calibrator = start_calibrator(calibration)
    reports = run_stream(calibrator, BUMPED, range(45), min_matches=20)
    flagged = next(n for n, report in enumerate(reports) if report.state == "drifted")
    expected_px = 40 if calibration is IDENTITY else 24
    assert 6 <= flagged < 15 and reports[flagged].drift_px == pytest.approx(expected_px, abs=3)
    assert (reports[-1].state, reports[-1].origin) == ("ok", "recovered")
    assert BUMPED.get_calibration(45).distance_to(calibrator.calibration) < 3

    report = run_stream(calibrator, RIG, range(45, 52), min_matches=20)[-1]
    assert (report.state, report.origin, report.recalibrations) == ("ok", "file", 2)
    assert calibrator.calibration.id == IDENTITY.id


@pytest.mark.parametrize("change", [{"thermal_roll": 9}, {"thermal_shift": (115, 0)}])
def test_a_rotation_or_a_bump_beyond_every_search_is_recovered(start_calibrator, change):
    calibrator, moved = start_calibrator(IDENTITY), replace(RIG, **change)
    run_stream(calibrator, RIG, range(4))
    assert run_stream(calibrator, moved, range(4, 50))[-1].origin == "recovered"
    assert moved.get_calibration().distance_to(calibrator.calibration) < 3


@pytest.mark.parametrize("has_file", [False, True])
def test_a_facade_never_locks_on_the_next_window(matcher, start_calibrator, has_file):
    calibrator = (
        start_calibrator(Calibration.identity((640, 480)))
        if has_file
        else OnlineCalibrator(matcher)
    )
    rig = replace(FLAT, visible_size=(640, 480), thermal_size=(640, 480))
    visible, thermal = rig.render_visible(0), rig.render_thermal(0)
    is_window = (np.indices((330, 460)) % 40 < 24).all(axis=0)
    visible[60:390, 90:550] = np.where(is_window, 190, 60)[..., None]
    thermal[60:390, 90:550] = cv2.GaussianBlur(
        np.where(is_window, 100, 170).astype(np.uint8), (0, 0), 1.2
    )
    for number in range(24 if has_file else 1):
        matches = calibrator.match_pair(
            make_pair(rig, number, visible, np.roll(thermal, 36, axis=1))
        )
        errors = np.hypot(*(matches.thermal_xy - matches.visible_xy - (36, 0)).T)
        assert np.sum(errors > 8) <= 5, number
    assert len(matches) > 100 or calibrator.report.state == "uncalibrated"


def test_two_replays_recalibrate_identically(matcher):
    first, second = OnlineCalibrator(matcher), OnlineCalibrator(matcher)
    assert run_stream(first, BUMPED, range(3, 40)) == run_stream(second, BUMPED, range(3, 40))
    assert first.calibration == second.calibration and first.report.origin == "recovered"


def test_a_pinned_calibration_reports_drift_and_stays(start_calibrator):
    calibrator = start_calibrator(HORIZONTAL, pinned=True)
    report = run_stream(calibrator, replace(RIG, bump=(0, 8), bump_at=0.2), range(40), 50)[-1]
    assert report.state == "drifted" and report.drift_px == pytest.approx(8, abs=1.5)
    assert calibrator.calibration == HORIZONTAL
    assert run_stream(calibrator, RIG, range(40, 44))[-1].state == "ok"


def test_parallax_is_not_drift_and_gives_the_epipole(start_calibrator):
    calibrator = start_calibrator(IDENTITY)
    reports = run_stream(calibrator, replace(RIG, parallax=3), range(20))
    assert get_states(reports) == {"ok"} and calibrator.calibration.id == IDENTITY.id
    assert reports[-1].parallax_px > 6 and reports[-1].drift_px < 1
    assert abs(calibrator.calibration.compute_epipolar_directions([(160, 120)])[0, 1]) < 0.05


@pytest.mark.parametrize("calibration", [IDENTITY, HORIZONTAL], ids=["plane", "epipole"])
@pytest.mark.parametrize("parallax", [[0] * 4 + [14] * 30, [*range(0, 70, 3)] + [70] * 25])
def test_a_surface_that_fills_the_view_is_depth(start_calibrator, calibration, parallax):
    calibrator = start_calibrator(calibration)
    for number, px in enumerate(parallax):
        rig = replace(FLAT, thermal_shift=(px, 0))
        assert get_states(run_stream(calibrator, rig, [number], min_matches=40)) == {"ok"}
    assert calibrator.calibration.id == IDENTITY.id


@pytest.mark.parametrize("calibration", [IDENTITY, HORIZONTAL], ids=["plane", "epipole"])
def test_a_tilt_with_lag_is_not_drift(start_calibrator, calibration):
    calibrator, tall = (
        start_calibrator(calibration),
        replace(FLAT, visible_size=(640, 480), thermal_size=(640, 480)),
    )
    scene = tall.render_visible(0), tall.render_thermal(0)
    for number in range(50):
        tops = (4 * max(number - delay, 0) for delay in (5, 12))
        images = (image[top : top + 240, 160:480] for image, top in zip(scene, tops, strict=True))
        assert len(calibrator.match_pair(make_pair(FLAT, number, *images))) > 20
        assert calibrator.report.state == "ok", number
    assert calibrator.calibration.id == IDENTITY.id


def test_a_small_bump_of_a_moving_rig_is_not_lag(matcher):
    rig = SimulatedRig()
    calibrator, bumped = OnlineCalibrator(matcher), replace(rig, thermal_shift=(0, -12))
    run_stream(calibrator, rig, range(1, 30, 2))
    reports = run_stream(calibrator, bumped, range(31, 60, 2))
    changes = [key for key, _ in groupby((report.state, report.origin) for report in reports)]
    assert changes[:2] == [("ok", "identity"), ("drifted", "identity")]
    assert {origin for _, origin in changes[2:]} == {"recovered"}


def test_the_time_offset_is_estimated_from_motion(start_calibrator):
    calibrator, rig = start_calibrator(IDENTITY), replace(RIG, time_offset=0.2)
    for number in range(110):
        calibrator.match_pair(make_pair(rig, number))
        if calibrator.time_offset_ns:
            break
    assert calibrator.report.time_offset_ns / 1e9 == pytest.approx(0.2, abs=1 / 30)
    assert calibrator.calibration.id == IDENTITY.id


def test_darkness_and_an_overlay_are_not_drift(start_calibrator):
    shifted = replace(RIG, thermal_shift=(0, 14))
    calibrator = start_calibrator(shifted.get_calibration())
    run_stream(calibrator, shifted, range(3))
    for number in range(3, 40):
        images = DARK.copy(), shifted.render_thermal(number)
        for image in images if number > 10 else ():
            cv2.putText(image, "CAM 1 12:00:00", (10, 30), 0, 1, 255, 2)
        calibrator.match_pair(make_pair(shifted, number, *images))
        assert calibrator.report.state in ("dark", "unmeasured")
    assert run_stream(calibrator, shifted, range(40, 44))[-1].state == "ok"
    assert calibrator.report.recalibrations == 0


def test_live_matching_does_not_wait_for_the_search(matcher, monkeypatch):
    allowed, calibrate = threading.Event(), AutomaticCalibrator.calibrate_pairs
    monkeypatch.setattr(
        AutomaticCalibrator, "calibrate_pairs", lambda *a: allowed.wait(60) and calibrate(*a)
    )
    calibrator = OnlineCalibrator(matcher, background=True)
    assert get_states(run_stream(calibrator, NARROW, range(5))) == {"uncalibrated"}
    allowed.set()
    wait_until(lambda: len(calibrator.match_pair(make_pair(NARROW, 5))))
    calibrator.close()


@pytest.mark.parametrize("background", [False, True])
def test_an_exception_in_the_search_is_logged_and_retried(matcher, monkeypatch, caplog, background):
    def raise_once(*arguments):
        monkeypatch.undo()
        raise np.linalg.LinAlgError("SVD did not converge")

    monkeypatch.setattr(AutomaticCalibrator, "calibrate_pairs", raise_once)
    calibrator = OnlineCalibrator(matcher, background=background)
    wait_until(lambda: len(calibrator.match_pair(make_pair(NARROW, 0))))
    calibrator.close()
    assert "will be retried" in caplog.text and "SVD did not converge" in caplog.text


@pytest.mark.parametrize("inverted", [False, True])
@pytest.mark.parametrize("rig", [NARROW, replace(RIG, thermal_shift=(0, 5))])
def test_the_frames_decide_the_direction_of_a_bare_matrix(matcher, tmp_path, rig, inverted):
    homography = rig.get_calibration().homography
    np.savetxt(tmp_path / "h.txt", np.linalg.inv(homography) if inverted else homography)
    calibrator = OnlineCalibrator(matcher, read_calibration_file(tmp_path / "h.txt"))
    calibrator.match_pair(make_pair(rig, 0, DARK))
    assert "--calibration-direction" in calibrator.report.reason
    assert run_stream(calibrator, rig, [1])[0].origin == "file"
    assert rig.get_calibration().distance_to(calibrator.calibration) < 1e-6


def test_kalibrs_time_shift_applies_once_the_frames_identify_the_cameras(matcher, tmp_path):
    camera = "camera_model: pinhole, distortion_model: none, distortion_coeffs: []"
    camera += ", resolution: [320, 240]"
    (path := tmp_path / "camchain.yaml").write_text(
        f"cam0: {{{camera}, intrinsics: [450, 450, 159.5, 119.5], timeshift_cam_imu: 0.05}}\n"
        f"cam1: {{{camera}, intrinsics: [300, 300, 159.5, 119.5], timeshift_cam_imu: 0.01,\n"
        "  T_cn_cnm1: [[1, 0, 0, 0.05], [0, 1, 0, 0], [0, 0, 1, 0], [0, 0, 0, 1]]}\n"
    )
    calibrator = OnlineCalibrator(matcher, read_calibration_file(path))
    assert calibrator.time_offset_ns == 0
    run_stream(calibrator, replace(RIG, thermal_zoom=1.5), [0], min_matches=30)
    assert calibrator.time_offset_ns == 40_000_000 and calibrator.calibration.is_metric


def test_a_reloaded_file_for_other_sizes_leaves_the_old_in_force(start_calibrator, tmp_path):
    calibrator = start_calibrator(IDENTITY)
    run_stream(calibrator, RIG, [0])
    write_calibration(tmp_path / "rig.yaml", NARROW)
    calibrator.reload_file()
    with pytest.raises(CrossbandError, match="thermal size of 320x240"):
        calibrator.match_pair(make_pair(NARROW, 1))
    assert len(calibrator.match_pair(make_pair(RIG, 2))) > 50


def test_the_paper_preset_does_not_pass_unaligned_frames_for_aligned():
    calibrator = OnlineCalibrator(Matcher(scorer="2chnet", preset="paper"))
    calibrator.match_pair(make_pair(replace(RIG, thermal_shift=(0, 14)), 0))
    assert calibrator.report.origin == "automatic"


@pytest.mark.parametrize("shift_px", [8, 88], ids=["within-radius", "beyond-wide-search"])
def test_a_translation_is_recovered_without_the_search(start_calibrator, monkeypatch, shift_px):
    monkeypatch.setattr(CalibrationWorker, "submit_pair", lambda *arguments: None)
    calibrator, moved = start_calibrator(HORIZONTAL), replace(FLAT, thermal_shift=(0, shift_px))
    run_stream(calibrator, FLAT, range(4))
    assert run_stream(calibrator, moved, range(4, 34))[-1].origin == "recovered"
    assert moved.get_calibration().distance_to(calibrator.calibration) < 1


@pytest.mark.parametrize("roll_degrees", [6, -9, 17, -17])
@pytest.mark.parametrize("calibration", [IDENTITY, HORIZONTAL], ids=["plane", "epipole"])
def test_a_roll_is_recovered_without_the_search(
    start_calibrator, monkeypatch, calibration, roll_degrees
):
    monkeypatch.setattr(CalibrationWorker, "submit_pair", lambda *arguments: None)
    calibrator = start_calibrator(calibration)
    moved = replace(RIG, thermal_shift=(5, 10), thermal_roll=roll_degrees)
    run_stream(calibrator, RIG, range(4))
    assert run_stream(calibrator, moved, range(4, 34))[-1].origin == "recovered"
    assert moved.get_calibration().distance_to(calibrator.calibration) < 3


def test_a_roll_keeps_the_keystone_of_the_calibration(start_calibrator):
    keystone = np.array([[1, 0, 0], [0, 1, 0], [6e-4, 0, 1]])
    calibrator = start_calibrator(replace(IDENTITY, homography=np.linalg.inv(keystone)))
    moved = replace(FLAT, thermal_roll=8)
    for number in range(30):
        visible = cv2.warpPerspective(moved.render_visible(number), keystone, RIG.visible_size)
        calibrator.match_pair(make_pair(moved, number, visible))
    homography = moved.get_calibration().homography @ np.linalg.inv(keystone)
    assert replace(IDENTITY, homography=homography).distance_to(calibrator.calibration) < 0.5
