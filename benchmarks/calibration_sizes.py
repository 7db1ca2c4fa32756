"""Times calibration of one pair, as `match` does it, and `--per-pair`, from 160x120 to 4K.

    python benchmarks/calibration_sizes.py

Goal: one pair in 5 s on two cores at every size; a pair that shares the previous alignment in
little more than the time of matching it twice.
"""

import time
from dataclasses import replace

from crossband import Matcher
from crossband.calib.online.per_pair import PerPairCalibrator
from crossband.cli.tables import print_table
from crossband.frames import Frame, Pair
from crossband.simulation.rig import SimulatedRig

SIZES = [
    ((160, 120), (160, 120)),
    ((640, 480), (640, 480)),
    ((1920, 1080), (640, 512)),
    ((3840, 2160), (160, 120)),
    ((3840, 2160), (1280, 1024)),
]


def measure_seconds(calibrator, rig, number):
    pair = Pair(
        Frame(rig.render_visible(number), number, 0), Frame(rig.render_thermal(number), number, 0)
    )
    start = time.perf_counter()
    calibrator.match_pair(pair)
    return time.perf_counter() - start if calibrator.calibration else None


def measure_sizes(visible_size, thermal_size, matcher):
    rig = SimulatedRig(
        0, visible_size, thermal_size, thermal_zoom=1.5, thermal_roll=40, parallax=0.3
    )
    moved, calibrator = (
        replace(rig, thermal_shift=(thermal_size[0] / 8, 0)),
        PerPairCalibrator(matcher),
    )
    return {
        "visible": "{}x{}".format(*visible_size),
        "thermal": "{}x{}".format(*thermal_size),
        "first_pair_s": measure_seconds(calibrator, rig, 0),
        "same_alignment_s": measure_seconds(calibrator, rig, 30),
        "shifted_s": measure_seconds(calibrator, moved, 60),
    }


def main():
    matcher = Matcher()
    measure_sizes(*SIZES[0], matcher)  # imports SciPy, and selects the network's kernels
    print_table("Seconds a pair", [measure_sizes(*sizes, matcher) for sizes in SIZES])


if __name__ == "__main__":
    main()
