"""Measures the plane-plus-parallax model through `calibrate` and `replay`, and range.

    python benchmarks/calibration_parallax.py RIGS

RIGS holds `lepton-board` and `cvc-stereo`. Goals: no pair `drifted` and one calibration id on
both; 250 matches on the board, 98% of them within 3 px of its corners' homography; a median range
error of 3% on the simulated rig where the disparity exceeds 10 px.
"""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

import cv2
import numpy as np
from random_rigs import make_metric_calibration, measure_range_errors

from crossband import CrossbandError, Matcher, read_matches
from crossband.calib.estimation.image_pairs import GrayPair
from crossband.calib.estimation.stereo import fit_pose_to_scene
from crossband.calib.methods.automatic import AutomaticCalibrator
from crossband.calib.methods.checkerboard import find_corners
from crossband.cli.tables import print_table
from crossband.daemon.sources.recordings.opening import open_recording
from crossband.geometry.homography import apply_homography, fit_homography
from crossband.simulation.rig import SimulatedRig

BOARD_CORNERS = 4, 6
MAX_CORNER_RESIDUAL_PX = 1  # of a board's own homography; beyond it a corner is misdetected


def replay_rig(directory):
    """Returns the messages of a replay under the rig's own automatic calibration."""
    with tempfile.TemporaryDirectory() as output_directory:
        calibration, log = Path(output_directory, "rig.yaml"), Path(output_directory, "log.jsonl")
        for arguments in (
            ["calibrate", directory, "--output", calibration],
            ["replay", directory, "--calibration", calibration, "--output", log],
        ):
            subprocess.run([sys.executable, "-m", "crossband", *arguments], check=True)
        return list(read_matches(log))


def measure_board_errors(pair, message):
    """Returns the error of each match within the board's outer corners, in thermal pixels."""
    gray = GrayPair.from_images(pair.visible.image, pair.thermal.image)
    visible, thermal = (find_corners(x, BOARD_CORNERS) for x in (gray.visible, gray.thermal))
    if visible is None or thermal is None:
        return []
    grid, predicted = (
        thermal.reshape(*BOARD_CORNERS[::-1], 2),
        message.calibration.to_thermal(visible),
    )
    orders = [grid[::y, ::x].reshape(-1, 2) for y in (1, -1) for x in (1, -1)]
    thermal = min(orders, key=lambda order: np.abs(order - predicted).sum())
    homography = fit_homography(visible, thermal)
    if np.abs(apply_homography(homography, visible) - thermal).max() > MAX_CORNER_RESIDUAL_PX:
        return []
    hull = cv2.convexHull(visible.astype(np.float32))
    is_on_board = [cv2.pointPolygonTest(hull, xy, False) >= 0 for xy in message.visible_xy.tolist()]
    errors = np.hypot(*(apply_homography(homography, message.visible_xy) - message.thermal_xy).T)
    return errors[np.array(is_on_board, bool)]


def summarize_rig(directory):
    messages, errors = replay_rig(directory), []
    if directory.name == "lepton-board":
        errors = np.concatenate(
            list(map(measure_board_errors, open_recording(directory), messages))
        )
    return {
        "rig": directory.name,
        "drifted": sum(message.state == "drifted" for message in messages),
        "calibrations": len({message.calibration_id for message in messages}),
        "matches_a_pair": float(np.mean([len(message.score) for message in messages])),
        "on_board": len(errors) or None,
        "within_3_px": float(np.mean(errors < 3)) if len(errors) else None,
    }


def summarize_range(parallax, matcher):
    """With the true extrinsics, and with those fitted to the scene from lenses and baseline."""
    rig = SimulatedRig(parallax=parallax)
    truth, row = make_metric_calibration(rig), {"parallax": parallax}

    def measure_median(calibration):
        return float(np.median(measure_range_errors(rig, calibration, matcher, (15, 95, 175))))

    lenses = truth.mapping.visible, truth.mapping.thermal
    pairs = [
        GrayPair.from_images(rig.render_visible(n), rig.render_thermal(n))
        for n in range(0, 240, 40)
    ]
    try:
        result = AutomaticCalibrator.from_matcher(matcher, *lenses).calibrate_pairs(pairs, truth)
        fitted = fit_pose_to_scene(result.points, result.calibration, truth.extrinsics.baseline)
        row["from_baseline"] = measure_median(fitted)
    except CrossbandError as error:
        row["from_baseline"] = str(error)[:50]
    return row | {"from_true_extrinsics": measure_median(truth)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rigs", type=Path, nargs="?")
    if rigs := parser.parse_args().rigs:
        rows = [summarize_rig(rigs / name) for name in ("lepton-board", "cvc-stereo")]
        print_table("Replays under their own calibration", rows)
    matcher = Matcher()
    print_table(
        "Median range error", [summarize_range(parallax, matcher) for parallax in (1, 2, 3)]
    )


if __name__ == "__main__":
    main()
