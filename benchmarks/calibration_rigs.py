"""Times calibration on real rigs, and recovery from a bump on the simulated one in real time.

    python benchmarks/calibration_rigs.py RIGS

Goals: each rig in under 5 s, start-up aside; two halves of a rig's frames within 1.5 thermal px;
a bump across the epipolar line flagged within 1 s and recovered within 2 s.
"""

import argparse
import tempfile
import time
from pathlib import Path

import numpy as np

from crossband import Matcher
from crossband.calib.methods.automatic import AutomaticCalibrator
from crossband.calib.online.calibrator import OnlineCalibrator
from crossband.cli.tables import print_table
from crossband.daemon.calibration.job import CalibrationJob
from crossband.frames import Frame, Pair
from crossband.rig_settings import RigSettings
from crossband.simulation.rig import SimulatedRig

MIN_PAIRS_TO_HALVE = 10
BUMP_SECONDS = 1
# The thermal image's translation in pixels, and its roll in degrees.
BUMPS = [((0, 40), 0), ((0, -12), 0), ((-28, 28), 0), ((30, 110), 0), ((200, 150), 0)]
BUMPS += [((0, 0), 3), ((20, 30), 8), ((0, 0), 15)]


def measure_real_rig(directory, matcher):
    """From opening the directory to the saved file and image, loading the weights included."""
    with tempfile.TemporaryDirectory() as output_directory:
        start = time.perf_counter()
        result = CalibrationJob(RigSettings(), directory, seconds=8).calibrate_from_scene()
        result.save_files(Path(output_directory, "rig.yaml"), Path(output_directory, "rig.png"))
        seconds = time.perf_counter() - start
    pairs, halves = result.pairs, None
    if len(pairs) >= MIN_PAIRS_TO_HALVE:
        calibrate, middle = (
            AutomaticCalibrator.from_matcher(matcher).calibrate_pairs,
            len(pairs) // 2,
        )
        first, second = calibrate(pairs[:middle]), calibrate(pairs[middle:])
        halves = first.calibration.distance_to(second.calibration)
    return {
        "rig": directory.name,
        "seconds": seconds,
        "residual_px": result.quality["residual_px"],
        "coverage": result.quality["coverage"],
        "distortion": result.calibration.distortion is not None,
        "halves_px": halves,
    }


def measure_bump(shift, roll, matcher):
    """As a live daemon: the newest frame wins, and the search runs in the background."""
    rig, bumped = SimulatedRig(), SimulatedRig(thermal_shift=shift, thermal_roll=roll)
    calibrator = OnlineCalibrator(matcher, background=True)
    rig.render_visible(0)
    start, first_seen, slowest = time.perf_counter(), {}, 0
    while "recovered" not in first_seen and time.perf_counter() < start + 15:
        number = int((time.perf_counter() - start) * rig.fps) + 1
        cameras = bumped if number >= BUMP_SECONDS * rig.fps else rig
        images = cameras.render_visible(number), cameras.render_thermal(number)
        time.sleep(max(start + number / rig.fps - time.perf_counter(), 0))
        before = time.perf_counter()
        calibrator.match_pair(
            Pair(*(Frame(image, number, rig.get_time_ns(number)) for image in images))
        )
        if (since := time.perf_counter() - start - BUMP_SECONDS) > 0:
            slowest = max(slowest, time.perf_counter() - before)
            first_seen.setdefault(calibrator.report.state, since)
            first_seen.setdefault(calibrator.report.origin, since)
    calibrator.close()
    return {
        "bump_px": f"{np.hypot(*shift):.0f} {shift}",
        "roll_degrees": roll,
        "flagged_s": first_seen.get("drifted"),
        "recovered_s": first_seen.get("recovered"),
        "slowest_pair_ms": 1000 * slowest,
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "rigs", type=Path, nargs="?", help="a directory with a directory for each rig"
    )
    rigs, matcher = parser.parse_args().rigs, Matcher()
    if rigs:
        print_table(
            "Real rigs",
            [measure_real_rig(directory, matcher) for directory in sorted(rigs.iterdir())],
        )
    print_table("Bumps", [measure_bump(*bump, matcher) for bump in BUMPS])


if __name__ == "__main__":
    main()
